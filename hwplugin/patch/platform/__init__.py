"""What every vLLM process needs: the front end, the engine core and the workers."""

import pkgutil

from hwplugin import envs, moved
from hwplugin.detect import SUPPORTED_VLLM
from hwplugin.hardware.catalogue import PORTABLE, WITH_TRITON
from hwplugin.hardware.records import Backend
from hwplugin.patch.platform import distributed, endings, requests
from hwplugin.patch.registry import Registration, apply_patches
from hwplugin.topology.models import converted

TRITON_MLA = Registration(
    "HWPLUGIN_TRITON_MLA",
    "hwplugin.common.attn.mla_triton.TritonMLABackend",
    WITH_TRITON,
)
TORCH_MLA = Registration(
    "HWPLUGIN_TORCH_MLA",
    "hwplugin.common.attn.mla_torch.TorchMLABackend",
    frozenset(Backend),
)
TRITON_SPARSE_MLA = Registration(
    "HWPLUGIN_TRITON_SPARSE_MLA",
    "hwplugin.common.attn.sparse_mla_triton.TritonSparseMLABackend",
    WITH_TRITON,
)
TORCH_SPARSE_MLA = Registration(
    "HWPLUGIN_TORCH_SPARSE_MLA",
    "hwplugin.common.attn.sparse_mla.TorchSparseMLABackend",
    frozenset(Backend),
)
TORCH_ATTENTION = Registration(
    "HWPLUGIN_TORCH_ATTN",
    "hwplugin.portable.attn.gqa.TorchAttentionBackend",
    frozenset({Backend.HOST}),
)
TORCH_ENCODER = Registration(
    "HWPLUGIN_TORCH_ENCODER", "hwplugin.portable.attn.encoder.TorchEncoderBackend", PORTABLE
)
SHARED_ATTENTION_BACKENDS = (
    TRITON_MLA,
    TORCH_MLA,
    TRITON_SPARSE_MLA,
    TORCH_SPARSE_MLA,
    TORCH_ATTENTION,
    TORCH_ENCODER,
)
# By the name that vllm-ascend's command lines give to --quantization.
MODELSLIM = Registration(
    "ascend", "hwplugin.portable.quantised.modelslim_config.ModelSlimConfig", PORTABLE
)
CONVERTED = Registration(
    converted.METHOD, "hwplugin.portable.quantised.converted_config.ConvertedConfig", PORTABLE
)

PATCHES = (
    *distributed.STORE_PATCHES,
    distributed.RAY_SETTINGS,
    requests.DEAD_ENDS,
    endings.QUEUE_FILES,
    endings.REMOTE_REPLIES,
)
COMMAND_PATCHES = endings.EXIT_PATCHES
RAY_PATCHES = (distributed.RAY_STORE,)

__getattr__ = moved.old_names(__name__)


def activate(backend: Backend) -> None:
    """Safe to call again, as happens in a forked process."""
    import vllm.envs
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    from hwplugin.patch.catalogue import ATTENTION_BACKENDS

    apply_patches(PATCHES, backend)
    _send_settings_to_ray()
    for attention in ATTENTION_BACKENDS:
        if backend in attention.backends and attention.name not in AttentionBackendEnum.__members__:
            register_backend(attention.name, attention.path)
    for quantisation in (MODELSLIM, CONVERTED):
        if backend in quantisation.backends:
            _register_quantisation(quantisation)
    # vLLM hashes the value of every variable in this table into its compile-cache key.
    for variable in envs.own_variables():
        if variable.changes_compiled_code:
            vllm.envs.environment_variables[variable.name] = variable.get


def _register_quantisation(ours: Registration) -> None:
    from vllm.model_executor.layers import quantization

    if ours.name not in quantization.QUANTIZATION_METHODS:
        quantization.register_quantization_config(ours.name)(pkgutil.resolve_name(ours.path))


def stand_aside() -> None:
    """Ray's workers would otherwise detect a backend of their own. Nothing else is touched."""
    from vllm import __version__

    if envs.BACKEND.text.lower() == "off" and __version__ == SUPPORTED_VLLM:
        _send_settings_to_ray()


def _send_settings_to_ray() -> None:
    from vllm.ray import ray_env

    distributed.RAY_SETTINGS.apply()
    # This one is for the engines of --data-parallel-backend ray.
    ray_env.DEFAULT_ENV_VAR_PREFIXES.add(envs.PREFIX)
    ray_env.RAY_NON_CARRY_OVER_ENV_VARS.update(distributed.NODE_VARIABLES)
