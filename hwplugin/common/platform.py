"""What every backend's platform does, mixed in ahead of vLLM's platform class."""

from typing import TYPE_CHECKING, Any, ClassVar

from vllm.logger import init_logger

from hwplugin import envs
from hwplugin.common.checks.layout_check import refuse_broken_layout
from hwplugin.common.checks.requests import refuse_oversized_options
from hwplugin.common.ranks import forking
from hwplugin.detect import Backend, detect
from hwplugin.patch import sparse as sparse_patches
from hwplugin.patch import worker as worker_patches
from hwplugin.patch.platform.distributed import prepare_ray_worker
from hwplugin.patch.registry import apply_patches
from hwplugin.topology.support import SPARSE_ARCHITECTURES

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = init_logger(f"vllm.{__name__}")

RAY_HOOK_FIELD = "worker_process_setup_hook"
RAY_HOOK_VARIABLE = "__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR"


class PluginPlatform:
    hwplugin_backend: ClassVar[Backend]
    worker_class: ClassVar[str]
    has_fp8_caches: ClassVar[bool] = True

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from hwplugin.common.checks.usage import refuse_impossible_merge  # imports much of vLLM
        from hwplugin.common.transfer.settings import adopt_connector

        adopt_connector(vllm_config, cls.hwplugin_backend)
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = cls.worker_class
            logger.info_once(
                "hwplugin uses its %s backend: %s.", cls.hwplugin_backend, detect().reason
            )
            for warning in envs.unknown_name_warnings():
                logger.warning_once("%s", warning)
        if vllm_config.model_config is not None:
            capability = cls.get_device_capability()  # type: ignore[attr-defined]
            refuse_broken_layout(vllm_config, cls.hwplugin_backend, capability)
            if vllm_config.parallel_config.worker_cls == cls.worker_class:
                refuse_impossible_merge(vllm_config)
        if vllm_config.parallel_config.use_ray:
            _add_ray_hook(vllm_config.parallel_config)
        elif vllm_config.parallel_config.world_size_across_dp > 1:
            forking.prepare_front_end()
        super().check_and_update_config(vllm_config)  # type: ignore[misc]

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        refuse_oversized_options(params)
        super().validate_request(processed_inputs, params)  # type: ignore[misc]

    @classmethod
    def verify_model_arch(cls, model_arch: str) -> None:
        """vLLM calls this just before it loads a model's class."""
        if model_arch in SPARSE_ARCHITECTURES:
            apply_patches(sparse_patches.PATCHES, cls.hwplugin_backend)
        super().verify_model_arch(model_arch)  # type: ignore[misc]

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        """The first hook that vLLM calls in a worker, whether it was forked or spawned."""
        worker_patches.activate(cls.hwplugin_backend)


def _add_ray_hook(parallel: Any) -> None:
    """As a variable, because Ray reads the field of that name only for a job, not for an actor."""
    runtime_env = dict(parallel.ray_runtime_env or {})
    variables = runtime_env["env_vars"] = dict(runtime_env.get("env_vars") or {})
    ours = f"{prepare_ray_worker.__module__}.{prepare_ray_worker.__name__}"
    if (
        RAY_HOOK_FIELD in runtime_env
        or RAY_HOOK_FIELD in envs.RAY_JOB_CONFIG_JSON_ENV_VAR.get()
        or variables.setdefault(RAY_HOOK_VARIABLE, ours) != ours
    ):
        logger.warning_once(
            "This Ray job has a set-up hook of its own, so the rendezvous store listens on every "
            "interface unless that hook calls %s.",
            ours,
        )
        return
    parallel.ray_runtime_env = runtime_env
