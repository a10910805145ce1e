"""The tilings that `hwplugin tune` chooses among. A nightly test compiles every one of them."""

from dataclasses import replace
from types import MappingProxyType

from hwplugin.kernels.mla.shapes import CacheFormat
from hwplugin.kernels.mla.tiling import (
    INTERPRETER,
    QUERY_COUNTS,
    Card,
    Family,
    Tiling,
    Workload,
    default_tiling,
)

_KIB = 1024
_WIDEST_TILE = 64
_FORMATS: tuple[tuple[Family, CacheFormat], ...] = (
    ("dense", "plain"),
    ("sparse", "plain"),
    ("dense", "fp8"),
    ("sparse", "fp8"),
    ("sparse", "packed"),
)
WORKLOADS = tuple(
    Workload(family, cache_format, queries)
    for family, cache_format in _FORMATS
    for queries in QUERY_COUNTS[family]
)

_NARROW = Tiling(queries=16, keys=32, warps=4, buffers=2)
_MEDIUM = Tiling(queries=32, keys=32, warps=4, buffers=2)
_WIDE = Tiling(queries=64, keys=32, warps=8, buffers=2)
# These hold as many of the five strips of queries as their registers allow.
_SPLIT_NARROW = replace(_NARROW, split_columns=True, held_strips=5)
_SPLIT_MEDIUM = replace(_MEDIUM, keys=16, split_columns=True, held_strips=1)
_SPLIT_WIDE = replace(_WIDE, split_columns=True, held_strips=1)
_SPLIT_WIDE_AND_SHORT = replace(_SPLIT_WIDE, keys=16, held_strips=2)


def _lazy(tiling: Tiling) -> Tiling:
    return replace(tiling, lazy_rescale=True)


def _paired(tiling: Tiling) -> Tiling:
    return replace(tiling, residents=2)


_AMPERE = (
    _paired(_SPLIT_NARROW),
    replace(_NARROW, buffers=3),
    _paired(_SPLIT_MEDIUM),
    _MEDIUM,
    _lazy(_WIDE),
    replace(_SPLIT_WIDE_AND_SHORT, buffers=3),
)
_AMPERE_PLAIN = (
    *_AMPERE,
    _lazy(_paired(_SPLIT_NARROW)),
    replace(_SPLIT_NARROW, keys=64),
    _SPLIT_WIDE,
)
_ADA = (_SPLIT_NARROW, _lazy(_NARROW), replace(_SPLIT_MEDIUM, buffers=3), _SPLIT_WIDE_AND_SHORT)
_ADA_PLAIN = (*_ADA, _lazy(_SPLIT_NARROW), replace(_NARROW, keys=64, buffers=1))
_HOPPER = (
    _paired(_SPLIT_NARROW),
    _lazy(_paired(_NARROW)),
    _paired(replace(_SPLIT_MEDIUM, buffers=4)),
    replace(_WIDE, buffers=3),
    _lazy(_WIDE),
)
_HOPPER_PLAIN = (*_HOPPER, replace(_SPLIT_WIDE, buffers=3))
# The assembler needs a few more registers for these cards, so fewer queries are held.
_SPLIT_BLACKWELL = replace(_SPLIT_NARROW, held_strips=4)
_BLACKWELL = (_lazy(_NARROW), _SPLIT_BLACKWELL)
_BLACKWELL_PLAIN = (*_BLACKWELL, _lazy(_SPLIT_BLACKWELL), _SPLIT_WIDE_AND_SHORT)
_INTERPRETED = (replace(_lazy(_SPLIT_NARROW), keys=64),)

# By major capability and KiB of shared memory: those for a 16-bit cache, and those for fp8.
_ALTERNATIVES = MappingProxyType(
    {
        (8, 163): (_AMPERE_PLAIN, _AMPERE),
        (8, 99): (_ADA_PLAIN, _ADA),
        (9, 227): (_HOPPER_PLAIN, _HOPPER),
        (12, 99): (_BLACKWELL_PLAIN, _BLACKWELL),
        (INTERPRETER.capability, INTERPRETER.shared_bytes): (_INTERPRETED, _INTERPRETED),
    }
)


def candidates(card: Card, workload: Workload) -> list[Tiling]:
    """The default first. A card of an unknown kind has no other."""
    plain, fp8 = _ALTERNATIVES.get((card.capability // 10, card.shared_bytes // _KIB), ((), ()))
    # A wider tile would be padding, and a far narrower one would read the cache too often.
    widths = range(min(workload.queries, _WIDEST_TILE) // 2, workload.queries + 1)
    alternatives = plain if workload.cache_format == "plain" else fp8
    suitable = [tiling for tiling in alternatives if tiling.queries in widths]
    return list(dict.fromkeys([default_tiling(card, workload), *suitable]))
