"""What a worker needs before vLLM imports the worker class."""

import pkgutil

from hwplugin.hardware.records import Backend
from hwplugin.patch import platform
from hwplugin.patch.registry import Registration, apply_patches
from hwplugin.patch.worker import ascend, cuda, host_streams, portable, ranks

_HOST = frozenset({Backend.HOST})
_ASCEND = frozenset({Backend.ASCEND})
_PORTABLE = portable.BACKENDS
_NPU = "hwplugin.backends.ascend"

PATCHES = (
    *ranks.PATCHES,
    *cuda.PATCHES,
    *host_streams.PATCHES,
    *portable.PATCHES,
    *ascend.PATCHES,
)

# Mappings from the name of one of vLLM's Triton kernels to its torch form.
KERNEL_TABLES = (
    Registration("runner kernels", "hwplugin.portable.runner_kernels.KERNEL_OVERRIDES", _PORTABLE),
    Registration("attention kernels", "hwplugin.portable.attn.mla_ops.KERNEL_OVERRIDES", _PORTABLE),
    Registration("DCP kernels", "hwplugin.portable.attn.dcp_ops.KERNEL_OVERRIDES", _PORTABLE),
)
# Each is named after the vLLM class that it stands in for.
LAYERS = (
    Registration("UnquantizedFusedMoEMethod", "hwplugin.backends.host.moe.HostMoEMethod", _HOST),
    Registration("UnquantizedFusedMoEMethod", f"{_NPU}.fused.moe.AscendMoEMethod", _ASCEND),
    Registration("SiluAndMul", f"{_NPU}.fused.layers.AscendSiluAndMul", _ASCEND),
    Registration("RotaryEmbedding", f"{_NPU}.fused.layers.AscendRotary", _ASCEND),
    Registration("Llama3RotaryEmbedding", f"{_NPU}.fused.layers.AscendLlama3Rotary", _ASCEND),
    Registration("YaRNScalingRotaryEmbedding", f"{_NPU}.fused.layers.AscendYarnRotary", _ASCEND),
    Registration(
        "DeepseekScalingRotaryEmbedding", f"{_NPU}.fused.layers.AscendDeepseekRotary", _ASCEND
    ),
)
# Each is named after the kind of quantised linear layer that it serves.
LINEAR_KERNELS = (Registration("int8", f"{_NPU}.fused.w8a8.AscendInt8Linear", _ASCEND),)


def activate(backend: Backend) -> None:
    """Safe to call again, as happens when one process builds a second engine."""
    from vllm.model_executor.custom_op import CustomOp, op_registry_oot
    from vllm.triton_utils.dispatcher import register_kernels

    platform.activate(backend)
    apply_patches(PATCHES, backend)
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
