"""What every backend's platform does, mixed in ahead of vLLM's platform class."""

from multiprocessing import resource_tracker
from typing import TYPE_CHECKING, Any, ClassVar

from vllm.logger import init_logger

from hwplugin import envs
from hwplugin.common.requests import refuse_oversized_options
from hwplugin.detect import Backend, detect
from hwplugin.patch import worker as worker_patches
from hwplugin.patch.platform.distributed import prepare_ray_worker

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = init_logger(f"vllm.{__name__}")


class PluginPlatform:
    hwplugin_backend: ClassVar[Backend]
    worker_class: ClassVar[str]

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = cls.worker_class
            logger.info_once(
                "hwplugin uses its %s backend: %s.", cls.hwplugin_backend, detect().reason
            )
            for warning in envs.unknown_name_warnings():
                logger.warning_once("%s", warning)
        if vllm_config.parallel_config.use_ray:
            _add_ray_hook(vllm_config.parallel_config)
        elif vllm_config.parallel_config.world_size > 1:
            # It removes the shared memory of a process that dies. One that a forked engine
            # started would be killed along with that engine.
            resource_tracker.ensure_running()
        super().check_and_update_config(vllm_config)  # type: ignore[misc]

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        refuse_oversized_options(params)
        super().validate_request(processed_inputs, params)  # type: ignore[misc]

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        """The first hook that vLLM calls in a worker, whether it was forked or spawned."""
        worker_patches.activate(cls.hwplugin_backend)


def _add_ray_hook(parallel: Any) -> None:
    runtime_env = dict(parallel.ray_runtime_env or {})
    ours = f"{prepare_ray_worker.__module__}.{prepare_ray_worker.__name__}"
    if runtime_env.setdefault("worker_process_setup_hook", ours) != ours:
        logger.warning_once(
            "This Ray job has a set-up hook of its own, so the rendezvous store listens on every "
            "interface unless that hook calls %s.",
            ours,
        )
    parallel.ray_runtime_env = runtime_env
