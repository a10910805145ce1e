"""Which MLA attention backend the host uses."""

from typing import TYPE_CHECKING

from hwplugin import envs
from hwplugin.common.selection import require
from hwplugin.patch.platform import TORCH_MLA, TRITON_MLA

if TYPE_CHECKING:
    from vllm.v1.attention.selector import AttentionSelectorConfig


def choose_mla_backend(layer: "AttentionSelectorConfig") -> str:
    if envs.MLA_BACKEND.get() == "triton":
        reason = "HWPLUGIN_MLA_BACKEND=triton, which host runs in Triton's slow interpreter"
        return require(TRITON_MLA, layer, reason, "Unset HWPLUGIN_MLA_BACKEND.")
    return require(TORCH_MLA, layer, "host runs MLA in torch", "Serve it on the CUDA backend.")
