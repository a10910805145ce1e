"""The shapes that `bench mla` covers. Imports neither torch nor Triton."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

from hwplugin.errors import BadInputError

# The torch dtypes of the queries and of the cache.
KV_DTYPES = MappingProxyType(
    {
        "bf16": ("bfloat16", "bfloat16"),
        "fp16": ("float16", "float16"),
        "fp8": ("bfloat16", "float8_e4m3fn"),
        "fp8-fp16": ("float16", "float8_e4m3fn"),
        "fp8_ds_mla": ("bfloat16", "uint8"),
        "fp8_ds_mla-fp16": ("float16", "uint8"),
    }
)
PACKED_DTYPES = ("fp8_ds_mla", "fp8_ds_mla-fp16")
DENSE, SPARSE = FAMILIES = ("dense", "sparse")
TARGETS = ("sm80", "sm86", "sm89", "sm90", "sm120")
PAGE_MULTIPLE = 16


@dataclass(frozen=True)
class Grid:
    """Every combination of these is measured. Only compiling has targets; only timing batches."""

    kv_dtypes: Sequence[str]
    page_size: int
    heads: Sequence[int] = (16, 32, 64, 128)
    query_lens: Sequence[int] = (1, 2, 3, 4)
    batches: Sequence[int] = (1, 8, 64, 256)
    contexts: Sequence[int] = (1024, 8192, 32768, 131072)
    targets: Sequence[str] = TARGETS
    families: Sequence[str] = FAMILIES
    latent_dim: int = 512
    rope_dim: int = 64

    def __post_init__(self) -> None:
        _check_choices("--kv-dtype", self.kv_dtypes, tuple(KV_DTYPES))
        _check_choices("--target", self.targets, TARGETS)
        _check_choices("--family", self.families, FAMILIES)
        if not any(map(self.kv_dtypes_of, FAMILIES)):
            raise BadInputError(
                "No kernel of that --family reads that --kv-dtype.",
                "fp8_ds_mla is for the sparse kernels, with latent 512 + rope 64.",
            )
        counts = {
            "--heads": self.heads,
            "--query-len": self.query_lens,
            "--batch": self.batches,
            "--context": self.contexts,
        }
        for flag, values in counts.items():
            if min(values) < 1:
                raise BadInputError(f"{flag} is {min(values)}.", "Give a number of 1 or more.")
        if min(self.contexts) < max(self.query_lens):
            raise BadInputError(
                f"--context {min(self.contexts)} is less than --query-len {max(self.query_lens)}.",
                "The context includes the query tokens, so make it at least as long.",
            )
        if self.page_size < 1 or self.page_size % PAGE_MULTIPLE:
            raise BadInputError(
                f"--page-size is {self.page_size}.", f"Give a positive multiple of {PAGE_MULTIPLE}."
            )

    def kv_dtypes_of(self, family: str) -> list[str]:
        if family not in self.families:
            return []
        reads_packed = family == SPARSE and (self.latent_dim, self.rope_dim) == (512, 64)
        return [name for name in self.kv_dtypes if reads_packed or name not in PACKED_DTYPES]


def _check_choices(flag: str, values: Sequence[str], allowed: Sequence[str]) -> None:
    for value in values:
        if value not in allowed:
            raise BadInputError(f"{flag} is {value!r}.", f"Choose from {', '.join(allowed)}.")


def choose_grid(compile_only: bool, **flags: Any) -> Grid:
    """The default grid, narrowed by the flags that were given."""
    given = {name: value for name, value in flags.items() if value not in (None, [], ())}
    if compile_only:
        if given.keys() & {"batches", "contexts"}:
            raise BadInputError(
                "--batch and --context do not change what is compiled.",
                "Leave them out, or leave out --compile-only.",
            )
        return replace(Grid(tuple(KV_DTYPES), page_size=16), **given)
    if "targets" in given:
        raise BadInputError(
            "Timing runs on this machine's GPU, whatever --target says.",
            "Leave it out, or add --compile-only.",
        )
    # FlashMLA takes no other page size.
    return replace(Grid(("bf16",), page_size=64), **given)
