"""Where every backend's ranks first meet."""

from hwplugin.detect import Backend
from hwplugin.patch.registry import Patch, Phase

PATCHES = (
    Patch(
        name="size-check",
        target="vllm.v1.worker.gpu_worker:init_distributed_environment",
        replacement="hwplugin.common.roll_call:meet_after_comparing_sizes",
        phase=Phase.WORKER,
        backends=frozenset(Backend),
        signature="(world_size, rank, distributed_init_method, local_rank, backend, timeout)",
        reason="Nodes that count different numbers of ranks would hang in the rendezvous.",
        removable_when="torch's rendezvous compares the world sizes.",
    ),
    Patch(
        name="roll-call",
        target="vllm.v1.worker.gpu_worker:ensure_model_parallel_initialized",
        replacement="hwplugin.common.roll_call:form_groups_after_roll_call",
        phase=Phase.WORKER,
        backends=frozenset(Backend),
        signature="(tensor_model_parallel_size, pipeline_model_parallel_size, "
        "prefill_context_model_parallel_size, decode_context_model_parallel_size, backend)",
        reason="Ranks must compare their layouts before they form groups, or they hang there.",
        removable_when="a worker has a hook between the rendezvous and the groups.",
    ),
)
