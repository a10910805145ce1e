"""Ranks compare their settings and try a collective, before any weight loads.

The comparison goes through the rendezvous store, and comes before vLLM forms its groups. Ranks that
disagree on the layout would hang there, as would a collective that one rank never joins.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping
from datetime import timedelta
from importlib import metadata
from operator import attrgetter
from typing import Any

import torch
from torch import distributed
from vllm.config import ParallelConfig, VllmConfig, get_current_vllm_config
from vllm.distributed import get_tp_group, get_world_group, parallel_state
from vllm.logger import init_logger
from vllm.platforms import current_platform

from hwplugin import envs
from hwplugin.common.ranks import agreement, rank_watch, rendezvous
from hwplugin.errors import CommunicationError

logger = init_logger(f"vllm.{__name__}")

Report = dict[str, dict[str, str]]
_SIZE_KEY = "hwplugin/size"

# Ranks that differ in one of these hang, crash or give wrong answers.
_REQUIRED_FLAGS = (
    ("--tensor-parallel-size", "parallel_config.tensor_parallel_size"),
    ("--pipeline-parallel-size", "parallel_config.pipeline_parallel_size"),
    ("--data-parallel-size", "parallel_config.data_parallel_size"),
    ("--decode-context-parallel-size", "parallel_config.decode_context_parallel_size"),
    ("--prefill-context-parallel-size", "parallel_config.prefill_context_parallel_size"),
    ("--cp-kv-cache-interleave-size", "parallel_config.cp_kv_cache_interleave_size"),
    ("--enable-expert-parallel", "parallel_config.enable_expert_parallel"),
    ("--enable-eplb", "parallel_config.enable_eplb"),
    ("--enable-dbo", "parallel_config.enable_dbo"),
    ("--dtype", "model_config.dtype"),
    ("the model's architecture", "model_config.architecture"),
)
_DCP_FLAGS = (
    ("--dcp-comm-backend", "parallel_config.dcp_comm_backend"),
    ("--dcp-q-replicate", "parallel_config.dcp_q_replicate"),
)
_EPLB_FLAGS = (
    ("EPLB's num_redundant_experts", "parallel_config.eplb_config.num_redundant_experts"),
    ("EPLB's step_interval", "parallel_config.eplb_config.step_interval"),
)
# These may differ on purpose, or because their defaults follow the card.
_EXPECTED_FLAGS = (
    ("--all2all-backend", "parallel_config.all2all_backend"),
    ("--quantization", "model_config.quantization"),
    ("--max-model-len", "model_config.max_model_len"),
    ("--kv-cache-dtype", "cache_config.cache_dtype"),
    ("--block-size", "cache_config.block_size"),
    ("--max-num-seqs", "scheduler_config.max_num_seqs"),
    ("--max-num-batched-tokens", "scheduler_config.max_num_batched_tokens"),
    ("num_speculative_tokens", "num_speculative_tokens"),
)


def meet_after_comparing_sizes(world_size: int, rank: int, *args: Any, **kwargs: Any) -> None:
    """Takes the place of vLLM's `init_distributed_environment` in a worker's start-up.

    Nodes that count different numbers of ranks would never finish that rendezvous.
    """
    parallel = get_current_vllm_config().parallel_config
    store = None  # rank 0's must live until torch shares it
    if (
        parallel.nnodes > 1
        and parallel.distributed_executor_backend == "mp"
        and not (parallel.enable_elastic_ep or distributed.is_initialized())
    ):
        store = _compare_sizes(parallel, parallel.data_parallel_rank * world_size + rank)
    parallel_state.init_distributed_environment(world_size, rank, *args, **kwargs)
    del store


def _compare_sizes(parallel: ParallelConfig, rank: int) -> distributed.Store:
    seconds = parallel.distributed_timeout_seconds
    store = rendezvous.bound_store(
        parallel.master_addr,
        parallel.master_port,
        is_master=rank == 0,
        timeout=timedelta(seconds=seconds) if seconds else distributed.default_pg_timeout,
        wait_for_workers=False,
        multi_tenant=True,
    )
    layout = (
        f"-tp {parallel.tensor_parallel_size} -pp {parallel.pipeline_parallel_size} "
        f"-dp {parallel.data_parallel_size} -pcp {parallel.prefill_context_parallel_size}"
    )
    if rank == 0:
        store.set(_SIZE_KEY, json.dumps([parallel.world_size_across_dp, layout]))
    # A head without the plugin says nothing here, and the roll call names it.
    with contextlib.suppress(RuntimeError):
        store.wait([_SIZE_KEY], timedelta(seconds=envs.RANK_TIMEOUT.get()))
        size, heads_layout = json.loads(store.get(_SIZE_KEY))
        if size != parallel.world_size_across_dp:
            raise CommunicationError(
                f"The ranks disagree: the layout is {heads_layout} on rank 0 but {layout} on "
                f"rank {rank}.",
                "Start this node again with the head's flags. The head goes on waiting.",
            )
    return store


def form_groups_after_roll_call(*args: Any, **kwargs: Any) -> None:
    """Takes the place of vLLM's `ensure_model_parallel_initialized` in a worker's start-up."""
    is_due = distributed.get_world_size() > 1 and not parallel_state.model_parallel_is_initialized()
    config = get_current_vllm_config()
    if is_due:
        store = distributed.PrefixStore("hwplugin", distributed.group.WORLD.get_group_store())  # type: ignore[union-attr]
        compare_settings(store, distributed.get_rank(), distributed.get_world_size(), config)
    parallel_state.ensure_model_parallel_initialized(*args, **kwargs)
    if is_due:
        try_a_collective()
        rank_watch.start(config.parallel_config)


def report_settings(config: VllmConfig) -> Report:
    parallel = config.parallel_config
    flags = (
        *_REQUIRED_FLAGS,
        *(_DCP_FLAGS if parallel.decode_context_parallel_size > 1 else ()),
        *(_EPLB_FLAGS if parallel.enable_eplb else ()),
    )
    required = {
        "the hwplugin version": metadata.version("hwplugin"),
        "the backend": current_platform.hwplugin_backend,
        **{own.name: own.get() for own in envs.env_variables.values() if own.same_on_all_ranks},
        **{name: attrgetter(path)(config) for name, path in flags},
        "the model's width": config.model_config.get_hidden_size(),
        "the model's depth": config.model_config.get_total_num_hidden_layers(),
    }
    expected = {name: attrgetter(path)(config) for name, path in _EXPECTED_FLAGS}
    return {
        "required": {name: str(value) for name, value in required.items()},
        "expected": {name: str(value) for name, value in expected.items()},
    }


def compare_settings(store: distributed.Store, rank: int, world: int, config: VllmConfig) -> None:
    patience = timedelta(seconds=envs.RANK_TIMEOUT.get())
    # Under torchrun, the store outlives an engine.
    store = distributed.PrefixStore(str(store.add(f"engines/{rank}", 1)), store)
    keys = [f"settings/{other}" for other in range(world)]
    store.set(keys[rank], json.dumps(report_settings(config)))
    with contextlib.suppress(RuntimeError):
        store.wait(keys, patience)
    if silent := [other for other, key in enumerate(keys) if not store.check([key])]:
        raise CommunicationError(
            f"No settings came from {agreement.name_ranks(silent)} within {patience.seconds} s.",
            "Install the same hwplugin on every node, and set HWPLUGIN_BACKEND=off on all or none.",
        )
    reports = [json.loads(report) for report in store.multi_get(keys)]
    store.set(f"read/{rank}", "")

    if doubts := list(differences([report["expected"] for report in reports])):
        logger.warning_once("The ranks differ, which is seldom meant: %s.", "; ".join(doubts))
    if faults := list(differences([report["required"] for report in reports])):
        # The store goes with rank 0, so let every node learn the cause first.
        with contextlib.suppress(RuntimeError):
            store.wait([f"read/{other}" for other in range(world)], patience)
        raise CommunicationError(
            f"The ranks disagree: {'; '.join(faults)}.",
            "Start every node with the same hwplugin, settings and flags.",
        )


def differences(reports: list[Mapping[str, str]]) -> Iterator[str]:
    for name in dict.fromkeys(name for report in reports for name in report):
        holders: dict[str, list[int]] = {}
        for rank, report in enumerate(reports):
            holders.setdefault(report.get(name, "unknown"), []).append(rank)
        if len(holders) > 1:
            sides = (f"{value} on {agreement.name_ranks(who)}" for value, who in holders.items())
            yield f"{name} is {' but '.join(sides)}"


def try_a_collective() -> None:
    """Over the groups that carry a step's traffic, so that it sets up no further connection."""
    groups = [get_tp_group(), parallel_state.get_pp_group(), parallel_state.get_dp_group()]
    # A worker that joins an elastic deployment has peers that are serving.
    if get_current_vllm_config().parallel_config.enable_elastic_ep:
        groups = groups[:2]
    for group in (group for group in groups if group.world_size > 1):
        ranks = agreement.name_ranks(group.ranks)
        logger.info("hwplugin tries an all-reduce among %s.", ranks)
        own = torch.full((8,), group.rank_in_group + 1, dtype=torch.float32, device=group.device)
        expected = group.world_size * (group.world_size + 1) // 2
        try:
            sums = set(group.all_reduce(own).tolist())
            problem = None if sums == {expected} else f"it gave {sorted(sums)}, not {expected}"
        except RuntimeError as error:
            problem = str(error)
        if problem:
            raise CommunicationError(
                f"A small all-reduce among {ranks} failed on rank {group.rank}: {problem}.",
                "Check the links between these devices, and each node's *_SOCKET_IFNAME.",
            )
    logger.info("hwplugin's %d ranks agree on their settings.", get_world_group().world_size)
