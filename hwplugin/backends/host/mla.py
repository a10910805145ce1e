"""Which MLA attention backend the host uses."""

from typing import TYPE_CHECKING

from hwplugin import envs
from hwplugin.common.attn.selection import own_mla, require
from hwplugin.topology.support import USE_CUDA

if TYPE_CHECKING:
    from vllm.v1.attention.selector import AttentionSelectorConfig


def choose_mla_backend(layer: "AttentionSelectorConfig") -> str:
    if envs.MLA_BACKEND.get() == "triton":
        reason = "HWPLUGIN_MLA_BACKEND=triton, which host runs in Triton's slow interpreter"
        return require(own_mla(layer, "triton"), layer, reason, "Unset HWPLUGIN_MLA_BACKEND.")
    return require(own_mla(layer, "torch"), layer, "host runs MLA in torch", USE_CUDA)
