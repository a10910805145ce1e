"""The rules on a model's dtype and quantisation, against the flags and against the card.

vLLM checks these itself as it starts, so the engine does not ask here.
"""

import difflib
from collections.abc import Iterator

from hwplugin.topology.case import BFLOAT16_CAPABILITY, BLACKWELL, HOPPER, Case, Problem
from hwplugin.topology.models import converted, methods, modelslim
from hwplugin.topology.models.quantisation import Format
from hwplugin.topology.serving.options import FP8_CACHES

OLDEST_BUILT_FOR = 75  # by the torch that vLLM installs
PACKED_KERNELS_CAPABILITY = 75  # of every scheme of compressed-tensors that we size
MXFP4_CAPABILITY = 80
_ALLOW_DEPRECATED = "--allow-deprecated-quantization"
_REMOVE = "Remove --quantization"


def check_formats(case: Case) -> list[Problem]:
    problems = [Problem("quantization", message) for message in _named_method(case)]
    problems += [Problem("dtype", message) for message in _dtype(case)]
    if case.capability is None:
        return problems
    problems += [Problem("quantization", message) for message in _method_on_card(case)]
    if case.capability < OLDEST_BUILT_FOR:
        message = (
            f"The torch that vLLM installs has no code for sm{case.capability}, so this card "
            "needs torch and vLLM built for CUDA 12."
        )
        problems.append(Problem("old_card", message, is_warning=True))
    return problems


def _named_method(case: Case) -> Iterator[str]:
    asked, stored = case.options.quantization, case.model.checkpoint_method
    if not asked or (stored and methods.may_be_called(stored, asked)):
        return
    if asked == methods.MODELSLIM_NAME:
        if stored != modelslim.METHOD:
            yield (
                f"--quantization {asked} is for a ModelSlim checkpoint, and this one has no "
                f"{modelslim.DESCRIPTION_FILE}. {_REMOVE}, or fetch that file."
            )
    elif stored:
        if not _is_converted_anyway(case):
            yield f"--quantization {asked} does not match this {stored} checkpoint. {_REMOVE}."
    elif asked not in methods.METHODS:
        close = difflib.get_close_matches(asked, methods.METHODS, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"{_REMOVE}, unless a plugin adds it."
        yield f"vLLM 0.35.0 has no --quantization {asked}. {hint}"
    elif not methods.METHODS[asked].quantises_floats:
        yield (
            f"--quantization {asked} needs a checkpoint in that format, and this one is not "
            "quantised. Name such a checkpoint, or pass --quantization fp8_per_tensor, which "
            "quantises weights as they load."
        )


def _is_converted_anyway(case: Case) -> bool:
    """Our converter takes any of the names that a command line for a GPU may have."""
    return case.converts and case.options.quantization in converted.VLLM_NAMES


def _dtype(case: Case) -> Iterator[str]:
    if case.dtype == "float16" and case.model.overflows_float16:
        wider = "bfloat16" if case.has_bfloat16 else "float32"
        yield f"vLLM refuses float16 for this model, which overflows it. Pass --dtype {wider}."
    if case.has_bfloat16:
        return
    needs = f"needs compute capability sm{BFLOAT16_CAPABILITY}, and this is sm{case.capability}"
    if case.dtype == "bfloat16":
        yield f"bfloat16 {needs}. Remove --dtype."
    if case.cache_dtype in ("bfloat16", *FP8_CACHES):
        yield f"A cache of {case.cache_dtype} {needs}. Pass --kv-cache-dtype float16."


def _method_on_card(case: Case) -> Iterator[str]:
    name = case.model.checkpoint_method or case.model.quantisation
    if not name or name == modelslim.METHOD:  # the capability table speaks of that
        return
    method = methods.METHODS.get(name)
    if method is None:
        yield f"vLLM 0.35.0 loads no {name} checkpoint, unless another plugin adds that method."
        return
    if name in methods.DEPRECATED and _ALLOW_DEPRECATED not in case.options.flags:
        yield f"vLLM loads a {name} checkpoint only with {_ALLOW_DEPRECATED}."
    formats = case.model.formats
    least = method.least_capability
    if name == "compressed-tensors" and formats:
        least = MXFP4_CAPABILITY if Format.MXFP4 in formats else PACKED_KERNELS_CAPABILITY
    card = f"this is sm{case.capability}"
    if (case.capability or 0) < least:
        yield f"{name} needs compute capability sm{least}, and {card}. Use another format or card."
    elif Format.W4A8 in formats and case.generation != HOPPER:
        yield f"W4A8 with FP8 activations has a kernel for sm90 alone, and {card}."
    elif name == "nvfp4_per_token" and case.generation != BLACKWELL:
        yield f"{name} has a kernel for sm100 and sm103 alone, and {card}."
    elif case.dtype not in method.dtypes:
        yield f"{name} computes in {' or '.join(method.dtypes)}, and this is {case.dtype}."
