"""Takes FP8 and int4 checkpoints over from vLLM's quantisations, whose kernels are for GPUs."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Self

from vllm.logger import init_logger

from hwplugin.errors import UnsupportedError
from hwplugin.hardware.catalogue import record_of
from hwplugin.portable.quantised.config import IntegerConfig
from hwplugin.topology.models import converted, modelslim
from hwplugin.topology.models.config import Section
from hwplugin.topology.usage import DUMMY_WEIGHTS, Weights

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = init_logger(f"vllm.{__name__}")


class ConvertedConfig(IntegerConfig):
    """The loader describes the layers to it, once the files are there."""

    @classmethod
    def from_config(cls, config: Mapping[str, object]) -> Self:
        return cls()

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: Mapping[str, object], user_quant: str | None, hf_config: object = None
    ) -> str | None:
        from vllm.platforms import current_platform

        weights = converted.weights_of(Section(hf_quant_cfg))
        decodes = record_of(current_platform.hwplugin_backend).decodes_weights
        is_ours = weights in converted.FORMATS or (decodes and weights is Weights.DYNAMIC_W8A8)
        is_wanted = user_quant in (None, converted.METHOD, *converted.VLLM_NAMES)
        return converted.METHOD if is_ours and is_wanted else None

    def get_name(self) -> str:
        return converted.METHOD

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []


def adopt_checkpoint(config: "VllmConfig") -> None:
    """Turns the converting loader on."""
    loading = config.load_config
    draft = getattr(config.speculative_config, "draft_model_config", None)
    methods = {model.quantization for model in (config.model_config, draft) if model}
    if converted.METHOD not in methods:
        return
    if cause := converted.load_format_objection(loading.load_format):
        raise UnsupportedError(cause, modelslim.LOAD_FORMAT_REMEDY)
    if loading.load_format == DUMMY_WEIGHTS:
        logger.warning_once("hwplugin makes dummy weights as floats, whatever the config says.")
    else:
        loading.load_format = converted.METHOD
