"""vLLM's quantisation `ascend`: which layers of a ModelSlim checkpoint keep their integers."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Self

from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.transformers_utils import repo_utils

from hwplugin.errors import BadInputError, UnsupportedError
from hwplugin.patch.platform import MODELSLIM
from hwplugin.portable.quantised.config import IntegerConfig
from hwplugin.portable.quantised.integers import Form, Holding
from hwplugin.topology.models import modelslim
from hwplugin.topology.models.modelslim import DESCRIPTION_FILE, Description, Kind

if TYPE_CHECKING:
    from vllm.config import LoadConfig, ModelConfig, VllmConfig

LOAD_FORMAT = modelslim.METHOD


def _holding(layer: str, kind: str) -> Holding:
    """Static scales for activations are not used: one for each token is at least as fine."""
    if kind == Kind.W8A16:
        return Holding(Form.W8A16, has_offsets=True)
    return Holding(Form.W4A16 if kind == Kind.W4A8 and layer.endswith(".experts") else Form.W8A8)


class ModelSlimConfig(IntegerConfig):
    def __init__(self, description: Description) -> None:
        super().__init__()
        if objection := description.objection():
            raise UnsupportedError(objection, modelslim.REMEDY)
        kinds = description.quantised_layers()
        biased = (name.removesuffix(".bias") for name in description.types if ".bias" in name)
        self.describe({layer: _holding(layer, kind) for layer, kind in kinds.items()}, biased)

    @classmethod
    def from_config(cls, config: Mapping[str, object]) -> Self:
        return cls(Description.of(config))

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: Mapping[str, object], user_quant: str | None, hf_config: object = None
    ) -> str | None:
        """Older releases of the tool leave the source model's quantisation in config.json."""
        return user_quant if user_quant == MODELSLIM.name else None

    def get_name(self) -> str:
        return MODELSLIM.name

    @staticmethod
    def get_config_filenames() -> list[str]:
        return [DESCRIPTION_FILE]


def find_description(model: "ModelConfig", loading: "LoadConfig") -> Path | None:
    """config.json does not say that a checkpoint is ModelSlim's. Only this file beside it does."""
    return find_file(model, loading, DESCRIPTION_FILE)


def find_file(model: "ModelConfig", loading: "LoadConfig", name: str) -> Path | None:
    if not repo_utils.file_or_path_exists(model.model, name, model.revision):
        return None
    if Path(model.model).is_dir():
        return Path(model.model) / name
    from vllm.model_executor.model_loader import weight_utils

    files = {"revision": model.revision, "allow_patterns": [name]}
    folder = weight_utils.maybe_download_from_modelscope(
        model.model, download_dir=loading.download_dir, **files
    ) or weight_utils.download_weights_from_hf(model.model, loading.download_dir, **files)
    return Path(folder) / name


def adopt_checkpoint(config: "VllmConfig") -> None:
    """Turns this quantisation and its loader on, with `--quantization ascend` or without."""
    model, loading = config.model_config, config.load_config
    is_named = isinstance(config.quant_config, ModelSlimConfig)
    is_adopted = is_named and loading.load_format == LOAD_FORMAT  # and then copied by vLLM
    if is_adopted or _is_another_plugins(config.quant_config):
        return
    path = find_description(model, loading)
    if path is None:
        if is_named:
            raise BadInputError(
                f"{model.model} has no {DESCRIPTION_FILE}, so it is no ModelSlim checkpoint.",
                "Remove --quantization, or fetch that file.",
            )
        return
    config.quant_config = ModelSlimConfig(Description.read(path))
    model.quantization = MODELSLIM.name
    if cause := modelslim.load_format_objection(loading.load_format):
        raise UnsupportedError(cause, modelslim.LOAD_FORMAT_REMEDY)
    if loading.load_format in modelslim.LOAD_FORMATS:
        loading.load_format = LOAD_FORMAT


def _is_another_plugins(quantisation: QuantizationConfig | None) -> bool:
    package = type(quantisation).__module__.partition(".")[0]
    return quantisation is not None and package not in ("vllm", "hwplugin")
