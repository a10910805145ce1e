"""The model runner of a 310P, whose matrix unit wants weights and caches in its tiled layout."""

from typing import Any

import torch
from torch.nn import Module
from vllm.config import VllmConfig
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase

from hwplugin.backends.ascend.atlas_310p import filling, layers, operators
from hwplugin.backends.ascend.atlas_310p.attention import Atlas310PImpl
from hwplugin.backends.ascend.atlas_310p.sampling import HostDraws
from hwplugin.backends.ascend.fused.w8a8 import has_int8_product
from hwplugin.backends.ascend.model_runner import NPUModelRunner
from hwplugin.backends.ascend.operators import int8


def _tile(layer: LinearBase) -> None:
    """Its matmuls want the tiles made from [out, in]."""
    weight = layer.weight.data
    if weight.dtype == torch.float32 or 1 in weight.shape:  # gates, for which it takes no tiles
        return
    layer.weight.data = int8.tiled(weight.T).T if has_int8_product(layer) else int8.tiled(weight)


class Atlas310PModelRunner(NPUModelRunner):
    has_limits_on_a_call = False

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        operators.require_atb()
        filling.PATCH.apply()
        op_registry_oot.update({layer.name: layer for layer in layers.LAYERS})
        super().__init__(vllm_config, device)

    def prepare_layers(self, modules: list[Module]) -> None:
        operators.causal_mask(self.device)
        # vLLM's caches are one allocation, which is either kept whole or given back whole.
        impls = [layer.impl for layer in self._attention_layers()]
        if any(impl.needs_tiles for impl in impls):
            for impl in impls:
                impl.needs_tiles = True
        for module in modules:
            if isinstance(module, RoutedExperts):
                module.quant_method.products = layers.TiledProducts(module)
            elif isinstance(module, LinearBase):
                _tile(module)
        engine = self.parallel_config.data_parallel_index
        self.sampler.draw_unseeded = HostDraws(self.model_config.seed, engine)

    def _attention_layers(self) -> list[Attention]:
        layers = self.compilation_config.static_forward_context.values()
        return [x for x in layers if isinstance(getattr(x, "impl", None), Atlas310PImpl)]

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        """A tiled tensor cannot be cut from another, so vLLM's caches make way for ours."""
        super().initialize_kv_cache(*args, **kwargs)
        attention = [layer for layer in self._attention_layers() if not layer.impl.needs_tiles]
        if not attention:
            return
        self.kv_caches: list[torch.Tensor] = []
        self.kv_caches_by_layer: dict[str, torch.Tensor] = {}
        for layer in attention:
            layer.kv_cache = layer.kv_cache.new_empty(0)
        torch.accelerator.empty_cache()
        for layer in attention:
            sizes = (self.kv_cache_config.num_blocks, layer.num_kv_heads * layer.head_size)
            caches = operators.Caches(*(operators.new_cache(*sizes, self.device) for _ in range(2)))
            layer.impl.caches = caches
            self.kv_caches += caches

    def profile_cudagraph_memory(self) -> int:
        size = super().profile_cudagraph_memory()
        for layer in self._attention_layers():
            vars(layer.impl).pop("caches", None)
        return size
