"""`bench mla` on a GPU: our kernel beside vLLM's and beside a device copy."""

import functools
import itertools
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from hwplugin.bench.kernel import sparse_problem
from hwplugin.bench.kernel.grid import DENSE, SPARSE, Grid
from hwplugin.bench.kernel.problem import Problem
from hwplugin.bench.kernel.rivals import STOCK, Contender, Launch, find_rivals
from hwplugin.errors import HwpluginError, UnsupportedError
from hwplugin.kernels.mla.cases import OUTPUT_TOLERANCE, DecodeCase
from hwplugin.kernels.mla.decode import INTERPRETED, mla_decode, workspace_bytes
from hwplugin.kernels.mla.reference import mla_decode_reference
from hwplugin.kernels.mla.tiling import Card
from hwplugin.kernels.mla.tune_file import tuned_card
from hwplugin.kernels.sparse import torch_ops as sparse_torch
from hwplugin.kernels.sparse import triton_ops as sparse_triton
from hwplugin.kernels.sparse.cases import Arguments

OURS = "hwplugin"
COPY = "copy"
SPARSE_ATTENTION = "sparse attention"
INDEXER = "indexer"
SELECTED_COPY = "copy of the selection"
SECONDS_PER_KERNEL = 0.1
MIN_REPEATS = 3
MAX_REPEATS = 50
# Twice the largest L2 cache.
EVICTION_BYTES = 256 << 20

_AXES = ("kv_dtype", "heads", "query_len", "batch", "context")
_PER_ROW_ARGUMENTS = ("q_latent", "q_rope", "positions", "queries", "weights", "rows")

Row = dict[str, Any]
Timer = Callable[[Launch], float]


@dataclass(frozen=True)
class Target:
    """Our speed over the rival's must reach `ratio` on every shape with this many heads."""

    description: str
    rival: str
    ratio: float
    heads: int | None = None


TARGETS = (
    Target(f"never slower than {STOCK}", STOCK, 1.0),
    Target(f"1.5 times {STOCK} at 128 heads", STOCK, 1.5, heads=128),
    Target("85% of copy bandwidth at 16 heads", COPY, 0.85, heads=16),
    Target("sparse: 70% of copy bandwidth on the selected tokens", SELECTED_COPY, 0.7),
)


def timing_report(grid: Grid, with_rivals: bool, progress: Callable[[str], None]) -> Row:
    if INTERPRETED or not torch.cuda.is_available():
        raise UnsupportedError(
            "Timing needs a CUDA GPU with Triton's interpreter off, and this process has none.",
            "Use --compile-only, which needs no GPU.",
        )
    device = torch.device("cuda", torch.cuda.current_device())
    rivals, notes = find_rivals() if with_rivals else ({}, [])
    report = time_grid(grid, device, rivals, time_on_gpu, progress)
    return {"device": torch.cuda.get_device_name(device), **report, "notes": notes}


def time_grid(
    grid: Grid,
    device: torch.device,
    rivals: Mapping[str, Contender],
    timer: Timer,
    progress: Callable[[str], None],
    card: Card | None = None,
) -> Row:
    """Our kernels get the tilings of `card`, which by default are those that the engine uses."""
    card = card or tuned_card(device)
    results, skipped = [], []
    sizes = (grid.batches, grid.contexts)
    # Sparse rows share no loads, so further query tokens would only repeat larger batches.
    for family, *point in (
        *itertools.product([DENSE], grid.kv_dtypes_of(DENSE), grid.heads, grid.query_lens, *sizes),
        *itertools.product([SPARSE], grid.kv_dtypes_of(SPARSE), grid.heads, [1], *sizes),
    ):
        shape: Row = dict(zip(_AXES, point, strict=True))
        problem = Problem(grid, **shape)
        shape["family"] = family
        progress(", ".join(f"{name} {value}" for name, value in shape.items()))
        try:
            if family == DENSE:
                results.append(shape | _time_problem(problem, device, rivals, timer, card))
            else:
                results.append(shape | _time_sparse(problem, device, timer, card))
        except torch.OutOfMemoryError:
            skipped.append({**shape, "reason": "does not fit in device memory"})
        torch.cuda.empty_cache()
    return {
        "results": results,
        "skipped": skipped,
        "targets": [judge(target, results) for target in TARGETS],
    }


def judge(target: Target, results: list[Row]) -> Row:
    """`met` is None where nothing was measured."""
    ratios = [
        row["speedup"][target.rival]
        for row in results
        if target.rival in row["speedup"] and target.heads in (None, row["heads"])
    ]
    return {
        "target": target.description,
        "shapes": len(ratios),
        "shapes_met": sum(ratio >= target.ratio for ratio in ratios),
        "worst": min(ratios, default=None),
        "median": statistics.median(ratios) if ratios else None,
        "met": min(ratios) >= target.ratio if ratios else None,
    }


