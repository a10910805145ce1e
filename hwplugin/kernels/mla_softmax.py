"""Online softmax over tiles of the latent cache, whichever way the tiles' slots were chosen."""

import math

import triton
import triton.language as tl

LN_2 = tl.constexpr(math.log(2))
LOG2_E = tl.constexpr(math.log2(math.e))
# A finite floor for the running maximum, so that a query with no key never computes inf - inf.
NO_SCORE = tl.constexpr(-1e30)

# The sign, exponent and mantissa of e4m3 within a float16. The exponent biases differ by 8.
E4M3_SHIFT = tl.constexpr(7)
E4M3_BITS = tl.constexpr(-0x4080)
E4M3_REBIAS = tl.constexpr(256.0)
FLOAT32_EXPONENT = tl.constexpr(0x7F800000)
SMALLEST_UNIT = tl.constexpr(2.0**-64)


@triton.jit
def load_keys(
    slots: tl.tensor,
    present: tl.tensor,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    DOT: tl.constexpr,
) -> tl.tensor:
    """Load WIDTH columns of the cache rows at `slots`; absent rows are zeros.

    An int8 cache is e4m3 on a card that lacks the type, and comes back divided by E4M3_REBIAS.
    """
    columns = FIRST + tl.arange(0, WIDTH)
    keys = tl.load(
        slots[:, None] + columns[None, :], mask=present[:, None], other=0.0, cache_modifier=".cg"
    )
    if keys.dtype == tl.int8:
        keys = ((keys.to(tl.int16) << E4M3_SHIFT) & E4M3_BITS).to(tl.float16, bitcast=True)
    return keys.to(DOT)


@triton.jit
def power_of_two_below(magnitude: tl.tensor) -> tl.tensor:
    """A divisor that brings `magnitude` into [1, 2) without rounding anything."""
    exponent = magnitude.to(tl.int32, bitcast=True) & FLOAT32_EXPONENT
    return tl.maximum(exponent.to(tl.float32, bitcast=True), SMALLEST_UNIT)


@triton.jit
def normalizer(peak: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return 1 / total and the base-2 LSE. With no key they are finite and -inf."""
    safe_total = tl.where(total == 0, 1.0, total)
    return 1.0 / safe_total, tl.where(total == 0, float("-inf"), peak + tl.log2(safe_total))
