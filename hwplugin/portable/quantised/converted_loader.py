"""vLLM's loader, with each FP8 or int4 matrix converted as it is read."""

import dataclasses
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import Module
from vllm.config import LoadConfig, ModelConfig, VllmConfig, get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.platforms import current_platform

from hwplugin.errors import UnsupportedError
from hwplugin.portable.quantised import shapes
from hwplugin.portable.quantised.config import IntegerConfig
from hwplugin.portable.quantised.converted_files import Bytes, Checkpoint, Gptq, Packed
from hwplugin.portable.quantised.translation import NamedTensors, Translation
from hwplugin.topology.models import converted
from hwplugin.topology.models.config import Section
from hwplugin.topology.usage import Weights

logger = init_logger(f"vllm.{__name__}")

LOAD_FORMAT = converted.METHOD
# Activations and the cache keep their 16 bits.
_UNNEEDED = ("input_scale", "k_scale", "v_scale", "q_scale", "prob_scale")
_COMPANIONS = frozenset(part for kind in (Bytes, Packed, Gptq) for part in kind.companions)


def register() -> None:
    register_model_loader(LOAD_FORMAT)(ConvertingLoader)


class ConvertingLoader(DefaultModelLoader):
    def __init__(self, load_config: LoadConfig) -> None:
        super().__init__(dataclasses.replace(load_config, load_format="hf"))

    def create_model(
        self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = ""
    ) -> Module:
        config = vllm_config.quant_config
        if isinstance(config, IntegerConfig) and (checkpoint := self._open(model_config)):
            config.describe(checkpoint.holdings(), others=checkpoint.floats)
        return super().create_model(vllm_config, model_config, prefix)

    def load_weights(self, model: Module, model_config: ModelConfig) -> None:
        # vLLM then names any parameter that got no tensor. A draft may borrow some of its own.
        self.enable_weights_track = model_config.runner_type != "draft"
        super().load_weights(model, model_config)

    def get_all_weights(self, model_config: ModelConfig, model: Module) -> NamedTensors:
        weights = super().get_all_weights(model_config, model)
        if not (checkpoint := self._open(model_config)):
            return weights
        config = get_current_vllm_config().quant_config
        if isinstance(config, IntegerConfig):
            stored = checkpoint.shapes()
            shapes.check(model, config, checkpoint, stored)
            _require_whole_layers(model, config, checkpoint, stored, model_config)
        is_fp8 = converted.weights_of(_settings(model_config)) is Weights.FP8
        if is_fp8 and any(hasattr(layer, "holdings") for layer in model.modules()):
            logger.info(
                "hwplugin converts FP8 weights to int8 with a scale for each row, because this "
                "device has no FP8. Activations keep their 16 bits."
            )
        return translate(weights, checkpoint, model)

    def _open(self, model_config: ModelConfig) -> Checkpoint | None:
        """None for a float model beside a quantised draft, or the other way round."""
        if model_config.quantization != converted.METHOD:
            return None
        _, files, is_safetensors, _ = self._prepare_weights(
            model_config.model, None, model_config.revision, True, None
        )
        if not is_safetensors:
            raise UnsupportedError(
                f"{model_config.model} is quantised, and has no safetensors files.",
                "Use a copy of it that has them.",
            )
        return Checkpoint(
            _settings(model_config), files, torch.device(current_platform.device_type)
        )


def _settings(model_config: ModelConfig) -> Section:
    return Section(model_config.model_arch_config.quantization_config)


def _require_whole_layers(
    model: Module,
    config: IntegerConfig,
    checkpoint: Checkpoint,
    stored: shapes.Shapes,
    model_config: ModelConfig,
) -> None:
    """vLLM takes a fused layer to be loaded once any part is, and skips a bias that it lacks."""
    # Gemma 4's keys also serve as its values.
    optional = ("v_proj",) if getattr(model_config.hf_text_config, "attention_k_eq_v", 0) else ()
    for layer in model.modules():
        names = config.stored_names(layer.prefix) if isinstance(layer, LinearBase) else []
        if checkpoint.quantised.keys().isdisjoint(names):
            continue
        for name in names:
            if name not in stored and not name.endswith(optional):
                checkpoint.require(f"{name}.weight")
            bias = f"{name}.bias"
            if layer.bias is None and bias in checkpoint and checkpoint.tensor(bias).any():
                raise checkpoint.damaged(bias, "is a bias for a layer that adds none")


def translate(
    weights: Iterable[tuple[str, Tensor]], checkpoint: Checkpoint, model: Module
) -> NamedTensors:
    translation = Translation(model)
    for name, tensor in weights:
        module, _, part = name.rpartition(".")
        stored = checkpoint.quantised.get(module)
        if part in _UNNEEDED:
            translation.unneeded += 1
        elif stored is None or part == "bias":
            if part in _COMPANIONS:
                raise checkpoint.damaged(name, "belongs to no quantised weight")
            if tensor.element_size() == 1:  # copying would cast it
                raise UnsupportedError(
                    f"The checkpoint's tensor {name} is {tensor.dtype} {tuple(tensor.shape)}. "
                    "Only a matrix for each layer or expert, in e4m3 or int8, is converted.",
                    "Use the model's bf16 or ModelSlim checkpoint.",
                )
            yield name, tensor
        elif part == stored.main:
            yield from translation.of(module, stored.read)
        elif part not in stored.companions:
            raise checkpoint.damaged(name, "is no part of a format that is served")
    translation.report("a quantised")
