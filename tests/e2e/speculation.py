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
