"""What the config alone says against HWPLUGIN_DCP_MERGE. A worker would say it after loading."""

from typing import TYPE_CHECKING

from hwplugin import envs
from hwplugin.errors import UnsupportedError

if TYPE_CHECKING:
    from vllm.config import ParallelConfig, VllmConfig


def refuse_impossible_merge(config: "VllmConfig") -> None:
    merge = envs.DCP_MERGE.get()
    parallel = config.parallel_config
    is_merged = config.model_config.use_mla and parallel.decode_context_parallel_size > 1
    if is_merged and merge not in (envs.AUTO, "vllm") and (cause := _objection(merge, parallel)):
        raise UnsupportedError(
            f"The {merge} DCP merge cannot be used. {cause}", "Unset HWPLUGIN_DCP_MERGE."
        )


def _objection(merge: str, parallel: "ParallelConfig") -> str:
    from hwplugin.kernels.dcp.peer import MAX_RANKS

    ranks = parallel.decode_context_parallel_size
    if parallel.prefill_context_parallel_size > 1:
        return "It does not serve -pcp."
    if merge != "peer":
        return ""
    if parallel.num_ubatches > 1:
        return "Micro-batches would share its pools."
    if ranks > MAX_RANKS:
        return f"It takes at most {MAX_RANKS} ranks, not {ranks}."
    if ranks > parallel.local_world_size:
        return f"A DCP group of {ranks} ranks spans nodes."
    return ""
