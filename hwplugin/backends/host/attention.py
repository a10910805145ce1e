"""Grouped-query attention on host: the portable form, with its decode in C where gcc allows."""

from typing import TYPE_CHECKING

from hwplugin import envs
from hwplugin.backends.host.patches import HOST_ATTENTION
from hwplugin.common.attn.selection import require
from hwplugin.errors import UnsupportedError
from hwplugin.kernels import host_decode
from hwplugin.patch.platform import TORCH_ATTENTION
from hwplugin.portable.attn.gqa import TorchAttentionBackend, TorchAttentionImpl

if TYPE_CHECKING:
    from vllm.v1.attention.selector import AttentionSelectorConfig


class HostAttentionImpl(TorchAttentionImpl):
    decode = staticmethod(host_decode.attend_one_query)


class HostAttentionBackend(TorchAttentionBackend):
    registration = HOST_ATTENTION
    impl_class = HostAttentionImpl


def choose_attention_backend(layer: "AttentionSelectorConfig") -> str:
    remedy = "Remove --kv-cache-dtype if you gave it, or serve the model on CUDA."
    if not envs.HOST_C_DECODE.get():
        return require(TORCH_ATTENTION, layer, "HWPLUGIN_HOST_C_DECODE is off", remedy)
    try:
        host_decode.build(layer.dtype, layer.head_size)
    except UnsupportedError as error:
        return require(TORCH_ATTENTION, layer, str(error).rstrip("."), remedy)
    return require(HOST_ATTENTION, layer, "gcc built its decode kernel for this CPU", remedy)
