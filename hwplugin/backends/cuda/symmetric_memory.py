"""Keeps vLLM from allocating symmetric memory where that would fail, or never be used.

An MLA layer's constructor allocates it for the direct DCP merge and for sparse prefill's split by
token, and asks only whether the ranks share a node. vLLM's own indexer follows the merge's
variable. Its gathers of queries and of the cache first probe for multicast, and so need no help.
"""

import torch
import vllm.envs
from vllm.config import ParallelConfig, VllmConfig
from vllm.distributed import (
    GroupCoordinator,
    get_dcp_group,
    get_tp_group,
    get_world_group,
    parallel_state,
)
from vllm.logger import init_logger

from hwplugin import envs
from hwplugin.backends.cuda.communicator import card_reads_past_operands
from hwplugin.common.parallel.dcp import STOCK
from hwplugin.common.ranks import agreement

logger = init_logger(f"vllm.{__name__}")

OFF = "0"


def settle_direct_merge(parallel: ParallelConfig, device: torch.device, alone: bool) -> None:
    """Every rank calls this before it builds a layer. With `alone`, only its DCP group does."""
    if parallel.decode_context_parallel_size == 1:
        return
    variable = envs.VLLM_USE_DIRECT_DCP_A2A
    # The ranks' cards and settings may differ, so none leaves before the last collective.
    objection = _lack_of_peer_access(get_dcp_group(), device) or _lack_of_use(parallel)
    group = get_dcp_group() if alone else get_world_group()
    reports = agreement.gather((variable.text, objection), group)
    if variable.text:
        return
    if chosen := next((text for text, _ in reports if text), None):
        _set(chosen, "another rank has that value")
    elif reason := next((found for _, found in reports if found), None):
        _set(OFF, reason)


def settle_prefill_split(config: VllmConfig, device: torch.device) -> None:
    """For vLLM's own sparse backends. The ranks of a TP group call this together."""
    if not hasattr(config.model_config.hf_text_config, "index_topk"):
        return
    group, attention = get_tp_group(), config.attention_config
    if group.world_size == 1:
        return
    reason = next(filter(None, agreement.gather(_lack_of_peer_access(group, device), group)), None)
    if reason and attention.sparse_mla_shard_q:
        attention.sparse_mla_shard_q = False
        logger.info_once("hwplugin turns off vLLM's sparse_mla_shard_q: %s.", reason)


def _lack_of_peer_access(group: GroupCoordinator, device: torch.device) -> str | None:
    # Across nodes, vLLM probes the fabric before it allocates.
    if not all(parallel_state.in_the_same_node_as(group.cpu_group)):
        return None
    for rank, index in zip(group.ranks, agreement.gather(device.index, group), strict=True):
        if rank != group.rank and not _reaches(device.index, index):
            return f"the card of rank {group.rank} has no peer access to that of rank {rank}"
    return None


def _reaches(own: int, other: int) -> bool:
    """A launcher may hide the other ranks' cards, and torch raises when asked about those."""
    return other < torch.cuda.device_count() and torch.cuda.can_device_access_peer(own, other)


def _lack_of_use(parallel: ParallelConfig) -> str | None:
    keeps_vllms_merge = envs.DCP_MERGE.get() == STOCK or parallel.prefill_context_parallel_size > 1
    if card_reads_past_operands() and not keeps_vllms_merge:
        return "on sm12x our merge takes the place of vLLM's"
    return None


def _set(text: str, reason: str) -> None:
    variable = envs.VLLM_USE_DIRECT_DCP_A2A
    variable.set(text)
    # An earlier engine of this process may have frozen vLLM's view. This one will freeze it again.
    vllm.envs.disable_envs_cache()
    logger.info_once("hwplugin sets %s=%s: %s.", variable.name, text, reason)
