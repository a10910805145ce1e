"""What every vLLM process needs: the front end, the engine core and the workers."""

from hwplugin import envs
from hwplugin.detect import Backend
from hwplugin.patch.registry import Patch, Registration, apply_patches

TRITON_MLA = Registration(
    "HWPLUGIN_TRITON_MLA",
    "hwplugin.common.mla_triton.TritonMLABackend",
    frozenset({Backend.CUDA, Backend.HOST}),
)
TORCH_MLA = Registration(
    "HWPLUGIN_TORCH_MLA",
    "hwplugin.common.mla_torch.TorchMLABackend",
    frozenset({Backend.CUDA, Backend.HOST}),
)
TORCH_ATTENTION = Registration(
    "HWPLUGIN_TORCH_ATTN",
    "hwplugin.portable.attention.TorchAttentionBackend",
    frozenset({Backend.HOST}),
)
HOST_ATTENTION = Registration(
    "HWPLUGIN_HOST_ATTN",
    "hwplugin.backends.host.attention.HostAttentionBackend",
    frozenset({Backend.HOST}),
)
ATTENTION_BACKENDS = (TRITON_MLA, TORCH_MLA, TORCH_ATTENTION, HOST_ATTENTION)

# vLLM's hooks cover all that these processes need.
PATCHES: tuple[Patch, ...] = ()


def activate(backend: Backend) -> None:
    """Safe to call again, as happens in a forked process."""
    import vllm.envs
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    apply_patches(PATCHES, backend)
    for attention in ATTENTION_BACKENDS:
        if backend in attention.backends and attention.name not in AttentionBackendEnum.__members__:
            register_backend(attention.name, attention.path)
    # vLLM hashes the value of every variable in this table into its compile-cache key.
    for variable in envs.own_variables():
        if variable.changes_compiled_code:
            vllm.envs.environment_variables[variable.name] = variable.get
