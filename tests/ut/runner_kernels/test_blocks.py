"""Block tables and block zeroing, against vLLM's classes and their kernels."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.worker.utils import AttentionGroup

from tests.ut.runner_kernels.harness import check_against_vllm, run_portable, starts_of

CPU = torch.device("cpu")
MAX_REQS, MAX_TOKENS, SEQ_LEN = 32, 256, 48
LAYOUTS = {
    "one group": {"block_sizes": [4]},
    "sliding window": {"block_sizes": [4, 8, 4], "sliding_window_reach": [0, 7, 10]},
    "unmapped group": {"block_sizes": [4, 8], "slot_mapping_enabled": [False, True]},
    "dcp": {"block_sizes": [4], "cp_size": 2, "cp_rank": 1},
    "interleaved dcp beside a replicated group": {
        "block_sizes": [4, 8],
        "cp_size": 3,
        "cp_rank": 1,
        "cp_interleave": 2,
        "dcp_sharded": [True, False],
    },
}


def block_table_scenario(layout, max_blocks=16):
    def scenario(draws, num_reqs, classes):
        sizes = layout["block_sizes"]
        tables = classes.block_tables(
            max_num_reqs=MAX_REQS,
            max_num_batched_tokens=MAX_TOKENS,
            max_num_blocks_per_group=[max_blocks] * len(sizes),
            device=CPU,
            **layout,
        )
        for table in tables.block_tables:
            for _ in range(table.max_concurrency):
                table.write_contents.copy_to_uva(np.zeros(MAX_REQS * SEQ_LEN))
        states = draws.distinct(MAX_REQS, num_reqs + 2)
        halves = [
            {
                state: tuple(draws.ints(1, 999, SEQ_LEN // 2 // size).tolist() for size in sizes)
                for state in states.tolist()
            }
            for _ in range(2)
        ]
        computed, query_lens = draws.ints(0, 40, MAX_REQS), draws.ints(1, 9, num_reqs)
        batch, starts = states[2:], starts_of(query_lens)
        runs = zip(computed[batch], query_lens, strict=True)
        positions = torch.cat([*(first + torch.arange(n) for first, n in runs), torch.arange(3)])
        with_padding_requests = batch.masked_fill(draws.ints(0, 4, num_reqs) == 0, -1)

        def step():
            for appended, half in enumerate(halves):
                for state, blocks in half.items():
                    tables.append_block_ids(state, blocks, overwrite=not appended)
                tables.apply_staged_writes()
            # A larger batch goes first and leaves rows behind.
            tables.gather_block_tables(states, len(states))
            gathered = tables.gather_block_tables(batch, num_reqs + 1, num_computed_tokens=computed)
            tables.compute_slot_mappings(with_padding_requests, starts, positions, len(positions))
            return gathered, tables.input_block_tables, tables.slot_mappings

        return step

    return scenario


@pytest.mark.parametrize("layout", LAYOUTS)
def test_block_tables(layout):
    check_against_vllm(block_table_scenario(LAYOUTS[layout]), seeds=range(3))


def test_gathering_costs_what_the_requests_hold_not_what_the_model_allows():
    max_blocks = 10_000
    rules = run_portable(block_table_scenario(LAYOUTS["one group"], max_blocks), 0, 4)[2]
    assert rules.largest_result < max_blocks


@pytest.mark.parametrize("kernel_blocks_per_block", [1, 2])
@pytest.mark.parametrize("heads_outermost", [False, True])
def test_block_zeroing(kernel_blocks_per_block, heads_outermost):
    num_blocks, block_size, heads, head_size = 32, 4, 2, 4

    def scenario(draws, num_reqs, classes):
        rows, kernel_block_size = (
            num_blocks * kernel_blocks_per_block,
            block_size // kernel_blocks_per_block,
        )
        layers, groups, storages = {}, [], []
        for group, dtype in enumerate([torch.float32, torch.float8_e4m3fn]):
            cache = draws.logits(heads, rows, kernel_block_size, 2 * head_size, dtype=dtype)
            cache = cache.transpose(0, 1) if heads_outermost else cache.transpose(0, 1).contiguous()
            storages.append(cache.view(torch.uint8))
            layers[str(dtype)] = SimpleNamespace(kv_cache=cache)
            spec = AttentionSpec(
                block_size=block_size, num_kv_heads=heads, head_size=head_size, dtype=dtype
            )
            groups.append(AttentionGroup(None, [str(dtype)], spec, group))
        zeroer = classes.zeroer(CPU, groups, [kernel_block_size] * 2, layers, num_blocks)
        block_ids = draws.distinct(num_blocks, num_reqs).tolist()

        def step():
            zeroer.zero_block_ids(block_ids)
            return storages

        return step

    check_against_vllm(scenario, seeds=range(2))
