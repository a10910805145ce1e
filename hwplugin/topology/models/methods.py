"""vLLM 0.35.0's quantisation methods: their names, and what each needs."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType

MODELSLIM_NAME = "ascend"  # for --quantization. Only hwplugin adds it
ANY_FLOAT = ("float16", "bfloat16", "float32")
HALVES = ("float16", "bfloat16")
BFLOAT16 = ("bfloat16",)


@dataclass(frozen=True)
class Method:
    least_capability: int
    dtypes: tuple[str, ...] = HALVES
    quantises_floats: bool = False  # as they load, so that it takes a plain checkpoint


_ONLINE = Method(75, quantises_floats=True)
METHODS: Mapping[str, Method] = MappingProxyType(
    {
        **dict.fromkeys(("awq", "auto_awq", "awq_marlin"), Method(75)),
        **dict.fromkeys(("gptq", "auto_gptq", "gptq_marlin", "inc"), Method(60)),
        **dict.fromkeys(("modelopt_fp4", "modelopt_int8", "modelopt_mixed"), Method(75)),
        **dict.fromkeys(("modelopt_mxfp8", "gpt_oss_mxfp4", "inkling2"), Method(80, BFLOAT16)),
        **dict.fromkeys(("mxfp4", "mxfp8"), Method(80, BFLOAT16, quantises_floats=True)),
        **dict.fromkeys(("fp8", "fp8_per_tensor", "fp8_per_block", "fp8_per_channel"), _ONLINE),
        **dict.fromkeys(("nvfp4_per_token", "nvfp4_weight_only", "mxfp4_hadamard32"), _ONLINE),
        **dict.fromkeys(("int8_per_channel_weight_only", "lut_b_moe", "online"), _ONLINE),
        "compressed-tensors": Method(70, ANY_FLOAT),
        "deepseek_v4_fp8": Method(75),
        "experts_int8": Method(80, quantises_floats=True),
        "fbgemm_fp8": Method(80),
        "humming": _ONLINE,
        "modelopt": Method(80),
        "moe_wna16": Method(70),
        "quark": Method(70),
        "torchao": Method(75, ANY_FLOAT, quantises_floats=True),
        "w4afp8": Method(75),
    }
)
DEPRECATED = ("fbgemm_fp8",)
# What --quantization may call a checkpoint, beside its own method's name.
_OTHER_NAMES = MappingProxyType(
    {
        "awq": ("auto_awq", "awq_marlin", "marlin", "moe_wna16"),
        "gptq": ("auto_gptq", "gptq_marlin", "marlin", "moe_wna16"),
        "fp8": ("deepseek_v4_fp8",),
    }
)
# vLLM knows these by the checkpoint alone, and then ignores the flag.
_SELF_EVIDENT = ("modelopt", "inc", "gpt_oss_mxfp4", "deepseek_v4_fp8")
_MODELOPT_ALGORITHMS = (
    ("MIXED", "modelopt_mixed"),
    ("FP4", "modelopt_fp4"),
    ("MXFP8", "modelopt_mxfp8"),
    ("INT8", "modelopt_int8"),
)


def loading_method(declared: str, algorithm: str, model_type: str) -> str:
    """The method that vLLM takes for a checkpoint with this quant_method and quant_algo."""
    if declared == "modelopt":
        names = (name for word, name in _MODELOPT_ALGORITHMS if word in algorithm.upper())
        return next(names, declared)
    if declared == "mxfp4" and model_type == "gpt_oss":
        return "gpt_oss_mxfp4"
    if declared == "fp8" and model_type.startswith("deepseek_v4"):
        return "deepseek_v4_fp8"
    return "inc" if declared == "auto-round" else declared


def may_be_called(method: str, asked: str) -> bool:
    """Whether `--quantization asked` suits a checkpoint of this method."""
    is_synonym = asked in (method, "humming", *_OTHER_NAMES.get(method, ()))
    return is_synonym or method.startswith(_SELF_EVIDENT)
