"""The short comparison of the MLA kernel with its reference, made on a card before first use."""

from collections.abc import Callable, Iterable
from functools import partial

import torch

from hwplugin.kernels.mla.cases import POISON_BYTE, DecodeCase, describe_mismatch, make_case
from hwplugin.kernels.mla.decode import mla_decode, workspace_bytes
from hwplugin.kernels.mla.reference import mla_decode_reference
from hwplugin.kernels.replay import replayed

Decode = Callable[..., tuple[torch.Tensor, torch.Tensor]]

# On a GPU these give requests in one piece, in a few, and in enough for the merge to fan out.
CHECK_LENGTHS = (1, 0, 1237, 33, 150)
# No longer than those, since the cache holds no more, and cut up in another way.
REPLAY_LENGTHS = (0, 0, 77, 33, 5)


def check_mla_decode(
    device: torch.device | str,
    dtype: torch.dtype,
    cache_dtype: torch.dtype,
    heads: int,
    query_lens: Iterable[int],
    page_size: int,
    latent_dim: int,
    rope_dim: int,
    graphs: bool = True,
) -> str | None:
    """Return None if the kernel is right on this device, or else a sentence that says why not.

    With `graphs`, a GPU also replays a capture of it on other lengths.
    It also compiles the kernels that serving will use for these query lengths.
    """
    for query_len in sorted(set(query_lens)):
        setting = f"With {heads} heads, {query_len} query token(s) and a {cache_dtype} cache"
        try:
            case = make_case(
                CHECK_LENGTHS,
                dtype=dtype,
                cache_dtype=cache_dtype,
                heads=heads,
                query_len=query_len,
                page_size=page_size,
                latent_dim=latent_dim,
                rope_dim=rope_dim,
            )
            mismatch = compare_decode(case, torch.device(device), graphs)
        # Triton's compiler, its assembler and the driver share no exception type.
        except Exception as error:
            return f"{setting}, the kernel did not run: {describe_error(error)}."
        if mismatch:
            return f"{setting}, {mismatch}."
    return None


def describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()).rstrip('.')}"


def compare_decode(
    case: DecodeCase, device: torch.device, graphs: bool, decode: Decode | None = None
) -> str | None:
    """Run a case of CHECK_LENGTHS, and then replay it with others.

    `decode` takes the place of `mla_decode` with a poisoned workspace.
    """
    rows, heads, latent_dim = case.q_latent.shape
    if decode is None:
        size = workspace_bytes(rows, heads, latent_dim, device)
        workspace = torch.full((size,), POISON_BYTE, dtype=torch.uint8, device=device)
        decode = partial(mla_decode, workspace=workspace)
    given = case.arguments(device)
    # The reference stays on the CPU, where no TF32 setting can blur it.
    if mismatch := describe_mismatch(decode(**given), mla_decode_reference(**case.arguments())):
        return mismatch

    query_len = rows // len(case.seq_lens)
    lengths = {"seq_lens": torch.tensor(REPLAY_LENGTHS, dtype=torch.int32, device="cpu")}
    given["seq_lens"] = given["seq_lens"].clone()
    if query_len > 1:  # as under DCP, where a row's limit does not follow from its place
        earlier_rows = torch.arange(query_len, dtype=torch.int32, device="cpu")
        lengths["row_lens"] = (lengths["seq_lens"][:, None] - earlier_rows).clamp(min=0).flatten()
        given["row_lens"] = given["seq_lens"].repeat_interleave(query_len)

    def change() -> None:
        for name, values in lengths.items():
            given[name].copy_(values)

    actual = replayed(partial(decode, **given), change, device, graphs)
    changed = case.arguments()
    changed.update(lengths)
    mismatch = describe_mismatch(actual, mla_decode_reference(**changed))
    return mismatch and f"after the lengths changed, {mismatch}"
