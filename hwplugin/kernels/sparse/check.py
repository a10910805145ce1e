"""The short comparison of the sparse kernels with their reference, made before first use."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from hwplugin.kernels.mla.cases import describe_mismatch
from hwplugin.kernels.mla.check import Decode, describe_error
from hwplugin.kernels.mla.tiling import Card
from hwplugin.kernels.replay import replayed
from hwplugin.kernels.shard import Shard
from hwplugin.kernels.sparse import inputs_triton as sparse_inputs_triton
from hwplugin.kernels.sparse import torch_ops as sparse_torch
from hwplugin.kernels.sparse import triton_ops as sparse_triton
from hwplugin.kernels.sparse.cases import (
    Arguments,
    CacheFormat,
    attention_case,
    describe_wrong_choice,
    index_case,
    make_rows,
    moved,
)
from hwplugin.kernels.sparse.inputs_check import LayerShape, compare_inputs, input_case
from hwplugin.kernels.sparse.shapes import Choice, Rows

# In a replay, each row sees this many times fewer keys than when it was captured.
REPLAY_SHORTENING = 7


def check_sparse_kernels(
    device: torch.device | str,
    dtype: torch.dtype,
    cache_format: CacheFormat,
    heads: int,
    index_heads: int,
    index_dim: int,
    count: int,
    page_size: int,
    shard: Shard,
    quantised_index: bool,
    graphs: bool = True,
    layer: LayerShape | None = None,
) -> str | None:
    """Return None if the kernels are right on this device, or else a sentence that says why not.

    With `graphs`, a GPU also replays captures of them on other lengths. With a `layer`, the fused
    kernels that prepare its inputs are checked too.
    It also compiles the kernels that serving will use.
    """
    setting = f"With {heads} heads, the best {count} tokens and a {cache_format} cache"
    try:
        # The reference stays on the CPU, where no TF32 setting can blur it.
        with torch.device("cpu"):
            decode, prefill = decode_and_prefill_rows(count, page_size, shard)
            index_cases = [
                index_case(rows, dtype, index_heads, index_dim, page_size, quantised_index)
                for rows in (decode, prefill)
            ]
            case = attention_case(decode, dtype, cache_format, heads, count, page_size)
            mismatches = [compare_choices(*pair, count, device, graphs) for pair in index_cases]
            mismatches.append(compare_attention(case, torch.device(device), graphs))
            if layer:
                inputs = input_case(layer, dtype, cache_format, page_size, quantised_index)
                mismatches.append(compare_inputs(sparse_inputs_triton, inputs, device))
    # Triton's compiler, its assembler and the driver share no exception type.
    except Exception as error:
        return f"{setting}, the kernels did not run: {describe_error(error)}."
    return next((f"{setting}, {mismatch}." for mismatch in mismatches if mismatch), None)


def decode_and_prefill_rows(count: int, page_size: int, shard: Shard) -> tuple[Rows, Rows]:
    """Two steps that take every path through the choice of the best `count` tokens."""
    decode = [[sparse_triton.most_unsplit_keys(count) + count], [0], [count // 2]]
    prefill = [range(count - 1, count + 2 * sparse_triton.PREFILL_ROWS), [1]]
    return make_rows(decode, page_size, shard), make_rows(prefill, page_size, shard)


def compare_attention(
    case: Arguments, device: torch.device, graphs: bool, attend: Decode | None = None
) -> str | None:
    """`attend` takes the place of `sparse_triton.attend`."""
    attend = attend or sparse_triton.attend
    return _compare(attend, sparse_torch.attend, describe_mismatch, case, device, graphs)


def compare_choices(
    writing: Arguments,
    choosing: Arguments,
    count: int,
    device: torch.device | str,
    graphs: bool = False,
    card: Card | None = None,
) -> str | None:
    written = moved(writing, device)
    sparse_triton.write_index_keys(**written)
    sparse_torch.write_index_keys(**writing)
    options: Arguments = {"card": card} if card else {}
    ours = partial(sparse_triton.choose_tokens, cache=written["cache"], count=count, **options)
    reference = partial(sparse_torch.choose_tokens, cache=writing["cache"], count=count)
    compared = (ours, reference, describe_wrong_choice)
    mismatch = _compare(*compared, choosing, torch.device(device), graphs)
    ranks = choosing["rows"].shard.ranks
    if mismatch or ranks == 1:
        return mismatch
    # Every shard offers the same scores, for tokens of its own.
    scores, positions = (part.repeat(ranks, 1, 1) for part in reference(**choosing))
    positions = torch.where(
        positions < 0, positions, positions * ranks + torch.arange(ranks).int()[:, None, None]
    )
    merged = sparse_triton.merge_choices(scores.to(device), positions.to(device), count)
    return describe_wrong_choice([merged], [sparse_torch.merge_choices(scores, positions, count)])


def _compare(
    ours: Decode,
    reference: Decode,
    describe: Callable[[Choice, Choice], str | None],
    case: Arguments,
    device: torch.device,
    graphs: bool,
) -> str | None:
    """Run a case, and then replay it with fewer keys in every row."""
    given = moved(case, device)
    if mismatch := describe(ours(**given), reference(**case)):
        return mismatch
    shorter = replace(case["rows"], keys=case["rows"].keys // REPLAY_SHORTENING)
    change = partial(given["rows"].keys.copy_, shorter.keys)
    actual = replayed(partial(ours, **given), change, device, graphs)
    mismatch = describe(actual, reference(**case | {"rows": shorter}))
    return mismatch and f"after the lengths changed, {mismatch}"
