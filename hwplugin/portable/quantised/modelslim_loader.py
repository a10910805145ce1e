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

from hwplugin.portable.quantised import modelslim_extras, shapes
from hwplugin.portable.quantised.integers import Form
from hwplugin.portable.quantised.modelslim_config import LOAD_FORMAT, find_description
from hwplugin.portable.quantised.modelslim_files import COMPANIONS, Checkpoint, damaged
from hwplugin.topology.models.modelslim import DESCRIPTION_FILE, Description, Kind, layer_of

logger = init_logger(f"vllm.{__name__}")

INDEX_FILE = "quant_model_weights.safetensors.index.json"
_LAYER_NUMBER = re.compile(r"\blayers\.(\d+)\.")
_IGNORED_BIASES = ("eh_proj.bias", "shared_head.head.bias")  # vLLM would skip them in silence
_Weights = Iterator[tuple[str, Tensor]]


def register() -> None:
    register_model_loader(LOAD_FORMAT)(ModelSlimLoader)


class ModelSlimLoader(DefaultModelLoader):
    def __init__(self, load_config: LoadConfig) -> None:
        super().__init__(dataclasses.replace(load_config, load_format="hf"))

    def load_weights(self, model: Module, model_config: ModelConfig) -> None:
        # vLLM then names any parameter that got no tensor. A draft may borrow some of its own.
        self.enable_weights_track = model_config.runner_type != "draft"
        super().load_weights(model, model_config)

    def _prepare_weights(
        self, *args: object, **kwargs: object
    ) -> tuple[str, list[str], bool, str]:
        """ModelSlim has its own name for the index, and saves other files beside the weights."""
        folder, files, is_safetensors, index = super()._prepare_weights(*args, **kwargs)
        files = filter_duplicate_safetensors_files(files, folder, INDEX_FILE)
        return folder, files, is_safetensors, index

    def get_all_weights(self, model_config: ModelConfig, model: Module) -> _Weights:
        """Not a generator, because the model must have its biases before it lists them."""
        weights = super().get_all_weights(model_config, model)
        if not (path := find_description(model_config, self.load_config)):
            return weights  # a draft with a checkpoint of its own
        checkpoint = self._open(model_config, path)
        config = get_current_vllm_config().quant_config
        shapes.check(model, config, checkpoint)
        taken = modelslim_extras.install(model, config, checkpoint)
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
    kept = unneeded = 0
    decoded = []
    for name, tensor in weights:
        module, _, part = name.rpartition(".")
        if description.is_unneeded(name):
            unneeded += 1
        elif part == "bias" or description.kind_of(module) is Kind.FLOAT:
            _require_floats(name, tensor)
            if name.endswith(_IGNORED_BIASES) and tensor.any():
                raise damaged(name, "is a bias for a layer that adds none")
            yield name, tensor
        elif part == "weight":
            form = forms.get(layer_of(module))
            # Another pipeline stage has it, or the draft has. Decoding it would only take time.
            if form is None and _layer_number(name) not in held | {None}:
                continue
            if form is None:
                decoded.append(module)
            else:
                kept += 1
            for leaf, parameter in checkpoint.matrix(module, tensor).parameters(form):
                yield f"{module}.{leaf}", parameter
        elif part not in COMPANIONS:
            raise damaged(name, f"is no part of a {description.kind_of(module)} layer")
    logger.info(
        "hwplugin read a ModelSlim checkpoint: %d matrices stay integers, %d were decoded to "
        "floats, and %d tensors were not needed (scales for an int8 cache, or copies of norms).",
        *(kept, len(decoded), unneeded),
    )
    # The planner counts on all others staying integers, where any do.
    unplanned = sorted({layer_of(x) for x in decoded if not x.endswith(("kv_b_proj", "head"))})
    if kept and unplanned:
        logger.warning(
            "hwplugin decoded %d quantised layer(s) to floats, so they take more memory than "
            "planned. The first is %s.",
            *(len(unplanned), unplanned[0]),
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
