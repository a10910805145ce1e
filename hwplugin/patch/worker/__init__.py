"""What a worker needs before vLLM imports the worker class."""

import pkgutil

from hwplugin import moved
from hwplugin.hardware.catalogue import PORTABLE
from hwplugin.hardware.records import Backend
from hwplugin.patch import platform
from hwplugin.patch.registry import Registration, apply_patches
from hwplugin.patch.worker import portable, ranks, requests

SHARED_PATCHES = (*ranks.PATCHES, *requests.PATCHES, *portable.PATCHES)

# Mappings from the name of one of vLLM's Triton kernels to its torch form.
KERNEL_TABLES = (
    Registration("runner kernels", "hwplugin.portable.runner_kernels.KERNEL_OVERRIDES", PORTABLE),
    Registration("attention kernels", "hwplugin.portable.attn.mla_ops.KERNEL_OVERRIDES", PORTABLE),
    Registration("DCP kernels", "hwplugin.portable.attn.dcp_ops.KERNEL_OVERRIDES", PORTABLE),
)

__getattr__ = moved.old_names(__name__)


def activate(backend: Backend) -> None:
    """Safe to call again, as happens when one process builds a second engine."""
    from vllm.model_executor.custom_op import CustomOp, op_registry_oot
    from vllm.triton_utils.dispatcher import register_kernels

    from hwplugin.patch.catalogue import LAYERS, LINEAR_KERNELS, WORKER_PATCHES

    platform.activate(backend)
    apply_patches(WORKER_PATCHES, backend)
    for table in KERNEL_TABLES:
        if backend in table.backends:
            register_kernels(
                {
                    kernel: form
                    for kernel, form in pkgutil.resolve_name(table.path).items()
                    if pkgutil.resolve_name(kernel) is not form
                }
            )
    for layer in LAYERS:
        if backend in layer.backends and layer.name not in op_registry_oot:
            CustomOp.register_oot(pkgutil.resolve_name(layer.path), name=layer.name)
    for kernel in LINEAR_KERNELS:
        if backend in kernel.backends:
            _register_linear_kernel(kernel)


def _register_linear_kernel(kernel: Registration) -> None:
    from vllm.model_executor.kernels.linear import register_linear_kernel
    from vllm.platforms import PlatformEnum

    register_linear_kernel(pkgutil.resolve_name(kernel.path), PlatformEnum.OOT, kernel.name)
