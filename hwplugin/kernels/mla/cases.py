"""Small MLA decode problems that are built to expose faults, and the judging of their results."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hwplugin.kernels.mla.shapes import FP8_DTYPES

# Not a power of two, so that leaving it out or applying it twice shows.
FP8_CACHE_SCALE = 0.37
# Scores this widely spread let a few keys dominate, so that one wrong key changes the result.
SCORE_DEVIATION = 2.0
# Relative to the largest value of a query's output: a few roundings of the weights and the result.
OUTPUT_TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
# Scores are float32 sums of exact products in every dtype.
LSE_TOLERANCE = 1e-3
# Bytes that read as NaN in float32 and as -1 in int32.
POISON_BYTE = 0xFF


@dataclass(frozen=True)
class DecodeCase:
    """The arguments of one call."""

    q_latent: torch.Tensor
    q_rope: torch.Tensor
    cache: torch.Tensor
    block_table: torch.Tensor
    seq_lens: torch.Tensor
    scale: float
    cache_scale: torch.Tensor | None

    def arguments(self, device: torch.device | str | None = None) -> dict[str, Any]:
        """Keyword arguments for `mla_decode` or its reference, on `device` if one is given."""
        return {
            name: value.to(device) if isinstance(value, torch.Tensor) else value
            for name, value in vars(self).items()
        }


def make_case(
    seq_lens: Sequence[int],
    *,
    dtype: torch.dtype,
    cache_dtype: torch.dtype,
    heads: int,
    query_len: int = 1,
    page_size: int = 16,
    latent_dim: int = 512,
    rope_dim: int = 64,
    seed: int = 0,
) -> DecodeCase:
    """A random problem on the CPU, with shuffled pages and NaN in every slot that holds no key.

    Unused entries of the block table name page 0, which is all NaN.
    """
    generator = torch.Generator("cpu").manual_seed(seed)
    width = latent_dim + rope_dim

    def normal(*size: int) -> torch.Tensor:
        return torch.randn(size, generator=generator, dtype=torch.float32, device="cpu")

    counts = [-(-seq_len // page_size) for seq_len in seq_lens]
    order = torch.randperm(sum(counts), generator=generator, device="cpu") + 1
    cache = torch.full(
        (sum(counts) + 1, page_size, width), torch.nan, dtype=torch.float32, device="cpu"
    )
    block_table = torch.zeros(len(counts), max(counts) + 1, dtype=torch.int32, device="cpu")
    for request, (seq_len, pages) in enumerate(zip(seq_lens, order.split(counts), strict=True)):
        block_table[request, : len(pages)] = pages
        positions = torch.arange(seq_len, device="cpu")
        cache[pages[positions // page_size], positions % page_size] = normal(seq_len, width)

    cache_scale = None
    if cache_dtype in FP8_DTYPES:
        cache_scale = torch.tensor([FP8_CACHE_SCALE], dtype=torch.float32, device="cpu")
        cache = (cache / cache_scale).to(torch.float8_e4m3fn).view(cache_dtype)
    rows = len(seq_lens) * query_len
    return DecodeCase(
        # Head-major, as vLLM's batched matmul leaves it.
        q_latent=normal(heads, rows, latent_dim).to(dtype).transpose(0, 1),
        q_rope=normal(rows, heads, rope_dim).to(dtype),
        cache=cache.to(cache_dtype),
        block_table=block_table,
        seq_lens=torch.tensor(seq_lens, dtype=torch.int32, device="cpu"),
        scale=SCORE_DEVIATION * width**-0.5,
        cache_scale=cache_scale,
    )


def describe_mismatch(
    actual: tuple[torch.Tensor, torch.Tensor], expected: tuple[torch.Tensor, torch.Tensor]
) -> str | None:
    """Compare two (output, LSE) pairs. Zeros and -inf must match exactly, and NaN never does."""
    out, lse = (tensor.cpu().float() for tensor in actual)
    expected_out, expected_lse = (tensor.cpu().float() for tensor in expected)
    allowed = OUTPUT_TOLERANCE[expected[0].dtype] * expected_out.abs().amax(-1, keepdim=True)
    comparisons = (
        ("output", out, expected_out, (out - expected_out).abs() <= allowed),
        ("LSE", lse, expected_lse, torch.isclose(lse, expected_lse, rtol=1e-5, atol=LSE_TOLERANCE)),
    )
    for name, values, reference, close in comparisons:
        if not close.all():
            index = tuple((~close).nonzero()[0].tolist())
            return (
                f"the {name} of row {index[0]}, head {index[1]} is {values[index]:.6g} "
                f"where the reference has {reference[index]:.6g}"
            )
    return None
