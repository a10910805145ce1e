"""Serving speed with the plugin on and off, measured by `vllm bench serve`."""

import argparse
import json
import re
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

from hwplugin import envs
from hwplugin.errors import BadInputError, HwpluginError
from hwplugin.harness.server import LOG_TAIL_LINES, LOOPBACK, VLLM_COMMAND, Server, running_server

PLUGIN_OFF = MappingProxyType({envs.BACKEND.name: "off"})
# How many times each place of a workload's concurrency is filled.
WAVES = 2
Result = dict[str, Any]  # as `vllm bench serve` saves it


@dataclass(frozen=True)
class Workload:
    concurrency: int
    prompt_tokens: int
    new_tokens: int

    @property
    def name(self) -> str:
        return f"{self.concurrency} x ({self.prompt_tokens} + {self.new_tokens})"


# The decode kernel and the DCP merge weigh more as the context grows.
WORKLOADS = (
    Workload(1, 1024, 256),
    Workload(32, 1024, 256),
    Workload(8, 7680, 256),
    Workload(4, 31744, 256),
)


def compare_with_stock(
    model: str,
    dtype: str,
    rounds: int,
    report_progress: Callable[[str], None],
    workloads: Sequence[Workload] = WORKLOADS,
    server_flags: Sequence[str] = (),
    stock_settings: Mapping[str, str] = PLUGIN_OFF,
    rival: str = "stock",
) -> dict[str, Any]:
    """One server after the other, since each takes the devices' whole memory."""
    results: dict[tuple[str, Workload], list[Result]] = {}
    flags = ["--dtype", dtype, *server_flags]
    fitting = list(workloads)
    with tempfile.TemporaryDirectory() as folder:
        # Stock goes first: it is the one that may be unable to serve the model.
        for side, settings in ((rival, stock_settings), ("hwplugin", {})):
            report_progress(f"Starting the {side} server")
            environment = envs.for_child(**{envs.VLLM_HOST_IP.name: LOOPBACK, **settings})
            with running_server(model, flags, Path(folder, f"{side}.log"), environment) as server:
                fitting = _fitting(server, fitting)
                for workload in fitting:
                    report_progress(f"Measuring {workload.name}")
                    # The same prompts on both sides, and new ones for each run.
                    first_seed = workloads.index(workload) * rounds
                    results[side, workload] = [
                        _run_client(server, workload, first_seed + run, server_flags)
                        for run in range(rounds)
                    ]
        choices = re.findall(r"hwplugin uses .*", server.log.read_text(errors="replace"))
    return {
        "model": model,
        "dtype": dtype,
        "server_flags": list(server_flags),
        "rounds": rounds,
        "choices": list(dict.fromkeys(choices)),
        "workloads": [
            summarise(x, results["hwplugin", x], results[rival, x], rival) for x in fitting
        ],
        "skipped": [workload.name for workload in workloads if workload not in fitting],
    }


def compare_with_plain(
    model: str,
    dtype: str,
    rounds: int,
    report_progress: Callable[[str], None],
    workloads: Sequence[Workload] = WORKLOADS,
    server_flags: Sequence[str] = (),
) -> dict[str, Any]:
    """On Ascend, against the same server with every faster path off."""
    all_off = {switch.name: "0" for switch in envs.speedups()}
    return compare_with_stock(
        model, dtype, rounds, report_progress, workloads, server_flags, all_off, rival="plain"
    )


def summarise(
    workload: Workload, ours: list[Result], stock: list[Result], rival: str = "stock"
) -> dict[str, Any]:
    """Every ratio is above 1 where the plugin is faster."""

    def ratios(key: str, above: list[Result], below: list[Result]) -> list[float]:
        return [x[key] / y[key] for x, y in zip(above, below, strict=True)]

    speed_ratios = ratios("output_throughput", ours, stock)
    return {
        "name": workload.name,
        "hwplugin_tokens_per_s": statistics.median(run["output_throughput"] for run in ours),
        f"{rival}_tokens_per_s": statistics.median(run["output_throughput"] for run in stock),
        "ratio": statistics.median(speed_ratios),
        "ratios": speed_ratios,
        "first_token_ratio": statistics.median(ratios("median_ttft_ms", stock, ours)),
        "next_token_ratio": statistics.median(ratios("median_tpot_ms", stock, ours)),
    }


def _fitting(server: Server, workloads: Sequence[Workload]) -> list[Workload]:
    context = json.loads(server.request("/v1/models")[1])["data"][0]["max_model_len"]
    if found := [x for x in workloads if x.prompt_tokens + x.new_tokens <= context]:
        return found
    raise BadInputError(
        f"No workload fits in the server's context of {context} tokens.", "Raise --max-model-len."
    )


def _tokenizer_flags(server_flags: Sequence[str]) -> list[str]:
    """The client writes its prompts with the server's tokenizer."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--tokenizer")
    parser.add_argument("--tokenizer-mode", "--tokenizer_mode")
    parser.add_argument("--trust-remote-code", "--trust_remote_code", action="store_true")
    given = vars(parser.parse_known_args(server_flags)[0]).items()
    return [f"--{name}" if x is True else f"--{name}={x}" for name, x in given if x]


def _run_client(server: Server, workload: Workload, seed: int, flags: Sequence[str]) -> Result:
    saved = server.log.with_suffix(f".{seed}.json")
    requests = WAVES * workload.concurrency
    options = {
        "host": LOOPBACK,
        "port": server.port,
        "dataset-name": "random",
        "input-len": workload.prompt_tokens,
        "output-len": workload.new_tokens,
        "num-prompts": requests,
        "max-concurrency": workload.concurrency,
        "num-warmups": workload.concurrency,
        "temperature": 0,
        "seed": seed,
        "result-filename": saved,
    }
    command = [*VLLM_COMMAND, "bench", "serve", "--save-result", "--disable-tqdm"]
    client = subprocess.run(
        [*command, *(f"--{name}={x}" for name, x in options.items()), *_tokenizer_flags(flags)],
        # The client would send even loopback requests to a proxy that the environment names.
        env=envs.for_child(**PLUGIN_OFF, no_proxy=LOOPBACK),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    result = json.loads(saved.read_text()) if saved.exists() else {}
    generated, asked = result.get("total_output_tokens", 0), requests * workload.new_tokens
    if generated != asked:
        # Once the client has saved a result, it is the server that knows what went wrong.
        log = server.log.read_text(errors="replace") if result else client.stdout
        raise HwpluginError(
            f"`vllm bench serve` got {generated} of {asked} tokens for {workload.name}. "
            f"The {'server' if result else 'client'} says:",
            "\n" + "\n".join(log.splitlines()[-LOG_TAIL_LINES:]),
        )
    return result
