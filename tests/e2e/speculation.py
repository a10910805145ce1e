"""What the tests of speculative decoding share: a model with an MTP layer, and the comparison."""

import contextlib
import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.e2e import parity, tiny_models

DRAFTS = 3
METHODS = {
    "ngram": {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3},
    "mtp": {"method": "mtp"},
    "eagle3": {"method": "eagle3"},
}
# With embeddings this much larger, a token often decides the next, and sometimes does not.
EMBEDDING_GAIN = 60
PROMPTS = parity.random_prompts((1, 15, 33, 130), tiny_models.VOCAB_SIZE)
NEW_TOKENS = 40


def with_mtp(model):
    """A copy whose MTP layer is the last layer again, fed mostly with the newest token."""
    folder = model.with_name(f"{model.name}-mtp")
    if folder.exists():
        return folder
    shutil.copytree(model, folder)
    config = json.loads((folder / "config.json").read_text())
    weights, depth = load_file(folder / "model.safetensors"), config["num_hidden_layers"]
    embeddings = weights["model.embed_tokens.weight"].mul_(EMBEDDING_GAIN)
    last, hidden = f"model.layers.{depth - 1}.", config["hidden_size"]
    draft = {name.removeprefix(last): x for name, x in weights.items() if name.startswith(last)}
    draft |= {
        "embed_tokens.weight": embeddings,
        "enorm.weight": torch.full((hidden,), embeddings.std().item()),
        "hnorm.weight": torch.ones(hidden),
        "eh_proj.weight": torch.cat((torch.eye(hidden), 0.1 * torch.eye(hidden)), dim=1),
        "shared_head.norm.weight": weights["model.norm.weight"],
        "shared_head.head.weight": weights["lm_head.weight"],
    }
    weights |= {f"model.layers.{depth}.{name}": x.clone() for name, x in draft.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
    return folder


def with_qwens_mtp(model):
    """The same for Qwen3.5 and Qwen3-Next, whose last layer attends."""
    folder = model.with_name(f"{model.name}-mtp")
    if folder.exists():
        return folder
    shutil.copytree(model, folder)
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    weights = load_file(folder / "model.safetensors")
    [name] = (name for name in weights if name.endswith("embed_tokens.weight"))
    embeddings, stem = weights[name].mul_(EMBEDDING_GAIN), name.removesuffix("embed_tokens.weight")
    last, hidden = f"{stem}layers.{text['num_hidden_layers'] - 1}.", text["hidden_size"]
    draft = {name.replace(last, "layers.0."): x for name, x in weights.items() if last in name}
    draft |= {  # these norms add one to their weights
        "pre_fc_norm_embedding.weight": torch.full((hidden,), embeddings.std().item() - 1),
        "pre_fc_norm_hidden.weight": torch.zeros(hidden),
        "fc.weight": torch.cat((torch.eye(hidden), 0.1 * torch.eye(hidden)), dim=1),
        "norm.weight": weights[f"{stem}norm.weight"],
    }
    weights |= {f"mtp.{name}": x.clone() for name, x in draft.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    text |= {"num_nextn_predict_layers": 1, "mtp_num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def with_eagle3(model):
    """A copy with large embeddings, and a draft that gives its head mostly the newest token's."""
    folder, draft = (model.with_name(f"{model.name}-{part}") for part in ("target", "eagle3"))
    if folder.exists():
        return folder, draft
    shutil.copytree(model, folder)
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"].mul_(EMBEDDING_GAIN)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})

    config = json.loads((folder / "config.json").read_text())
    hidden, eye = config["hidden_size"], torch.eye(config["hidden_size"])
    heads, ones = 2, torch.ones(hidden)
    newest = torch.cat((eye, 0 * eye), dim=1).repeat(heads, 1)
    parts = {
        "fc.weight": 0.03 * torch.cat((eye, eye, eye), dim=1),
        "norm.weight": weights["model.norm.weight"],
        "lm_head.weight": weights["lm_head.weight"],
        "midlayer.input_layernorm.weight": ones,
        "midlayer.hidden_norm.weight": ones,
        "midlayer.post_attention_layernorm.weight": ones,
        # Each token attends to itself and to its repeats, and so fetches its own embedding.
        "midlayer.self_attn.q_proj.weight": 2 * newest,
        "midlayer.self_attn.k_proj.weight": newest,
        "midlayer.self_attn.v_proj.weight": newest,
        "midlayer.self_attn.o_proj.weight": 10 * eye.repeat(1, heads),
        **{f"midlayer.mlp.{part}_proj.weight": 0 * eye for part in ("gate", "up", "down")},
    }
    draft.mkdir()
    save_file({name: x.clone() for name, x in parts.items()}, draft / "model.safetensors")
    settings = {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "intermediate_size": hidden,
        "head_dim": hidden,
    }
    shared = ("hidden_size", "vocab_size", "max_position_embeddings", "dtype")
    (draft / "config.json").write_text(json.dumps(settings | {key: config[key] for key in shared}))
    return folder, draft


def flags(method, **changes):
    settings = METHODS[method] | {"num_speculative_tokens": DRAFTS} | changes
    return ("--speculative-config", json.dumps(settings))


def answers(engine):
    """The second round has seen its answer once, so that n-gram has something to find."""
    first = engine.greedy(PROMPTS, NEW_TOKENS)
    again = [x["prompt_token_ids"] + x["token_ids"] + x["prompt_token_ids"][-2:] for x in first]
    return first + engine.greedy(again, NEW_TOKENS)


def assert_some_drafts_stood_and_some_fell(engine):
    drafted = engine.metric("spec_decode_num_draft_tokens_total")
    accepted = engine.metric("spec_decode_num_accepted_tokens_total")
    print(f"{accepted:.0f} of {drafted:.0f} drafts accepted")
    assert 0.05 * drafted < accepted < 0.95 * drafted


def assert_a_padded_prompt_is_echoed(engine):
    """Beside a request that is decoding, the scheduler pads a one-token prompt with draft slots."""
    busy = {"prompt": PROMPTS[1], "max_tokens": None, "ignore_eos": True, "stream": True}
    with contextlib.closing(engine.server.connect()) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", json.dumps(busy), headers)
        with connection.getresponse() as stream:
            assert b"choices" in stream.readline()
            answer = engine.complete(PROMPTS[0], max_tokens=2, prompt_logprobs=1)
            echoed = engine.complete(PROMPTS[0], max_tokens=2, echo=True, logprobs=1)
    assert answer["prompt_logprobs"] == [None]
    assert echoed["logprobs"]["token_logprobs"][0] is None
    assert len(echoed["logprobs"]["tokens"]) == 1 + len(echoed["token_ids"])


def tokens(choices):
    return [choice["token_ids"] for choice in choices]
