"""`bench mla --compile-only`: what each kernel would take from each card."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

import torch
from triton.compiler.errors import CompilationError

from hwplugin.bench.kernel import rivals as mla_rivals
from hwplugin.bench.kernel import sparse_problem
from hwplugin.bench.kernel.grid import DENSE, PACKED_DTYPES, SPARSE, Grid
from hwplugin.bench.kernel.machine_code import WARP_SIZE
from hwplugin.bench.kernel.offline import compile_launches, read_resources
from hwplugin.bench.kernel.problem import Problem
from hwplugin.errors import UnsupportedError
from hwplugin.kernels.mla.attention import mla_attention_kernel
from hwplugin.kernels.mla.decode import INTERPRETED, mla_decode, workspace_bytes
from hwplugin.kernels.mla.shapes import FP8_DTYPES, CacheFormat
from hwplugin.kernels.mla.tiling import KNOWN_CARDS, Tiling, choose_tiling
from hwplugin.kernels.sparse import inputs_triton as sparse_inputs_triton
from hwplugin.kernels.sparse import triton_ops as sparse_triton
from hwplugin.kernels.sparse.attention import sparse_attention_kernel
from hwplugin.kernels.sparse.index import index_scores_kernel
from hwplugin.kernels.sparse.inputs_check import LayerShape, input_case

SCRATCH_ROWS = 256
SCRATCH_CONTEXT = 163_840
PREFILL_ROWS = 16_384
PREFILL_CONTEXT = 1 << 20
SCRATCH_LIMIT_BYTES = 256 << 20
REGISTERS_PER_MULTIPROCESSOR = 65_536
# The driver takes this from each program. A multiprocessor has a program's limit plus this.
RESERVED_SHARED_BYTES = 1024

Row = dict[str, Any]
_META = torch.device("meta")
ATTENTION_KERNELS = (mla_attention_kernel.__name__, sparse_attention_kernel.__name__)
_MERGED_SHARDS = 4
_DEEPSEEK_LAYER = LayerShape()
_GLM_LAYER = LayerShape(q_lora=2048, heads=8, plain_dim=192, index_heads=32, index_is_neox=False)


def compile_report(grid: Grid, with_rivals: bool, progress: Callable[[str], None]) -> Row:
    """Our kernels, stock's where vLLM imports, and the limits that ours break."""
    if INTERPRETED:
        raise UnsupportedError(
            "Triton's interpreter is on, so nothing can be compiled.", "Unset TRITON_INTERPRET."
        )
    with_stock, notes = False, []
    if with_rivals:
        rivals, all_notes = mla_rivals.find_rivals()
        with_stock = mla_rivals.STOCK in rivals
        notes = [note for note in all_notes if note.startswith(mla_rivals.STOCK)]

    kernels: list[Row] = []
    stock_kernels: list[Row] = []
    for target, kv_dtype in itertools.product(grid.targets, grid.kv_dtypes_of(DENSE)):
        progress(f"compiling {kv_dtype} for {target}")
        kernels += _our_rows(grid, target, kv_dtype)
        if with_stock:
            # Stock compiles anew for each head count, to the same tile.
            for heads in sorted({min(grid.heads), max(grid.heads)}):
                problem = Problem(grid, kv_dtype, heads, 1, SCRATCH_ROWS, SCRATCH_CONTEXT)
                stock_kernels += _stock_rows(problem, target)
    for target, kv_dtype in itertools.product(grid.targets, grid.kv_dtypes_of(SPARSE)):
        progress(f"compiling sparse {kv_dtype} for {target}")
        kernels += _sparse_rows(grid, target, kv_dtype)
    return {
        "kernels": kernels,
        "stock_kernels": stock_kernels,
        "problems": [problem for row in kernels for problem in broken_limits(row)],
        "notes": notes,
    }


def broken_limits(row: Row) -> list[str]:
    residents = row["residents"]
    shared_budget = (row["shared_limit_bytes"] + RESERVED_SHARED_BYTES) // residents
    registers = residents * row["warps"] * WARP_SIZE * row["registers"]
    multiplies = row["name"] in (*ATTENTION_KERNELS, index_scores_kernel.__name__)
    scratch = max(row.get("scratch_bytes", 0), row.get("prefill_scratch_bytes", 0))
    faults = {
        "spills registers": row["spill_bytes"] > 0,
        "exceeds shared memory": row["shared_bytes"] + RESERVED_SHARED_BYTES > shared_budget,
        "exceeds the register file": registers > REGISTERS_PER_MULTIPROCESSOR,
        "exceeds the scratch limit": scratch > SCRATCH_LIMIT_BYTES,
        "has no tensor-core instructions": multiplies and not row["tensor_core_instructions"],
        "has no asynchronous copies": multiplies and not row["async_copies"],
    }
    subject = f"{row['name']} ({row['target']}, {row['kv_dtype']}, {row['heads']} heads)"
    return [f"{subject} {fault}." for fault, found in faults.items() if found]