def time_on_gpu(launch: Launch) -> float:
    """Median seconds of a CUDA graph replay, as in serving, with a cold L2 cache."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch()
    bystander = torch.zeros(EVICTION_BYTES // 4, dtype=torch.float32, device="cuda")

    def replay() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # Reading leaves no dirty lines to write back, and keeps the GPU busy while we enqueue.
        bystander.sum()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    repeats = min(max(int(SECONDS_PER_KERNEL / replay()), MIN_REPEATS), MAX_REPEATS)
    return statistics.median(replay() for _ in range(repeats))


def _time_problem(
    problem: Problem,
    device: torch.device,
    rivals: Mapping[str, Contender],
    timer: Timer,
    card: Card,
) -> Row:
    case = problem.allocate(device)
    expected = _last_request_reference(case, problem.query_len)

    def measure(name: str, contender: Contender) -> float:
        launch = contender(case, problem.context, card)
        check_output(name, launch()[-problem.query_len :], expected, case.q_latent.dtype)
        return timer(launch)

    seconds, failures = {OURS: measure(OURS, _ours)}, {}
    for name, contender in rivals.items():
        try:
            seconds[name] = measure(name, contender)
        # Stock's scratch outgrows the card, and its fp8 kernel does not build for every one.
        except Exception as error:
            last_line = str(error).strip().rpartition("\n")[2]
            failures[name] = f"{type(error).__name__}: {last_line}"
    seconds[COPY] = _time_copy(case.cache, problem.cache_bytes, timer)
    return {
        "microseconds": {name: time * 1e6 for name, time in seconds.items()},
        "gb_per_s": {name: problem.cache_bytes / time / 1e9 for name, time in seconds.items()},
        "tflops": {
            name: problem.flops / time / 1e12 for name, time in seconds.items() if name != COPY
        },
        "speedup": {name: time / seconds[OURS] for name, time in seconds.items() if name != OURS},
        "failures": failures,
    }


def time_sparse_kernels(
    problem: Problem, case: Arguments, index_heads: int, timer: Timer, card: Card
) -> dict[str, float]:
    """The seconds of attention on `case`, and of an indexer on the same rows."""
    index = sparse_problem.index_arguments(problem, case["rows"], index_heads)
    seconds = {}
    for name, function, arguments in (
        (SPARSE_ATTENTION, "attend", case),
        (INDEXER, "choose_tokens", index),
    ):
        launch = functools.partial(getattr(sparse_triton, function), **arguments, card=card)
        last_row = arguments | last_rows(arguments, 1)
        results = launch()[0][-1:], getattr(sparse_torch, function)(**last_row)[0]
        if name == INDEXER:  # a choice has any order, and -inf for padding
            results = tuple(part.sort().values.nan_to_num(torch.nan, neginf=0) for part in results)
        check_output(name, results[0], results[1].float(), problem.dtypes[0])
        seconds[name] = timer(launch)
    return seconds


def last_rows(arguments: Arguments, count: int) -> Arguments:
    return {key: arguments[key][-count:] for key in arguments.keys() & _PER_ROW_ARGUMENTS}


def _time_sparse(problem: Problem, device: torch.device, timer: Timer, card: Card) -> Row:
    case = sparse_problem.attention_arguments(problem, device)
    seconds = time_sparse_kernels(problem, case, max(sparse_problem.INDEX_HEADS), timer, card)
    selected = replace(problem, context=min(problem.context, sparse_problem.COUNT))
    seconds[SELECTED_COPY] = _time_copy(case["cache"], selected.cache_bytes, timer)
    moved = dict.fromkeys(seconds, selected.cache_bytes)
    moved[INDEXER] = problem.batch * problem.context * sparse_problem.INDEX_BYTES
    return {
        "microseconds": {name: time * 1e6 for name, time in seconds.items()},
        "gb_per_s": {name: moved[name] / time / 1e9 for name, time in seconds.items()},
        "tflops": {SPARSE_ATTENTION: selected.flops / seconds[SPARSE_ATTENTION] / 1e12},
        "speedup": {SELECTED_COPY: seconds[SELECTED_COPY] / seconds[SPARSE_ATTENTION]},
        "failures": {},
    }


def check_output(
    name: str, actual: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype
) -> None:
    error = (actual.float() - expected).abs().max()
    if not error <= OUTPUT_TOLERANCE[dtype] * expected.abs().max():
        raise HwpluginError(
            f"{name} is off the reference by {error:.3g}.", "Its speed would mean nothing."
        )


def _time_copy(cache: torch.Tensor, size: int, timer: Timer) -> float:
    """Half read and half written moves `size` bytes. It ruins the cache."""
    source, destination = cache.view(torch.uint8).flatten()[:size].chunk(2)
    return timer(lambda: destination.copy_(source))


def _ours(case: DecodeCase, context: int, card: Card) -> Launch:
    rows, heads, latent_dim = case.q_latent.shape
    size = workspace_bytes(rows, heads, latent_dim, card)
    workspace = torch.empty(size, dtype=torch.uint8, device=case.cache.device)
    return lambda: mla_decode(**case.arguments(), workspace=workspace, card=card)[0]


def _last_request_reference(case: DecodeCase, query_len: int) -> torch.Tensor:
    last = replace(
        case,
        q_latent=case.q_latent[-query_len:],
        q_rope=case.q_rope[-query_len:],
        block_table=case.block_table[-1:],
        seq_lens=case.seq_lens[-1:],
    )
    return mla_decode_reference(**last.arguments())[0].float()
