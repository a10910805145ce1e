"""The last item: `vllm serve` on a tiny random model with experts, against transformers."""

import math
import random
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch

from hwplugin.diagnostics.selftest.gaps import Gap
from hwplugin.hardware.abilities import Ability, Level
from hwplugin.hardware.records import Chip
from hwplugin.harness.server import running_server

# DeepSeek-V3, with its real head sizes.
MODEL: Mapping[str, Any] = MappingProxyType(
    {
        "vocab_size": 512,
        "hidden_size": 128,
        "intermediate_size": 192,
        "moe_intermediate_size": 64,
        "max_position_embeddings": 512,
        "num_hidden_layers": 3,
        "first_k_dense_replace": 1,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": 64,
        "n_routed_experts": 16,
        "num_experts_per_tok": 2,
        "n_group": 4,
        "topk_group": 2,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        # Wide enough for attention to be sharp, so that a wrong mask or scale shows.
        "initializer_range": 0.08,
    }
)
# Qwen3's mixture of experts, for a chip that serves no MLA.
GQA_MODEL: Mapping[str, Any] = MappingProxyType(
    {
        "vocab_size": MODEL["vocab_size"],
        "hidden_size": 128,
        "moe_intermediate_size": 64,
        "max_position_embeddings": 512,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "initializer_range": MODEL["initializer_range"],
    }
)
# Steps are small, so that prompts are chunked. The cache is too, so that a busy card has room.
FLAGS = (
    "--skip-tokenizer-init",
    "--max-num-batched-tokens=96",
    "--max-num-seqs=4",
    "--kv-cache-memory-bytes=64M",
    "--gpu-memory-utilization=0.1",
)
WITHOUT_DCP: tuple[str, ...] = ("-tp=2", "-ep")
ON_TWO_DEVICES = ("-tp=2", "-dcp=2", "-ep")
PROMPT_LENGTHS, NEW_TOKENS, TOP_LOGPROBS = (1, 15, 126, 300), 8, 5
FLOAT32_TOLERANCE = 1e-3
# Of the mean, since a rounding that changes a token's experts makes single gaps large.
MEAN_TOLERANCES: Mapping[str, float] = MappingProxyType({"float16": 0.01, "bfloat16": 0.04})


def compare_with_transformers(dtype: str, devices: int, chip: Chip | None = None) -> Iterator[Gap]:
    def lacks(ability: Ability) -> bool:
        return chip is not None and chip.level(ability) == Level.REFUSED

    kind, sizes = ("qwen3_moe", GQA_MODEL) if lacks(Ability.MLA) else ("deepseek_v3", MODEL)
    layout = WITHOUT_DCP if lacks(Ability.DCP) else ON_TWO_DEVICES
    layout = layout if devices > 1 else ()
    with tempfile.TemporaryDirectory() as scratch:
        model, log = Path(scratch, "model"), Path(scratch, "log")
        save_random_model(model, kind, sizes)
        with running_server(str(model), [*FLAGS, *layout, f"--dtype={dtype}"], log) as server:
            reply = server.post(
                "/v1/completions",
                prompt=random_prompts(PROMPT_LENGTHS, MODEL["vocab_size"]),
                max_tokens=NEW_TOKENS,
                temperature=0,
                ignore_eos=True,
                logprobs=TOP_LOGPROBS,
                return_token_ids=True,
                return_tokens_as_token_ids=True,
            )
        gaps = errors(load_reference(model), reply["choices"]).nan_to_num(math.inf, math.inf)
    what = " ".join(("gap of log-probabilities in", dtype, *layout))
    if dtype == "float32":
        yield Gap(f"largest {what}", gaps.max().item(), FLOAT32_TOLERANCE)
    else:
        yield Gap(f"mean {what}", gaps.mean().item(), MEAN_TOLERANCES[dtype])


def save_random_model(folder: Path, model_type: str, settings: Mapping[str, Any]) -> None:
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    spread_out(model)
    model.save_pretrained(folder)


def spread_out(model: torch.nn.Module) -> None:
    """Some tensors start at values that would hide their being ignored."""
    for key, tensor in model.state_dict().items():
        if key.endswith("bias") or "norm" in key:
            tensor += 0.1 * torch.randn_like(tensor)
        if key.endswith("A_log"):  # so that some heads remember hundreds of tokens
            tensor.copy_(torch.linspace(-6, 0, len(tensor)))
        if key.endswith("sinks"):
            tensor += torch.linspace(0, 3, len(tensor))


def random_prompts(lengths: Iterable[int], vocab_size: int, seed: int = 0) -> list[list[int]]:
    rng = random.Random(seed)
    return [rng.choices(range(vocab_size), k=length) for length in lengths]


def load_reference(model: Path | str) -> Any:
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager"
    )


@torch.inference_mode()
def reference_logprobs(reference: Any, tokens: list[int]) -> torch.Tensor:
    """Row i is the distribution of the token after tokens[i]."""
    return reference(torch.tensor([tokens])).logits[0].log_softmax(-1)


def errors(reference: Any, choices: Iterable[Mapping[str, Any]]) -> torch.Tensor:
    """The gap of each reported log-probability, at every generated position, teacher-forced."""
    gaps = []
    for choice in choices:
        prompt, answer = choice["prompt_token_ids"], choice["token_ids"]
        expected = reference_logprobs(reference, prompt + answer)[len(prompt) - 1 : -1]
        for row, token, top in zip(
            expected, answer, choice["logprobs"]["top_logprobs"], strict=True
        ):
            reported = {int(key.removeprefix("token_id:")): value for key, value in top.items()}
            gaps += [value - row[other].item() for other, value in reported.items()]
            # Greedy decoding must also have found the reference's best token, or its equal.
            gaps.append(reported[token] - row.max().item())
    return torch.tensor(gaps).abs()
