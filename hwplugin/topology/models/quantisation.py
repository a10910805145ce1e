"""Which weights a checkpoint quantises, and how many bytes they then take."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from types import MappingProxyType

from hwplugin.topology.models import modelslim
from hwplugin.topology.models.config import AT_LOAD, Section, wrong_value


class Format(StrEnum):
    BLOCK_FP8 = "block FP8"
    FP8 = "FP8"
    MXFP8 = "MXFP8"
    NVFP4 = "NVFP4"
    MXFP4 = "MXFP4"
    INT = "integer"
    DYNAMIC_W8A8 = "W8A8"
    W4A8 = "W4A8"


@dataclass(frozen=True)
class Scheme:
    format: Format
    bits: int
    group: int = 0  # inputs that share a scale; 0 for a whole row
    block_rows: int = 1  # outputs that share a scale
    scale_bytes: float = 4  # with its zero point
    regroups: bool = False  # vLLM can give a shard of the routed experts finer scales
    has_zeros: bool = False  # other than the middle of the range

    def size(self, outputs: int, inputs: int) -> int:
        scales = ceil_div(outputs, self.block_rows) * ceil_div(inputs, self.group or inputs or 1)
        return outputs * inputs * self.bits // 8 + int(scales * self.scale_bytes)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


FP8 = Scheme(Format.FP8, 8)
MXFP8 = Scheme(Format.MXFP8, 8, group=32, scale_bytes=1)
NVFP4 = Scheme(Format.NVFP4, 4, group=16, scale_bytes=1)
MXFP4 = Scheme(Format.MXFP4, 4, group=32, scale_bytes=1)
BLOCK_FP8 = Scheme(Format.BLOCK_FP8, 8, group=128, block_rows=128)
_MODELOPT_SCHEMES = (("NVFP4", NVFP4), ("MXFP8", MXFP8), ("FP8_PB", BLOCK_FP8), ("FP8", FP8))
OUTPUT_HEAD = "lm_head"
_ROUTED_EXPERTS = ("experts",)
_EVERYTHING = ("Linear",)
_ALL_BUT_EXPERTS = (rf"re:(?!{OUTPUT_HEAD}|.*\.experts\.)",)
_INT8 = Scheme(Format.INT, 8)
# The methods that have one scheme, whatever their settings.
_FIXED_SCHEMES = MappingProxyType(
    {
        "experts_int8": (_ROUTED_EXPERTS, _INT8),
        "fbgemm_fp8": (_EVERYTHING, FP8),
        "fp8_per_block": (_EVERYTHING, BLOCK_FP8),
        "fp8_per_channel": (_EVERYTHING, FP8),
        "fp8_per_tensor": (_EVERYTHING, FP8),
        "gpt_oss_mxfp4": (_ROUTED_EXPERTS, MXFP4),
        "int8_per_channel_weight_only": (_ROUTED_EXPERTS, _INT8),
        "mxfp4_hadamard32": (_ALL_BUT_EXPERTS, MXFP4),
        "mxfp8": (_EVERYTHING, MXFP8),
        "nvfp4_per_token": (_ROUTED_EXPERTS, NVFP4),
        "nvfp4_weight_only": (_ALL_BUT_EXPERTS, NVFP4),
    }
)


class Patterns:
    """Module names as checkpoints list them: plain, as globs, or as "re:" expressions."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._plain: set[str] = set()
        self._expressions: list[re.Pattern[str]] = []
        globs = []
        for entry in entries:
            if entry.startswith("re:"):
                self._expressions.append(_compile(entry.removeprefix("re:")))
            elif "*" in entry:
                globs += [entry] if entry.endswith("*") else [entry, f"{entry}.*"]
            else:
                self._plain.add(entry)
        if globs:
            self._expressions.append(_compile("|".join(map(fnmatch.translate, globs))))

    def match(self, name: str) -> bool:
        """A plain entry matches any run of the name's parts. The output head is no "Linear"."""
        parts = name.split(".")
        runs = (".".join(parts[i:j]) for j in range(len(parts) + 1) for i in range(j))
        return (
            (_EVERYTHING[0] in self._plain and name != OUTPUT_HEAD)
            or any(expression.match(name) for expression in self._expressions)
            or (bool(self._plain) and not self._plain.isdisjoint(runs))
        )


def _compile(expression: str) -> re.Pattern[str]:
    try:
        return re.compile(expression)
    except (re.error, RecursionError, OverflowError):
        raise wrong_value("a module pattern", expression, "a regular expression") from None


Targets = list[tuple[Sequence[str], Scheme]]


@dataclass(frozen=True)
class Quantisation:
    method: str
    schemes: tuple[tuple[Patterns, Scheme], ...]  # empty for a method that we do not know
    ignored: Patterns
    has_fp8_cache: bool
    objection: str = ""  # why no backend can load it
    algorithm: str = ""  # ModelOpt's

    def scheme(self, spellings: Sequence[str]) -> Scheme | None:
        """`spellings` are the names that a checkpoint may have for one module."""
        for targets, scheme in self.schemes:
            if any(map(targets.match, spellings)):
                return None if any(map(self.ignored.match, spellings)) else scheme
        return None


