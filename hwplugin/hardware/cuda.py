"""NVIDIA GPUs. What differs between cards follows from their compute capability."""

from types import MappingProxyType

from hwplugin import envs
from hwplugin.hardware.abilities import Ability, Level
from hwplugin.hardware.records import Backend, BackendRecord, Chip, MemoryUse, Signs, Vendor

SIGNS = Signs("dev/nvidia[0-9]*", pci_vendor="0x10de", pci_class_prefix="0x03")
# At a utilisation near 1, the CUDA context and vLLM's margin come out of the budget.
CUDA_RESERVE_GIB = 2
# Rounded from published start-up logs. NCCL keeps far more buffers on NVLink than on PCIe.
RUNTIME_GIB = 0.6
COLLECTIVES_GIB = 1.8
PCIE_COLLECTIVES_GIB = 0.5

GPU = Chip(
    name="GPU",
    support=MappingProxyType(
        {
            Level.COMPILED: (
                Ability.MLA,
                Ability.SPARSE_MLA,
                Ability.QUANTISED_MLA_CACHE,
                Ability.DCP,
                Ability.TRITON_MLA,
            ),
            Level.UNTESTED: (
                Ability.DRAFTS,
                Ability.BLOCK_TRANSFER,
                Ability.GRAPHS,
                Ability.GRAPHS_WITH_DRAFTS,
                Ability.NODES,
            ),
            Level.REFUSED: (  # vLLM has none of them
                Ability.MODELSLIM,
                Ability.INT8_SPARSE_CACHE,
                Ability.OTHER_BLOCK_TRANSFER,
            ),
            Level.ABSENT: (Ability.GRAPHS_WITH_LAUNCH_MODES,),
        }
    ),
    otherwise=Level.STOCK,
)

RECORD = BackendRecord(
    name=Backend.CUDA,
    chips=(GPU,),
    device_type="cuda",
    collectives="nccl",
    vendor=Vendor(
        envs.CUDA_VISIBLE_DEVICES,
        interface_variables=(*Vendor.interface_variables, envs.NCCL_SOCKET_IFNAME.name),
        # A plan's ids are nvidia-smi's, and CUDA would count the fastest card first.
        defaults=((envs.CUDA_DEVICE_ORDER.name, "PCI_BUS_ID"),),
        pod_resource="nvidia.com/gpu",
    ),
    memory=MemoryUse(
        default_utilization=1,
        reserve_gib=CUDA_RESERVE_GIB,
        runtime_gib=RUNTIME_GIB,
        island_collectives_gib=COLLECTIVES_GIB,
        pcie_collectives_gib=PCIE_COLLECTIVES_GIB,
    ),
    platform_class="hwplugin.backends.cuda.platform.CudaPlatform",
    patches="hwplugin.backends.cuda.patches",
    selftest_items="hwplugin.diagnostics.selftest.kernels:ON_CUDA",
    probe="hwplugin.hardware.cuda_probe",
    tool_vendor="nvidia",
    has_vllms_kernels=True,
    runs_triton=True,
    serving_rival="stock",
)
