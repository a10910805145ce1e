"""Huawei's Ascend NPUs."""

from dataclasses import replace
from types import MappingProxyType

from hwplugin import envs
from hwplugin.hardware import dispatch
from hwplugin.hardware.abilities import Ability, Level
from hwplugin.hardware.records import (
    WEIGHT_ONLY_MATMUL,
    Backend,
    BackendRecord,
    Chip,
    HostCalls,
    Limits,
    MemoryUse,
    Signs,
    Vendor,
)

SIGNS = Signs("dev/davinci[0-9]*", pci_vendor="0x19e5", pci_class_prefix="0x12")
PROFILED_UTILIZATION = 0.92  # vLLM's default where it does not size the cache by measuring
# Rounded from vllm-ascend's start-up logs.
RUNTIME_GIB = 0.4
GROUP_COLLECTIVES_GIB = 0.9  # of the TP group, and again of the experts'

# From the contracts of Huawei's attention operators.
BLOCK_SIZE = 128
MAX_REQUESTS = 4096
MAX_ATB_REQUESTS = 2000  # on a 310P
MAX_CONTEXT = 262_144  # of one decode call
MAX_CACHE_ELEMENTS = 2**31 - 1
PROLOG_HIDDEN_SIZES = (*range(1024, 8193, 1024), 7680)

# Each bounds a step's scratch memory. For DeepSeek-V3 they come to 1.6 and 1.4 GiB.
EXPERT_SLICE_TOKENS = 8192
CONTEXT_CHUNK_ROWS = 2**20

# Names mislead: the plain 910B is a first-generation chip, and none is called 910C.
A2_SOC_VERSIONS = range(220, 226)
A3_SOC_VERSIONS = range(250, 257)

ATTENTION_OF_310P = "HWPLUGIN_ASCEND_310P_ATTN"
_310P = "hwplugin.backends.ascend.atlas_310p"
_SELFTEST = "hwplugin.diagnostics.selftest"

A2 = Chip(
    name="A2",
    tool_names=r"910B\d.*",
    soc_versions=A2_SOC_VERSIONS,
    limits=Limits(
        block_size=BLOCK_SIZE,
        most_requests=MAX_REQUESTS,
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
                Ability.WIDE_RANGE,
                Ability.BFLOAT16,
                Ability.FLOAT16,
                Ability.W8A8,
                Ability.MODELSLIM,
                Ability.INT4,
                Ability.FP8,
                Ability.INT8_SPARSE_CACHE,
                Ability.SAMPLING,
                Ability.DRAFTS,
                Ability.EAGLE3,
                Ability.LORA,
                Ability.BLOCK_TRANSFER,
                Ability.GRAPHS,
                Ability.GRAPHS_WITH_DRAFTS,
                Ability.PARALLEL,
                Ability.STAGES_AND_ENGINES,
                Ability.DCP,
                Ability.EPLB,
                Ability.LONG_CONTEXT,
            ),
            Level.UNTESTED: (Ability.NODES,),
        }
    ),
    dispatch=dispatch.ON_A2,
    has_vector_collectives=True,
)
A3 = replace(
    A2,
    name="A3",
    tool_names=r"Ascend910|910_93.*",
    soc_versions=A3_SOC_VERSIONS,
    dispatch=dispatch.ON_A3,
)
ATLAS_310P = Chip(
    name="310P",
    tool_names=r"310P\d*",
    soc_versions=range(200, 206),
    limits=replace(A2.limits, most_context=MAX_CONTEXT, most_requests=MAX_ATB_REQUESTS),
    support=MappingProxyType(
        {
            Level.EMULATED: (
                Ability.DENSE,
                Ability.FLOAT16,
                Ability.W8A8,
                Ability.MODELSLIM,
                Ability.SAMPLING,
                Ability.GRAPHS,
                Ability.PARALLEL,
            ),
            Level.UNTESTED: (Ability.NODES,),
        }
    ),
    model_runner=f"{_310P}.model_runner.Atlas310PModelRunner",
    communicator=f"{_310P}.communicator.Atlas310PCommunicator",
    selftest_items=f"{_SELFTEST}.atlas_310p:CHECKS",
    attention=ATTENTION_OF_310P,
    lacks=("npu_moe_gating_top_k", WEIGHT_ONLY_MATMUL),
)
ASCEND_950 = Chip(
    name="950",
    tool_names=r"(Ascend)?950.*",
    soc_versions=(260,),
    opt_in=envs.ASCEND_950,
    skips_negative_places=True,
    selftest_items=f"{_SELFTEST}.ascend:OF_FLOATS",
    limits=A2.limits,
    support=MappingProxyType(
        {
            Level.EMULATED: (
                Ability.DENSE,
                Ability.MLA,
                Ability.BFLOAT16,
                Ability.SAMPLING,
                Ability.GRAPHS,
                Ability.PARALLEL,
            ),
            Level.UNTESTED: (
                Ability.SPARSE_MLA,
                Ability.WIDE_RANGE,
                Ability.DRAFTS,
                Ability.BLOCK_TRANSFER,
                Ability.GRAPHS_WITH_DRAFTS,
                Ability.STAGES_AND_ENGINES,
                Ability.NODES,
                Ability.LONG_CONTEXT,
            ),
        }
    ),
)

RECORD = BackendRecord(
    name=Backend.ASCEND,
    chips=(A2, A3, ATLAS_310P, ASCEND_950),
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
        pod_resource="huawei.com/Ascend910",
        host_files=("/etc/hccn.conf",),
    ),
    memory=MemoryUse(
        default_utilization=PROFILED_UTILIZATION,
        runtime_gib=RUNTIME_GIB,
        island_collectives_gib=GROUP_COLLECTIVES_GIB,
        pcie_collectives_gib=GROUP_COLLECTIVES_GIB,
        expert_collectives_gib=GROUP_COLLECTIVES_GIB,
        expert_slice_tokens=EXPERT_SLICE_TOKENS,
        context_chunk_rows=CONTEXT_CHUNK_ROWS,
    ),
    platform_class="hwplugin.backends.ascend.platform.AscendPlatform",
    patches="hwplugin.backends.ascend.patches",
    selftest_items=f"{_SELFTEST}.ascend:CHECKS",
    chip_finder="hwplugin.backends.ascend.chip:chip_in_use",
    probe="hwplugin.hardware.ascend_probe",
    torch_extension="torch_npu",
    tool_vendor="ascend",
    chip_listing=("npu-smi", "info"),
    refused_tool_names=r".*310(?!P).*|910(A|B|ProA|ProB|PremiumA)",
    other_chips_remedy="Serve with vllm-ascend on it, and set HWPLUGIN_BACKEND=off.",
    graphs_switch=envs.ASCEND_GRAPHS,
    prolog_switch=envs.ASCEND_MLA_PROLOG,
    prolog_hidden_sizes=PROLOG_HIDDEN_SIZES,
    # The counts are from the emulator, for DeepSeek-V3.
    host_calls=HostCalls(fused_layer=25, plain_layer=50, replayed_layer=4),
    has_fp8_caches=False,
    has_cache_groups=False,
    transfers_through_host=True,
    sparse_dcp_warning="With DCP, Ascend runs sparse MLA in plain torch, "
    "which is slow on long prompts.",
    meta_device_stand_in=Backend.HOST,
    serving_rival="plain",
)
