"""Serving speed on host, over HTTP, against transformers' `generate` on the same cores."""

import random
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from hwplugin.backends.host.resources import compute_threads
from hwplugin.errors import BadInputError, HwpluginError
from hwplugin.harness.server import Server, running_server

PAD_TOKEN = 0


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    new_tokens: int


@dataclass(frozen=True)
class Workload:
    name: str
    requests: int
    prompt_tokens: tuple[int, int]  # lengths are drawn evenly from these inclusive ranges
    new_tokens: tuple[int, int]
    target_ratio: float | None

    def draw(self, rng: random.Random, vocab_size: int) -> list[Request]:
        """Fresh random prompts, so that the prefix cache never helps."""
        return [
            Request(
                rng.choices(range(vocab_size), k=rng.randint(*self.prompt_tokens)),
                rng.randint(*self.new_tokens),
            )
            for _ in range(self.requests)
        ]


WARM_UP = Workload("warm-up", 2, (16, 32), (4, 8), None)
WORKLOADS = (
    Workload("1 request", 1, (64, 64), (64, 64), target_ratio=1.0),
    Workload("32 requests, mixed lengths", 32, (16, 256), (16, 128), target_ratio=2.0),
    # Here `generate` wastes nothing on padding.
    Workload("32 requests, equal lengths", 32, (64, 64), (64, 64), target_ratio=None),
)


def compare_with_transformers(
    model: str,
    dtype: str,
    rounds: int,
    report_progress: Callable[[str], None],
    workloads: Sequence[Workload] = WORKLOADS,
    server_flags: Sequence[str] = (),
) -> dict[str, Any]:
    # The server takes its thread count from the same function.
    torch.set_num_threads(compute_threads(workers=1))
    report_progress(f"Loading {model} in transformers and in `vllm serve`")
    baseline = _load_baseline(model, dtype)
    rng = random.Random(0)
    results = []
    flags = ["--dtype", dtype, *server_flags]
    with (
        tempfile.TemporaryDirectory() as folder,
        running_server(model, flags, Path(folder, "server.log")) as server,
    ):
        contenders = (partial(_serve, server), partial(_generate, baseline))
        vocab_size = baseline.config.get_text_config().vocab_size
        _measure(contenders, WARM_UP.draw(rng, vocab_size))
        for workload in workloads:
            report_progress(f"Measuring {workload.name}")
            speeds = [_measure(contenders, workload.draw(rng, vocab_size)) for _ in range(rounds)]
            results.append(_summarise(workload, speeds))
    return {
        "model": model,
        "dtype": dtype,
        "threads": torch.get_num_threads(),
        "rounds": rounds,
        "workloads": results,
    }


def _load_baseline(model: str, dtype: str) -> Any:
    try:
        baseline = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    except (OSError, ValueError) as error:
        raise BadInputError(
            f"transformers cannot load {model!r}: {str(error).splitlines()[0]}",
            "Name a hub id or a model folder.",
        ) from None
    # Plain greedy decoding with no stop token, whatever the model's own defaults.
    baseline.generation_config = transformers.GenerationConfig(pad_token_id=PAD_TOKEN)
    return baseline


def _measure(
    contenders: Sequence[Callable[[list[Request]], None]], requests: list[Request]
) -> list[float]:
    """Each contender's speed in requested tokens a second. They take turns on the same requests."""
    speeds = []
    for contender in contenders:
        start = time.perf_counter()
        contender(requests)
        elapsed = time.perf_counter() - start
        speeds.append(sum(request.new_tokens for request in requests) / elapsed)
    return speeds


def _summarise(workload: Workload, speeds: list[list[float]]) -> dict[str, Any]:
    ratios = [ours / theirs for ours, theirs in speeds]
    return {
        "name": workload.name,
        "hwplugin_tokens_per_s": statistics.median(ours for ours, _ in speeds),
        "transformers_tokens_per_s": statistics.median(theirs for _, theirs in speeds),
        "ratio": statistics.median(ratios),
        "ratios": ratios,
        "target_ratio": workload.target_ratio,
    }


def _serve(server: Server, requests: list[Request]) -> None:
    def complete(request: Request) -> None:
        reply = server.post(
            "/v1/completions",
            prompt=request.prompt,
            max_tokens=request.new_tokens,
            temperature=0,
            ignore_eos=True,
        )
        _require_length(reply["usage"]["completion_tokens"], request.new_tokens)

    with ThreadPoolExecutor(len(requests)) as pool:
        list(pool.map(complete, requests))


def _generate(baseline: Any, requests: list[Request]) -> None:
    """One left-padded batch, which runs until its longest answer is done."""
    width = max(len(request.prompt) for request in requests)
    new_tokens = max(request.new_tokens for request in requests)
    padding = [width - len(request.prompt) for request in requests]
    tokens = [
        [PAD_TOKEN] * pad + request.prompt for pad, request in zip(padding, requests, strict=True)
    ]
    mask = torch.arange(width) >= torch.tensor(padding)[:, None]
    with torch.inference_mode():
        output = baseline.generate(
            torch.tensor(tokens), attention_mask=mask.long(), max_new_tokens=new_tokens
        )
    _require_length(output.shape[1] - width, new_tokens)


def _require_length(generated: int, requested: int) -> None:
    if generated != requested:
        raise HwpluginError(
            f"An answer has {generated} tokens where {requested} were asked for.",
            "The speeds cannot be compared; try a model with a longer context.",
        )
