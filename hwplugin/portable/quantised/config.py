"""What our quantisations share: which of vLLM's layers keep a checkpoint's integers, and how.

Every front end imports this module, so vLLM's layers are imported only where they are built.
"""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING

import torch
from vllm.model_executor.layers.quantization.base_config import (
    QuantizationConfig,
    QuantizeMethodBase,
)

from hwplugin.portable.quantised.integers import Holding

if TYPE_CHECKING:
    from vllm.model_executor.models.utils import WeightsMapper

# For a model class, such as a draft's, that does not declare what it fuses.
_USUALLY_FUSED = MappingProxyType(
    {
        "qkv_proj": ("q_proj", "k_proj", "v_proj"),
        "gate_up_proj": ("gate_proj", "up_proj"),
        "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    }
)


class IntegerConfig(QuantizationConfig):
    """It is sent to every worker, so it keeps a line for each layer and not for each tensor."""

    def __init__(self) -> None:
        super().__init__()
        self._holdings: dict[str, Holding] = {}
        self._stored_names: dict[str, str] = {}

    def describe(self, holdings: Mapping[str, Holding], others: Iterable[str] = ()) -> None:
        """By the checkpoint's names. `others` are further layers that must be found by name."""
        self._holdings |= holdings
        for name in (*holdings, *others):
            self._stored_names[name] = name
            # vLLM's MiniMax-M2 gives these layers another prefix, and declares no mapping for it.
            self._stored_names[name.replace(".block_sparse_moe.", ".mlp.")] = name

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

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
            return self._method(layer, prefix) or UnquantizedLinearMethod()
        return self._method(layer, prefix) if isinstance(layer, RoutedExperts) else None

    def _method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        """None leaves the layer its floats, and the loader then decodes its weights."""
        from vllm.platforms import current_platform

        names = self.stored_names(prefix)
        found = {self._holdings.get(name) for name in names}
        stored = found.pop()
        if stored is None or found:
            return None
        method = current_platform.get_integer_method(layer, stored)
        if method is not None:
            vars(layer)["holdings"] = dict.fromkeys(names, method.holding)
        return method
