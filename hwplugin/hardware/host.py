"""Any Linux CPU."""

from types import MappingProxyType

from hwplugin.hardware.abilities import Ability, Level
from hwplugin.hardware.records import Backend, BackendRecord, Chip, MemoryUse, Vendor

HOST_PROCESS_GIB = 1.3
HOST_MAX_CACHE_BYTES = 4 << 30
# The rest is left to activations and to the machine's other work.
HOST_CACHE_SHARE_OF_FREE_MEMORY = 0.5

CPU = Chip(
    name="CPU",
    support=MappingProxyType(
        {
            Level.ENGINE: (
                Ability.DENSE,
                Ability.MLA,
                Ability.SPARSE_MLA,
                Ability.DELTA_NET,
                Ability.POOLING,
                Ability.IMAGES,
                Ability.WIDE_RANGE,
                Ability.FLOAT32,
                Ability.BFLOAT16,
                Ability.FLOAT16,
                Ability.W8A8,
                Ability.MODELSLIM,
                Ability.INT4,
                Ability.FP8,
                Ability.QUANTISED_MLA_CACHE,
                Ability.SAMPLING,
                Ability.DRAFTS,
                Ability.EAGLE3,
                Ability.LORA,
                Ability.BLOCK_TRANSFER,
                Ability.PARALLEL,
                Ability.STAGES_AND_ENGINES,
                Ability.NODES,
                Ability.DCP,
                Ability.EPLB,
                Ability.TRITON_MLA,
                Ability.OTHER_BLOCK_SIZE,
            ),
            Level.EMULATED: (Ability.FLOAT64_NOISE,),
            Level.UNTESTED: (Ability.MANY_REQUESTS, Ability.LONG_CONTEXT),
            Level.ABSENT: (
                Ability.GRAPHS,
                Ability.GRAPHS_WITH_DRAFTS,
                Ability.GRAPHS_WITH_LAUNCH_MODES,
            ),
        }
    ),
)

RECORD = BackendRecord(
    name=Backend.HOST,
    chips=(CPU,),
    device_type="cpu",
    collectives="gloo",
    vendor=Vendor(None),
    memory=MemoryUse(
        is_shared=True,
        fixed_overhead_gib=HOST_PROCESS_GIB,
        cache_share=HOST_CACHE_SHARE_OF_FREE_MEMORY,
        most_cache_bytes=HOST_MAX_CACHE_BYTES,
    ),
    platform_class="hwplugin.backends.host.platform.HostPlatform",
    patches="hwplugin.backends.host.patches",
    selftest_items="hwplugin.diagnostics.selftest.kernels:ON_HOST",
    runs_triton=True,
    decodes_weights=True,
    transfers_through_host=True,
    serving_rival="transformers",
)
