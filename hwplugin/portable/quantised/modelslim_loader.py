"""vLLM's loader, with each tensor of a ModelSlim checkpoint put in the form its layer holds."""

import dataclasses
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from torch import Tensor
from torch.nn import Module
from vllm.config import LoadConfig, ModelConfig, get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.weight_utils import filter_duplicate_safetensors_files

from hwplugin.errors import BadInputError
from hwplugin.portable.quantised import modelslim_extras, rotated_target, shapes
from hwplugin.portable.quantised.files import Files
from hwplugin.portable.quantised.modelslim_config import LOAD_FORMAT, find_description, find_file
from hwplugin.portable.quantised.modelslim_files import COMPANIONS, Checkpoint, damaged
from hwplugin.portable.quantised.translation import NamedTensors, Translation
from hwplugin.topology.models.modelslim import DESCRIPTION_FILE, ROTATION_FILE, Description, Kind

logger = init_logger(f"vllm.{__name__}")

INDEX_FILE = "quant_model_weights.safetensors.index.json"
_IGNORED_BIASES = ("eh_proj.bias", "shared_head.head.bias")  # vLLM would skip them in silence


def register() -> None:
    register_model_loader(LOAD_FORMAT)(ModelSlimLoader)


class ModelSlimLoader(DefaultModelLoader):
    def __init__(self, load_config: LoadConfig) -> None:
        super().__init__(dataclasses.replace(load_config, load_format="hf"))

    def load_weights(self, model: Module, model_config: ModelConfig) -> None:
        # vLLM then names any parameter that got no tensor. A draft may borrow some of its own.
        self.enable_weights_track = model_config.runner_type != "draft"
        super().load_weights(model, model_config)

    def _prepare_weights(self, *args: object, **kwargs: object) -> tuple[str, list[str], bool, str]:
        """ModelSlim has its own name for the index, and saves other files beside the weights."""
        folder, files, is_safetensors, index = super()._prepare_weights(*args, **kwargs)
        files = filter_duplicate_safetensors_files(files, folder, INDEX_FILE)
        return folder, files, is_safetensors, index

    def get_all_weights(self, model_config: ModelConfig, model: Module) -> NamedTensors:
        """Not a generator, because the model must have its biases before it lists them."""
        weights = super().get_all_weights(model_config, model)
        if not (path := find_description(model_config, self.load_config)):
            return self._fit_to_the_target(weights)  # a draft with a checkpoint of its own
        checkpoint = self._open(model_config, path)
        config = get_current_vllm_config().quant_config
        shapes.check(model, config, checkpoint, checkpoint.shapes())
        taken = modelslim_extras.install(model, config, checkpoint)
        remaining = (weight for weight in weights if weight[0] not in taken)
        return translate(remaining, checkpoint, model)

    def _fit_to_the_target(self, draft: NamedTensors) -> NamedTensors:
        drafts = get_current_vllm_config().speculative_config
        target = drafts.target_model_config
        path = find_description(target, self.load_config)
        if not (path and (checkpoint := self._open(target, path)).description.is_rotated):
            return draft
        if not (matrix := find_file(target, self.load_config, ROTATION_FILE)):
            raise BadInputError(
                f"{target.model} has no {ROTATION_FILE}, which its draft needs.", "Fetch that file."
            )
        rotation = Files([str(matrix)]).tensor(rotated_target.ROTATION).float()
        modules = checkpoint.description.modules()
        embedding = next(name for name in modules if name.endswith("embed_tokens"))
        logger.info("hwplugin fits the draft to the rotation that QuaRot gave its target.")
        return rotated_target.fit(draft, rotation, checkpoint.tensor(f"{embedding}.weight"))

    def _open(self, model_config: ModelConfig, description: Path) -> Checkpoint:
        _, files, *_ = self._prepare_weights(
            model_config.model, None, model_config.revision, False, None
        )
        return Checkpoint(Description.read(description), files)


def translate(
    weights: Iterable[tuple[str, Tensor]], checkpoint: Checkpoint, model: Module
) -> NamedTensors:
    description = checkpoint.description
    translation = Translation(model)
    for name, tensor in weights:
        module, _, part = name.rpartition(".")
        if description.is_unneeded(name):
            translation.unneeded += 1
        elif part == "bias" or description.kind_of(module) is Kind.FLOAT:
            _require_floats(name, tensor)
            if name.endswith(_IGNORED_BIASES) and tensor.any():
                raise damaged(name, "is a bias for a layer that adds none")
            yield name, tensor
        elif part == "weight":
            yield from translation.of(module, partial(checkpoint.matrix, module, tensor))
        elif part not in COMPANIONS:
            raise damaged(name, f"is no part of a {description.kind_of(module)} layer")
    translation.report("a ModelSlim")


def _require_floats(name: str, tensor: Tensor) -> None:
    """Copying would cast it. Wider integers are indices, which some models save."""
    if tensor.element_size() == 1:
        raise damaged(name, f"is {tensor.dtype}, but {DESCRIPTION_FILE} does not call it quantised")