def _our_rows(grid: Grid, target: str, kv_dtype: str) -> Iterator[Row]:
    """Rows for each head count, and for any longer query that needs a tiling of its own."""
    card = KNOWN_CARDS[target]
    seen = set()
    for query_len, heads in itertools.product(sorted(grid.query_lens), grid.heads):
        batch = max(1, SCRATCH_ROWS // query_len)
        problem = Problem(grid, kv_dtype, heads, query_len, batch, SCRATCH_CONTEXT)
        tiling = choose_tiling(card, problem.dtypes[1] in FP8_DTYPES, heads * query_len)
        if tiling in seen and query_len > min(grid.query_lens):
            continue
        seen.add(tiling)
        with compile_launches(card.capability) as kernels:
            mla_decode(**problem.allocate(_META).arguments(), card=card)
        scratch = workspace_bytes(SCRATCH_ROWS, heads, grid.latent_dim, card)
        yield from describe_kernels(kernels, _setting(problem, target, scratch), tiling)


def _sparse_rows(grid: Grid, target: str, kv_dtype: str) -> Iterator[Row]:
    """Attention for each head count, each indexer in decode and prefill, and a layer's inputs."""
    card, count = KNOWN_CARDS[target], sparse_problem.COUNT

    def setting(problem: Problem) -> Row:
        decode, prefill = (
            sparse_triton.scratch_bytes(*size, count, problem.heads, grid.latent_dim, card)
            for size in ((SCRATCH_ROWS, SCRATCH_CONTEXT), (PREFILL_ROWS, PREFILL_CONTEXT))
        )
        return _setting(problem, target, decode) | {"prefill_scratch_bytes": prefill}

    for heads in grid.heads:
        problem = Problem(grid, kv_dtype, heads, 1, SCRATCH_ROWS, SCRATCH_CONTEXT)
        with compile_launches(card.capability) as kernels:
            sparse_triton.attend(**sparse_problem.attention_arguments(problem, _META), card=card)
        tiling = sparse_triton.attention_tiling(card, problem.dtypes[1] in FP8_DTYPES, heads)
        yield from describe_kernels(kernels, setting(problem), tiling)
    # A lone row of decode is split for selection, and so launches every form of that kernel.
    for heads, query_len in itertools.product(sparse_problem.INDEX_HEADS, (1, SCRATCH_ROWS)):
        problem = Problem(grid, kv_dtype, heads, query_len, 1, SCRATCH_CONTEXT)
        rows = sparse_problem.attention_arguments(problem, _META)["rows"]
        index = sparse_problem.index_arguments(problem, rows, heads)
        with compile_launches(card.capability) as kernels:
            sparse_triton.write_index_keys(index["queries"][:, 0], index["cache"], rows.keys.long())
            choice = sparse_triton.choose_tokens(**index, card=card)
            scores, positions = (part.repeat(_MERGED_SHARDS, 1, 1) for part in choice)
            sparse_triton.merge_choices(scores, positions, count)
        yield from describe_kernels(kernels, setting(problem), None)
    for layer in (_DEEPSEEK_LAYER, _GLM_LAYER):
        problem = Problem(grid, kv_dtype, layer.heads, 1, SCRATCH_ROWS, SCRATCH_CONTEXT)
        cache_format = _cache_format(problem)
        case = input_case(layer, problem.dtypes[0], cache_format, grid.page_size, True)
        with compile_launches(card.capability) as kernels:
            case.on(_META).run(sparse_inputs_triton)
        yield from describe_kernels(kernels, setting(problem), None)


def _cache_format(problem: Problem) -> CacheFormat:
    if problem.kv_dtype in PACKED_DTYPES:
        return "packed"
    return "fp8" if problem.dtypes[1] in FP8_DTYPES else "plain"


def describe_kernels(kernels: list[Any], setting: Row, tiling: Tiling | None) -> Iterator[Row]:
    for kernel in kernels:
        used = tiling if kernel.name in ATTENTION_KERNELS else None
        yield {
            **asdict(read_resources(kernel)),
            **setting,
            "tile": f"{used.queries}x{used.keys}" if used else None,
            "residents": used.residents if used else 1,
        }


def _stock_rows(problem: Problem, target: str) -> list[Row]:
    card = KNOWN_CARDS[target]
    scratch = mla_rivals.stock_scratch_bytes(
        SCRATCH_ROWS, problem.heads, problem.grid.latent_dim, SCRATCH_CONTEXT, card
    )
    setting = _setting(problem, target, scratch)
    try:
        with compile_launches(card.capability) as kernels:
            mla_rivals.triton_mla(problem.allocate(_META), SCRATCH_CONTEXT, card)()
    except CompilationError as error:
        return [{"name": mla_rivals.STOCK, **setting, "error": str(error).splitlines()[-1]}]
    return [{**asdict(read_resources(kernel)), **setting} for kernel in kernels]


def _setting(problem: Problem, target: str, scratch_bytes: int) -> Row:
    return {
        "target": target,
        "kv_dtype": problem.kv_dtype,
        "heads": problem.heads,
        "query_len": problem.query_len,
        "shared_limit_bytes": KNOWN_CARDS[target].shared_bytes,
        "scratch_bytes": scratch_bytes,
    }
