"""Huawei's Ascend NPUs."""

from dataclasses import replace
from types import MappingProxyType

from hwplugin import envs
from hwplugin.hardware.abilities import Ability, Level
from hwplugin.hardware.records import Backend, BackendRecord, Chip, Limits, MemoryUse, Signs, Vendor

SIGNS = Signs("dev/davinci[0-9]*", pci_vendor="0x19e5", pci_class_prefix="0x12")
PROFILED_UTILIZATION = 0.92  # vLLM's default where it does not size the cache by measuring

# From the contracts of Huawei's attention operators.
BLOCK_SIZE = 128
MAX_REQUESTS = 4096
MAX_CONTEXT = 262_144
MAX_CACHE_ELEMENTS = 2**31 - 1

# Names mislead: the plain 910B is a first-generation chip, and none is called 910C.
A2_SOC_VERSIONS = range(220, 226)
A3_SOC_VERSIONS = range(250, 256)

A2 = Chip(
    name="A2",
    tool_names=r"910B\d.*",
    soc_versions=A2_SOC_VERSIONS,
    limits=Limits(
        block_size=BLOCK_SIZE,
        most_requests=MAX_REQUESTS,
        most_context=MAX_CONTEXT,
        most_cache_elements=MAX_CACHE_ELEMENTS,
    ),
    support=MappingProxyType(
        {
            Level.EMULATED: (
                Ability.DENSE,
                Ability.MLA,
                Ability.SPARSE_MLA,
                Ability.DELTA_NET,
                Ability.POOLING,
                Ability.IMAGES,
                Ability.W8A8,
                Ability.MODELSLIM,
                Ability.INT4,
                Ability.FP8,
                Ability.SAMPLING,
                Ability.DRAFTS,
                Ability.EAGLE3,
                Ability.LORA,
                Ability.GRAPHS,
                Ability.PARALLEL,
                Ability.DCP,
            ),
            Level.UNTESTED: (Ability.NODES,),
        }
    ),
)
A3 = replace(A2, name="A3", tool_names=r"Ascend910|910_93.*", soc_versions=A3_SOC_VERSIONS)

RECORD = BackendRecord(
    name=Backend.ASCEND,
    chips=(A2, A3),
    device_type="npu",
    collectives="hccl",
    vendor=Vendor(
        envs.ASCEND_RT_VISIBLE_DEVICES,
        address_variables=(*Vendor.address_variables, envs.HCCL_IF_IP.name),
        interface_variables=(
            *Vendor.interface_variables,
            envs.HCCL_SOCKET_IFNAME.name,
            envs.TP_SOCKET_IFNAME.name,
        ),
        needs_ascending_ids=True,
        resource="NPU",
    ),
    memory=MemoryUse(default_utilization=PROFILED_UTILIZATION),
    platform_class="hwplugin.backends.ascend.platform.AscendPlatform",
    patches="hwplugin.backends.ascend.patches",
    selftest_items="hwplugin.diagnostics.selftest.ascend:CHECKS",
    probe="hwplugin.hardware.ascend_probe",
    torch_extension="torch_npu",
    tool_vendor="ascend",
    chip_listing=("npu-smi", "info"),
    refused_tool_names=r".*310.*|910(A|B|ProA|ProB|PremiumA)",
    other_chips_remedy="Serve with vllm-ascend on it, and set HWPLUGIN_BACKEND=off.",
    graphs_switch=envs.ASCEND_GRAPHS,
    has_fp8_caches=False,
    has_cache_groups=False,
    sparse_dcp_warning="With DCP, Ascend runs sparse MLA in plain torch, "
    "which is slow on long prompts.",
    meta_device_stand_in=Backend.HOST,
)
