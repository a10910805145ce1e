"""The inputs that `bench mla` gives to the sparse kernels, with the sizes of real models."""

import torch

from hwplugin.bench.kernel.problem import FILL_TOKENS, Problem
from hwplugin.kernels.sparse import torch_ops as sparse_torch
from hwplugin.kernels.sparse.cases import Arguments
from hwplugin.kernels.sparse.shapes import NO_TOKEN, SCALE_BYTES, Rows

COUNT = 2048
INDEX_HEADS = (32, 64)  # GLM-5 and DeepSeek-V3.2
INDEX_DIM = 128
INDEX_BYTES = INDEX_DIM + SCALE_BYTES


def attention_arguments(problem: Problem, device: torch.device) -> Arguments:
    """For `attend`, with each row's tokens drawn evenly from its context."""
    case = problem.allocate(device)
    requests = torch.arange(len(case.q_latent), device=device).int() // problem.query_len
    rows = Rows(requests, case.seq_lens[requests], case.block_table, problem.context)
    order = torch.rand(len(rows), max(COUNT, problem.context), device=device).argsort(1)
    positions = order[:, :COUNT].sort(1).values.int()
    arguments = case.arguments()
    del arguments["block_table"], arguments["seq_lens"]
    positions = torch.where(positions < problem.context, positions, NO_TOKEN)
    return arguments | {"rows": rows, "positions": positions}


def index_arguments(problem: Problem, rows: Rows, heads: int) -> Arguments:
    """For `choose_tokens`, with a quantised cache."""
    dtype, device, page_size = problem.dtypes[0], rows.keys.device, problem.grid.page_size
    pages = rows.block_table.numel()
    cache = torch.empty(pages, page_size, INDEX_BYTES, dtype=torch.uint8, device=device)
    if not cache.is_meta:
        for slots in torch.arange(pages * page_size, device=device).split(FILL_TOKENS):
            keys = torch.randn(len(slots), INDEX_DIM, device=device)
            sparse_torch.write_index_keys(keys, cache, slots)
    return {
        "queries": torch.randn(len(rows), heads, INDEX_DIM, dtype=dtype, device=device),
        "weights": torch.randn(len(rows), heads, dtype=dtype, device=device),
        "cache": cache,
        "rows": rows,
        "count": COUNT,
    }
