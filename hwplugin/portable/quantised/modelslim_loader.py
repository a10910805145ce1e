"""vLLM's loader, with each tensor of a ModelSlim checkpoint put in the form its layer holds."""

import dataclasses
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from torch import Tensor
from torch.nn import Module
from vllm.config import LoadConfig, ModelConfig, get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.weight_utils import filter_duplicate_safetensors_files

from hwplugin.portable.quantised import modelslim_extras
from hwplugin.portable.quantised.integers import Form
from hwplugin.portable.quantised.modelslim_config import LOAD_FORMAT, find_description
from hwplugin.portable.quantised.modelslim_files import COMPANIONS, Checkpoint, damaged
from hwplugin.topology.models.modelslim import DESCRIPTION_FILE, Description, Kind, layer_of

logger = init_logger(f"vllm.{__name__}")

INDEX_FILE = "quant_model_weights.safetensors.index.json"
_LAYER_NUMBER = re.compile(r"\blayers\.(\d+)\.")
_Weights = Iterator[tuple[str, Tensor]]


def register() -> None:
    register_model_loader(LOAD_FORMAT)(ModelSlimLoader)


class ModelSlimLoader(DefaultModelLoader):
    def __init__(self, load_config: LoadConfig) -> None:
        super().__init__(dataclasses.replace(load_config, load_format="hf"))
        self.enable_weights_track = True

    def track_weights_loading(
        self, model: Module, loaded_weights: set[str] | None, quantized: bool = False
    ) -> None:
        """As for a model of floats. `Checkpoint` has seen to the quantised layers."""
        super().track_weights_loading(model, loaded_weights)

    def _prepare_weights(self, *args: object) -> tuple[str, list[str], bool, str]:
        """ModelSlim has its own name for the index, and saves other files beside the weights."""
        folder, files, is_safetensors, index = super()._prepare_weights(*args)
        files = filter_duplicate_safetensors_files(files, folder, INDEX_FILE)
        return folder, files, is_safetensors, index

    def get_all_weights(self, model_config: ModelConfig, model: Module) -> _Weights:
        """Not a generator, because the model must have its biases before it lists them."""
        weights = super().get_all_weights(model_config, model)
        if not (path := find_description(model_config)):
            return weights  # a draft with a checkpoint of its own
        checkpoint = self._open(model_config, path)
        taken = modelslim_extras.install(model, get_current_vllm_config().quant_config, checkpoint)
        remaining = (weight for weight in weights if weight[0] not in taken)
        return translate(remaining, checkpoint, model)

    def _open(self, model_config: ModelConfig, description: Path) -> Checkpoint:
        _, files, *_ = self._prepare_weights(
            model_config.model, None, model_config.revision, False, None
        )
        return Checkpoint(Description.read(description), files)


def translate(
    weights: Iterable[tuple[str, Tensor]], checkpoint: Checkpoint, model: Module
) -> _Weights:
    description = checkpoint.description
    forms = _forms_by_layer(model)
    held = {_layer_number(f"{name}.") for name, _ in model.named_parameters()}
    kept = decoded = unneeded = 0
    for name, tensor in weights:
        module, _, part = name.rpartition(".")
        if description.is_unneeded(name):
            unneeded += 1
        elif part == "bias" or description.kind_of(module) is Kind.FLOAT:
            _require_floats(name, tensor)
            yield name, tensor
        elif part == "weight":
            form = forms.get(layer_of(module))
            # Another pipeline stage has it, or the draft has. Decoding it would only take time.
            if form is None and _layer_number(name) not in held | {None}:
                continue
            kept += form is not None
            decoded += form is None
            for leaf, parameter in checkpoint.matrix(module, tensor).parameters(form):
                yield f"{module}.{leaf}", parameter
        elif part not in COMPANIONS:
            raise damaged(name, f"is no part of a {description.kind_of(module)} layer")
    logger.info(
        "hwplugin read a ModelSlim checkpoint: %d matrices stay integers, %d were decoded to "
        "floats, and %d tensors were not needed (scales for an int8 cache, or copies of norms).",
        *(kept, decoded, unneeded),
    )


def _forms_by_layer(model: Module) -> dict[str, Form]:
    layers = (getattr(layer, "stored_forms", {}) for layer in model.modules())
    return {name: form for forms in layers for name, form in forms.items()}


def _layer_number(name: str) -> str | None:
    found = _LAYER_NUMBER.search(name)
    return found[1] if found else None


def _require_floats(name: str, tensor: Tensor) -> None:
    """Copying would cast it. Wider integers are indices, which some models save."""
    if tensor.element_size() == 1:
        raise damaged(name, f"is {tensor.dtype}, but {DESCRIPTION_FILE} does not call it quantised")
