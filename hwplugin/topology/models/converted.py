"""Which of the formats that GPUs serve can be converted for a backend without vLLM's kernels.

The planner and the engine both read a model's quantization_config here, and so refuse alike.
"""

from collections.abc import Mapping
from types import MappingProxyType

from hwplugin.topology.models.config import Section
from hwplugin.topology.usage import DUMMY_WEIGHTS, Weights

METHOD = "hwplugin_converted"  # the quantisation and the --load-format that the engine turns to
FORMATS = (Weights.INT4, Weights.FP8)
# What a command line for a GPU may give to --quantization.
VLLM_NAMES = (
    *("fp8", "compressed-tensors", "moe_wna16"),
    *(name.format(kind) for kind in ("gptq", "awq") for name in ("{}", "auto_{}", "{}_marlin")),
)
# The group sizes that Ascend's operators take are multiples of this.
GROUP_UNIT = 32
# With these, a group's inputs are neighbours.
_PLAIN_ORDERS = (None, False, "weight", "static")
_BY_NUMBERS: Mapping[tuple[str, int], Weights] = MappingProxyType(
    {("int", 4): Weights.INT4, ("float", 8): Weights.FP8, ("int", 8): Weights.DYNAMIC_W8A8}
)


def weights_of(settings: Section) -> Weights:
    is_int4 = settings.size("bits", "w_bit", default=0) == 4
    match settings.get("", "quant_method").lower():
        case "":
            return Weights.OTHER if settings.values else Weights.PLAIN
        case "fp8" if "activation_scheme" in settings or "weight_block_size" in settings:
            return Weights.FP8  # with neither, it is a wish to quantise a float checkpoint
        case "gptq" if is_int4 and _is_plain_gptq(settings):
            return Weights.INT4
        case "awq" if is_int4 and settings.get("gemm", "version").lower() == "gemm":
            return Weights.INT4
        case "compressed-tensors":
            return _compressed_tensors(settings)
    return Weights.OTHER


def _is_plain_gptq(settings: Section) -> bool:
    is_reordered = settings.get(False, "desc_act") and settings.size("group_size", default=0)
    return not is_reordered and settings.get("gptq", "checkpoint_format") in ("gptq", "gptq_v2")


def _compressed_tensors(settings: Section) -> Weights:
    groups = settings.section("config_groups")
    found = {_of_group(groups.section(name), settings.get("", "format")) for name in groups.values}
    has_extras = any(settings.values.get(key) for key in ("kv_cache_scheme", "transform_config"))
    is_sparse = settings.section("sparsity_config").get("dense", "format") != "dense"
    return found.pop() if len(found) == 1 and not (has_extras or is_sparse) else Weights.OTHER


def _of_group(group: Section, packing: str) -> Weights:
    weights, inputs = group.section("weights"), group.section("input_activations")
    kind = _BY_NUMBERS.get(_numbers(weights), Weights.OTHER)
    if kind is Weights.INT4:
        is_packed = group.get(packing, "format") == "pack-quantized"
        fits = is_packed and not inputs.values and weights.values.get("actorder") in _PLAIN_ORDERS
    elif kind is Weights.DYNAMIC_W8A8:
        is_symmetric = weights.get(True, "symmetric") and inputs.get(True, "symmetric")
        is_dynamic = bool(inputs.values.get("dynamic"))
        fits = is_dynamic and is_symmetric and _numbers(inputs) == _numbers(weights)
    else:
        fits = not weights.size("group_size", default=0)  # that would be MXFP8
    return kind if fits else Weights.OTHER


def _numbers(side: Section) -> tuple[str, int]:
    return side.get("int", "type"), side.size("num_bits", default=8)


def load_format_objection(load_format: str) -> str:
    if load_format in ("auto", "hf", "safetensors", DUMMY_WEIGHTS, METHOD):
        return ""
    return f"The load format {load_format} cannot convert a quantised checkpoint."
