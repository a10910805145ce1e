"""Where every backend's ranks meet: at start-up, and before each step."""

from hwplugin.hardware.records import Backend
from hwplugin.patch.registry import Patch, Phase

PATCHES = (
    Patch(
        name="size-check",
        target="vllm.v1.worker.gpu_worker:init_distributed_environment",
        replacement="hwplugin.common.ranks.roll_call:meet_after_comparing_sizes",
        phase=Phase.WORKER,
        backends=frozenset(Backend),
        signature="(world_size, rank, distributed_init_method, local_rank, backend, timeout)",
        reason="Nodes that count different numbers of ranks would hang in the rendezvous.",
        removable_when="torch's rendezvous compares the world sizes.",
    ),
    Patch(
        name="roll-call",
        target="vllm.v1.worker.gpu_worker:ensure_model_parallel_initialized",
        replacement="hwplugin.common.ranks.roll_call:form_groups_after_roll_call",
        phase=Phase.WORKER,
        backends=frozenset(Backend),
        signature="(tensor_model_parallel_size, pipeline_model_parallel_size, "
        "prefill_context_model_parallel_size, decode_context_model_parallel_size, backend)",
        reason="Ranks must compare their layouts before they form groups, or they hang there.",
        removable_when="a worker has a hook between the rendezvous and the groups.",
    ),
    Patch(
        name="one-token-steps",
        target="vllm.v1.worker.gpu.model_runner:dispatch_cg_and_sync_dp",
        replacement="hwplugin.common.parallel.step_padding:size_step",
        phase=Phase.WORKER,
        backends=frozenset(Backend),
        signature="(cudagraph_manager, num_reqs, num_tokens, uniform_token_count, dp_size, "
        "dp_rank, max_query_len, need_eager, num_active_loras, parallel_config, allow_ubatching, "
        "uniform_decode, allow_skip_drafts, dp_sync_state)",
        reason="With -tp, -dp and -ep, an uncompiled DeepSeek garbles a step of one token.",
        removable_when="its layers stop guessing the layout from the number of tokens.",
    ),
)