def read_quantisation(settings: Section, has_fp4_experts: bool) -> Quantisation:
    method = settings.get("", "quant_method").lower().replace("compressed_", "compressed-")
    if "quantization" in settings or method.startswith("modelopt"):
        method = "modelopt"
        settings = Section({**settings.values, **settings.section("quantization").values})
    readers: dict[str, Callable[[Section], Targets]] = {
        "fp8": _fp8,
        "deepseek_v4_fp8": _fp8,
        "mxfp4": lambda _: [(_EVERYTHING if AT_LOAD in settings else _ROUTED_EXPERTS, MXFP4)],
        "awq": _grouped_integers,
        "gptq": _grouped_integers,
        "auto-round": _grouped_integers,
        "modelopt": _modelopt,
        "compressed-tensors": _compressed_tensors,
        modelslim.METHOD: _modelslim,
    }
    targets = readers[method](settings) if method in readers else []
    if method in _FIXED_SCHEMES:
        targets = [_FIXED_SCHEMES[method]]
    if has_fp4_experts and method != "modelopt" and targets:
        is_nvfp4 = settings.get("", "moe_quant_algo") == "NVFP4"
        targets.insert(0, (_ROUTED_EXPERTS, NVFP4 if is_nvfp4 else MXFP4))
    lists = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")
    ignored = [entry for key in lists for entry in settings.items(str, key)]
    if method == "gptq":
        rules = settings.section("dynamic").values
        ignored += [f"re:{rule[2:]}" for rule in rules if rule.startswith("-:")]
    cache = settings.section("kv_cache_scheme") if method == "compressed-tensors" else None
    has_fp8_cache = (
        cache.size("num_bits", default=0) == 8
        if cache
        else method == "modelopt" and _declares_fp8_cache(settings)
    )
    schemes = tuple((Patterns(names), scheme) for names, scheme in targets)
    objection = settings.get("", "objection") if method == modelslim.METHOD else ""
    algorithm = settings.get("", "quant_algo") if method == "modelopt" else ""
    return Quantisation(method, schemes, Patterns(ignored), has_fp8_cache, objection, algorithm)


def _declares_fp8_cache(settings: Section) -> bool:
    declared = settings.values.get("kv_cache_scheme") or settings.values.get("kv_cache_quant_algo")
    if isinstance(declared, dict):
        return declared.get("num_bits") == 8
    return str(declared).upper() == "FP8"


def _block_fp8(settings: Section, key: str) -> Scheme:
    block = settings.items(int, key)
    if not block:
        return FP8
    if len(block) != 2 or min(block) < 1:
        raise wrong_value(key, block, "two sizes")
    return replace(BLOCK_FP8, block_rows=block[0], group=block[1])


def _fp8(settings: Section) -> Targets:
    return [(_EVERYTHING, replace(_block_fp8(settings, "weight_block_size"), regroups=True))]


def _grouped_integers(settings: Section) -> Targets:
    bits = settings.size("bits", "w_bit", default=4)
    group = settings.size("group_size", "q_group_size", default=0)
    has_zeros = not settings.get(settings.get("", "quant_method").lower() != "awq", "sym")
    scheme = Scheme(Format.INT, bits, group, scale_bytes=2 + bits / 8, regroups=True)
    return [(_EVERYTHING, replace(scheme, has_zeros=has_zeros))]


def _modelopt(settings: Section) -> Targets:
    layers = settings.section("quantized_layers")
    names: dict[str, list[str]] = {}
    for name in layers.values:
        names.setdefault(layers.section(name).get("", "quant_algo"), []).append(name)
    found: Targets = []
    names = names or {settings.get("", "quant_algo"): list(_EVERYTHING)}
    for algorithm, targets in names.items():
        schemes = [scheme for word, scheme in _MODELOPT_SCHEMES if word in algorithm.upper()]
        found += [(targets, scheme) for scheme in schemes[:1]]
    return found


def _modelslim(settings: Section) -> Targets:
    """As Ascend holds them. Only experts keep 4 bits."""
    int8, int4 = Scheme(Format.DYNAMIC_W8A8, 8), Scheme(Format.INT, 4)
    layers: dict[Scheme, list[str]] = {}
    for name, kind in settings.section("layers").values.items():
        is_int4 = kind == modelslim.Kind.W4A8 and name.endswith(".experts")
        layers.setdefault(int4 if is_int4 else int8, []).append(name)
    return [(names, scheme) for scheme, names in layers.items()]


def _compressed_tensors(settings: Section) -> Targets:
    groups = settings.section("config_groups")
    found: Targets = [
        (group.items(str, "targets") or _EVERYTHING, _compressed_scheme(group))
        for group in map(groups.section, sorted(groups.values))
        if "weights" in group
    ]
    return sorted(found, key=lambda entry: _EVERYTHING[0] in entry[0])


def _compressed_scheme(group: Section) -> Scheme:
    weights, inputs = group.section("weights"), group.section("input_activations")
    bits, size = weights.size("num_bits", default=8), weights.size("group_size", default=0)
    if weights.get("int", "type") == "float":
        if bits == 4:
            return MXFP4 if size == MXFP4.group else NVFP4
        return MXFP8 if size == MXFP8.group else _block_fp8(weights, "block_structure")
    is_symmetric = weights.get(True, "symmetric")
    if inputs.size("num_bits", default=0) == 8 and inputs.get("int", "type") == "float":
        return Scheme(Format.W4A8, bits, size, scale_bytes=2)
    if (
        (bits, inputs.size("num_bits", default=0)) == (8, 8)
        and inputs.values.get("dynamic")
        and is_symmetric
        and inputs.get(True, "symmetric")
    ):
        return Scheme(Format.DYNAMIC_W8A8, bits)
    scale_bytes = 2 if is_symmetric else 2 + bits / 8
    return Scheme(Format.INT, bits, size, scale_bytes=scale_bytes, has_zeros=not is_symmetric)
