"""vLLM's quantisation `ascend`: which layers of a ModelSlim checkpoint keep their integers.

Every front end imports this module, so vLLM's layers are imported only where they are built.
"""

from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Self

import torch
from vllm.model_executor.layers.quantization.base_config import (
    QuantizationConfig,
    QuantizeMethodBase,
)
from vllm.transformers_utils import repo_utils

from hwplugin.errors import BadInputError, UnsupportedError
from hwplugin.patch.platform import MODELSLIM
from hwplugin.portable.quantised.integers import Form
from hwplugin.topology.models import modelslim
from hwplugin.topology.models.modelslim import DESCRIPTION_FILE, Description, Kind

if TYPE_CHECKING:
    from vllm.config import LoadConfig, ModelConfig, VllmConfig
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.layers.linear import LinearBase
    from vllm.model_executor.models.utils import WeightsMapper

LOAD_FORMAT = modelslim.METHOD
# For a model class, such as a draft's, that does not declare what it fuses.
_USUALLY_FUSED = MappingProxyType(
    {
        "qkv_proj": ("q_proj", "k_proj", "v_proj"),
        "gate_up_proj": ("gate_proj", "up_proj"),
        "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    }
)
# Static scales for activations are not used: one for each token is at least as fine.
_LINEAR_FORMS = MappingProxyType(dict.fromkeys(Kind, Form.W8A8) | {Kind.W8A16: Form.W8A16})
_EXPERT_FORMS = MappingProxyType(_LINEAR_FORMS | {Kind.W4A8: Form.W4A16})


class ModelSlimConfig(QuantizationConfig):
    """It is sent to every worker, so it keeps a line for each layer and not for each tensor."""

    def __init__(self, description: Description) -> None:
        super().__init__()
        if objection := description.objection():
            raise UnsupportedError(objection, modelslim.REMEDY)
        self._kinds = {name: Kind(kind) for name, kind in description.quantised_layers().items()}
        biased = (name.removesuffix(".bias") for name in description.types if ".bias" in name)
        self._stored_names = {name: name for name in (*self._kinds, *biased)}
        # vLLM's MiniMax-M2 gives these layers another prefix, and declares no mapping for it.
        self._stored_names |= {
            name.replace(".block_sparse_moe.", ".mlp."): name for name in self._stored_names
        }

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

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return [DESCRIPTION_FILE]

    def apply_vllm_mapper(self, hf_to_vllm_mapper: "WeightsMapper") -> None:
        """A model, its language model and its draft may each have a mapper, so the names add up."""
        for name, stored in list(self._stored_names.items()):
            if renamed := hf_to_vllm_mapper.map_name(f"{name}.weight"):
                self._stored_names[renamed.removesuffix(".weight")] = stored

    def stored_names(self, prefix: str) -> list[str]:
        """The checkpoint's names for the parts of one of vLLM's layers."""
        parent, dot, leaf = prefix.rpartition(".")
        parts = {**_USUALLY_FUSED, **self.packed_modules_mapping}.get(leaf, [leaf])
        names = [prefix] if prefix in self._stored_names else [parent + dot + x for x in parts]
        return [self._stored_names.get(name, name) for name in names]

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        from vllm.model_executor.layers.fused_moe import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

        if isinstance(layer, LinearBase):
            return self._method(layer, prefix, _LINEAR_FORMS) or UnquantizedLinearMethod()
        if isinstance(layer, RoutedExperts):
            return self._method(layer, prefix, _EXPERT_FORMS)
        return None

    def _method(
        self, layer: "LinearBase | RoutedExperts", prefix: str, forms: Mapping[Kind, Form]
    ) -> QuantizeMethodBase | None:
        """None leaves the layer its floats, and the loader then decodes its weights."""
        from vllm.platforms import current_platform

        names = self.stored_names(prefix)
        found = {forms[self._kinds[name]] if name in self._kinds else None for name in names}
        form = found.pop()
        if form is None or found:
            return None
        method = current_platform.get_integer_method(layer, form)
        if method is not None:
            layer.stored_forms = dict.fromkeys(names, form)
        return method


def find_description(model: "ModelConfig", loading: "LoadConfig") -> Path | None:
    """config.json does not say that a checkpoint is ModelSlim's. Only this file beside it does."""
    if not repo_utils.file_or_path_exists(model.model, DESCRIPTION_FILE, model.revision):
        return None
    if Path(model.model).is_dir():
        return Path(model.model) / DESCRIPTION_FILE
    from vllm.model_executor.model_loader import weight_utils

    files = {"revision": model.revision, "allow_patterns": [DESCRIPTION_FILE]}
    folder = weight_utils.maybe_download_from_modelscope(
        model.model, download_dir=loading.download_dir, **files
    ) or weight_utils.download_weights_from_hf(model.model, loading.download_dir, **files)
    return Path(folder) / DESCRIPTION_FILE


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
