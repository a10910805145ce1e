"""The jobs that time kernels. They run one at a time, with the card to themselves."""

import functools
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from hwplugin.bench.kernel import rival_folder, sparse_problem
from hwplugin.bench.kernel import rivals as mla_rivals
from hwplugin.bench.kernel import timing as mla_timing
from hwplugin.bench.kernel.grid import Grid
from hwplugin.bench.kernel.problem import Problem
from hwplugin.bench.kernel.rivals import Contender, Launch
from hwplugin.bench.tune import launches
from hwplugin.bench.tune.report import Row
from hwplugin.bench.tune.subject import DTYPE, KV_DTYPES, PAGE_SIZE, Subject, make_problem
from hwplugin.kernels.mla.reference import mla_decode_reference
from hwplugin.kernels.mla.shapes import CacheFormat
from hwplugin.kernels.mla.tiling import Family, Tiling, Workload
from hwplugin.kernels.sparse import torch_ops as sparse_torch
from hwplugin.kernels.sparse.cases import Arguments

# Requests, and the longest context among them.
RAGGED_BATCHES = ((4, 32768), (32, 8192), (128, 4096))
_INTERPRETED_BATCHES = ((2, 70),)
SHORTEST_SHARE = 1 / 16
PREFILL_ROWS, PREFILL_CONTEXT = 2048, 32768
_INTERPRETED_PREFILL = (4, 40)
_PREFILL_HEADS = 16
PREFILL_WORKLOAD = Workload("sparse", "plain", _PREFILL_HEADS)


def time_on_cpu(launch: Launch) -> float:
    start = time.perf_counter()
    launch()
    return time.perf_counter() - start


def _timer(subject: Subject) -> mla_timing.Timer:
    return time_on_cpu if subject.card.is_interpreter else mla_timing.time_on_gpu


def time_tilings(subject: Subject, workload: Workload, tilings: Sequence[Tiling]) -> Row:
    """`seconds` has a list for each tiling, with its time on each ragged batch."""
    seconds: list[list[float]] = [[] for _ in tilings]
    for batch, context in _INTERPRETED_BATCHES if subject.card.is_interpreter else RAGGED_BATCHES:
        problem = make_problem(KV_DTYPES[workload.cache_format], workload.queries, batch, context)
        given = launches.arguments(workload.family, problem, subject.device)
        lengths = given["seq_lens"] if workload.family == "dense" else given["rows"].keys
        lengths.copy_(torch.linspace(context * SHORTEST_SHARE, context, batch))
        expected = _last_request(workload.family, given, problem.query_len)
        for tiling, times in zip(tilings, seconds, strict=True):
            kernel = launches.kernel(workload.family, subject.card, tiling)
            launch = functools.partial(_output, kernel, given)
            mla_timing.check_output(str(tiling), launch()[-problem.query_len :], expected, DTYPE)
            times.append(_timer(subject)(launch))
    return {"seconds": seconds}


def _output(kernel: launches.Attention, given: Arguments) -> torch.Tensor:
    return kernel(**given)[0]


def _last_request(family: Family, given: Arguments, query_len: int) -> torch.Tensor:
    last = given | mla_timing.last_rows(given, query_len)
    if family == "sparse":
        return sparse_torch.attend(**last)[0].float()
    last |= {name: given[name][-1:] for name in ("block_table", "seq_lens")}
    return mla_decode_reference(**last)[0].float()


def benchmark_shapes(subject: Subject) -> list[Grid]:
    """One shape each. Those that a target names come first, in case the time runs out."""
    one = Grid(("bf16",), PAGE_SIZE, query_lens=(1,), families=("dense",))
    if subject.card.is_interpreter:
        # The interpreter cannot multiply bfloat16, and only our kernels work round that.
        small = replace(one, kv_dtypes=("fp16",), heads=(16,), batches=(2,), contexts=(70,))
        return [small, replace(small, families=("sparse",))]
    kinds = [
        *(replace(one, heads=(heads,)) for heads in (16, 128)),
        replace(one, heads=(16,), families=("sparse",)),
        *(replace(one, heads=(heads,)) for heads in (32, 64)),
        replace(one, heads=(16,), query_lens=(3,)),
        *(replace(one, heads=(heads,), kv_dtypes=("fp8",)) for heads in (16, 128)),
        replace(one, heads=(64,), kv_dtypes=("fp8_ds_mla",), families=("sparse",)),
    ]
    sizes = ((64, 8192), (8, 32768), (1, 32768))
    return [
        replace(kind, batches=(batch,), contexts=(context,))
        for batch, context in sizes
        for kind in kinds
    ]


def workload_of(shape: Grid) -> Workload:
    """The one whose tuned tiling serves this one of the `benchmark_shapes`."""
    family: Family = "dense" if shape.families == ("dense",) else "sparse"
    formats: dict[str, CacheFormat] = {"fp8": "fp8", "fp8_ds_mla": "packed"}
    queries = shape.heads[0] * shape.query_lens[0]
    return Workload(family, formats.get(shape.kv_dtypes[0], "plain"), queries).as_tuned()


@functools.cache
def _rivals(folder: Path | None) -> tuple[dict[str, Contender], list[str]]:
    if folder:
        rival_folder.stand_in_for_vllm(folder)
    return mla_rivals.find_rivals()


def time_beside_rivals(subject: Subject, grid: Grid, folder: Path | None) -> Row:
    rivals, notes = _rivals(folder)
    report = mla_timing.time_grid(
        grid, subject.device, rivals, _timer(subject), lambda _: None, subject.card
    )
    notes = notes + [
        f"A shape of {one['batch']} requests {one['reason']}." for one in report["skipped"]
    ]
    return {"results": report["results"], "notes": notes}


def time_prefill(subject: Subject, index_heads: int) -> Row:
    """One layer's indexer and attention, for a chunk of a prompt with its context cached."""
    is_small = subject.card.is_interpreter
    rows, context = _INTERPRETED_PREFILL if is_small else (PREFILL_ROWS, PREFILL_CONTEXT)
    problem = Problem(Grid(("bf16",), PAGE_SIZE), "bf16", _PREFILL_HEADS, rows, 1, context)
    case = sparse_problem.attention_arguments(problem, subject.device)
    seconds = mla_timing.time_sparse_kernels(
        problem, case, index_heads, _timer(subject), subject.card
    )
    scoring_flops = 2 * rows * context * index_heads * sparse_problem.INDEX_DIM
    return {
        "rows": rows,
        "context": context,
        "heads": _PREFILL_HEADS,
        "index_heads": index_heads,
        "microseconds": {name: value * 1e6 for name, value in seconds.items()},
        "indexer_tflops": scoring_flops / seconds[mla_timing.INDEXER] / 1e12,
    }
