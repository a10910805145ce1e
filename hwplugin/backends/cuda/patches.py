"""The places where vLLM's CUDA code does not accept a subclass."""

from hwplugin.hardware.records import Backend
from hwplugin.patch.registry import Installs, Patch, Phase

PATCHES = (
    Patch(
        name="elastic-communicator",
        target="vllm.distributed.stateless_coordinator:CudaCommunicator",
        replacement="hwplugin.backends.cuda.communicator:CudaCommunicator",
        phase=Phase.WORKER,
        backends=frozenset({Backend.CUDA}),
        signature="(cpu_group, device, device_group, unique_name, global_ranks, "
        "global_world_size, tcp_store_group, use_all2all)",
        reason="Elastic expert parallelism asserts that the platform names exactly this class.",
        removable_when="it builds the class that the platform names.",
    ),
)

INSTALLS = Installs(patches=PATCHES)
