"""Input preparation and state updates, against vLLM's kernels."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm.v1.worker.gpu import input_batch
from vllm.v1.worker.gpu.buffer_utils import StagedWriteTensor
from vllm.v1.worker.gpu.cp_utils import prepare_dcp_local_seq_lens
from vllm.v1.worker.gpu.mm.rope import RopeState
from vllm.v1.worker.gpu.sample.prompt_logprob import get_prompt_logprobs_token_ids

from hwplugin.portable.runner_kernels import shortcuts
from tests.ut.runner_kernels.harness import check_against_vllm, starts_of, torch_forms

CPU = torch.device("cpu")
MAX_REQS, MAX_LEN, MAX_TOKENS, VOCAB = 32, 48, 256, 50


def make_batch(draws, num_reqs):
    """Prefills, decodes and requests between the two, in buffers that hold stale values."""
    query_lens = draws.ints(1, 9, num_reqs)
    starts = starts_of(query_lens)
    return SimpleNamespace(
        states=draws.distinct(MAX_REQS, num_reqs),
        query_lens=query_lens,
        num_tokens=int(starts[-1]),
        # Padded, as for a captured graph.
        starts=torch.cat([starts, starts[-1:].repeat(2)]),
        computed=draws.ints(0, 16, MAX_REQS),
        prefill_lens=draws.ints(1, 22, MAX_REQS),
        all_token_ids=draws.ints(1, VOCAB, MAX_REQS, MAX_LEN),
        input_ids=draws.ints(100, 200, MAX_TOKENS),
        positions=draws.ints(100, 200, MAX_TOKENS, dtype=torch.int64),
        seq_lens=draws.ints(100, 200, MAX_REQS),
    )


def prepare_positions(batch):
    input_batch.prepare_pos_seq_lens(
        batch.states, batch.starts, batch.computed, batch.positions, batch.seq_lens
    )


@pytest.mark.parametrize("lookahead", [1, 3])
def test_prefill_inputs_and_positions(lookahead):
    def scenario(draws, num_reqs, classes):
        batch = make_batch(draws, num_reqs)
        upcoming = draws.ints(100, 200, lookahead, MAX_REQS)

        def step():
            input_batch.prepare_prefill_inputs(
                batch.input_ids,
                upcoming,
                batch.states,
                batch.starts,
                batch.all_token_ids,
                batch.prefill_lens,
                batch.computed,
            )
            prepare_positions(batch)
            targets = get_prompt_logprobs_token_ids(
                batch.num_tokens, batch.starts, batch.states, batch.computed, batch.all_token_ids
            )
            return batch.input_ids, upcoming, batch.positions, batch.seq_lens, targets

        return step

    check_against_vllm(scenario)


@pytest.mark.parametrize(("max_drafts", "num_new"), [(0, 1), (3, 1), (3, 0)])
def test_sampled_and_draft_tokens(max_drafts, num_new):
    def scenario(draws, num_reqs, classes):
        batch = make_batch(draws, num_reqs)
        num_logits = draws.ints(1, max_drafts + num_new + 1, num_reqs).minimum(batch.query_lens)
        logit_starts, total = starts_of(num_logits), int(num_logits.sum())
        # On both sides of the prompt's end, and right at it.
        seq_lens = batch.prefill_lens[batch.states] + draws.ints(-1, 4, num_reqs)
        last_sampled = draws.ints(200, 300, MAX_REQS, 1, dtype=torch.int64)
        drafts = draws.ints(300, 400, MAX_REQS, max_drafts, dtype=torch.int64)
        num_sampled = draws.ints(1, 4, num_reqs).minimum(num_logits)

        def step():
            logits_indices = input_batch.combine_sampled_and_draft_tokens(
                batch.input_ids,
                batch.states,
                last_sampled,
                batch.starts,
                seq_lens,
                batch.prefill_lens,
                drafts,
                logit_starts,
                total,
                num_new,
            )
            expanded = input_batch.expand_idx_mapping(batch.states, total, logit_starts, 4)
            counts = input_batch.get_num_sampled_and_rejected(
                num_sampled, seq_lens, logit_starts, batch.states, batch.prefill_lens
            )
            return batch.input_ids, logits_indices, expanded, counts

        return step

    check_against_vllm(scenario, num_reqs=12)


@pytest.mark.parametrize("max_drafts", [0, 3])
@pytest.mark.parametrize("is_last_stage", [True, False])
def test_post_update(max_drafts, is_last_stage):
    def scenario(draws, num_reqs, classes):
        batch = make_batch(draws, num_reqs)
        # State 0 is live, so a skipped row that is clamped onto it would show.
        states = draws.distinct(num_reqs, num_reqs)
        states[(states > 0) & (draws.ints(0, 3, num_reqs) == 0)] = -1
        num_sampled = draws.ints(0, max_drafts + 2, num_reqs)
        sampled = draws.ints(0, 3, num_reqs, max_drafts + 1, dtype=torch.int64)
        sampled[torch.arange(max_drafts + 1) >= num_sampled.unsqueeze(1)] = -1
        last_sampled = draws.ints(200, 300, MAX_REQS, 1, dtype=torch.int64)
        bins, total_lens = draws.ints(0, 3, MAX_REQS, VOCAB), draws.ints(1, 40, MAX_REQS)
        drafts = draws.ints(0, VOCAB, num_reqs, max_drafts, dtype=torch.int64)
        stored_drafts = draws.ints(0, VOCAB, MAX_REQS, max_drafts, dtype=torch.int64)
        num_rejected = draws.ints(0, max_drafts + 1, num_reqs)

        def step():
            if not is_last_stage:
                input_batch.post_update_num_computed_tokens(
                    batch.states, batch.computed, batch.starts
                )
            input_batch.post_update(
                states,
                batch.computed,
                last_sampled,
                bins if is_last_stage else None,
                sampled,
                num_sampled,
                num_rejected,
                batch.starts if is_last_stage else None,
                batch.all_token_ids,
                total_lens,
                *((drafts, stored_drafts) if max_drafts and not is_last_stage else ()),
            )
            written = last_sampled, bins, total_lens, stored_drafts
            return batch.computed, batch.all_token_ids, written

        return step

    check_against_vllm(scenario, num_reqs=10)


def test_a_step_that_is_promised_to_be_plain_decode():
    def scenario(draws, num_reqs, classes):
        batch = make_batch(draws, num_reqs)
        batch.starts = starts_of(torch.ones(num_reqs, dtype=torch.int32))
        batch.computed += batch.prefill_lens
        states, starts, total_lens = batch.states, batch.starts, batch.computed + 1
        last_sampled = draws.ints(200, 300, MAX_REQS, 1, dtype=torch.int64)
        sampled = draws.ints(0, VOCAB, num_reqs, 1, dtype=torch.int64)
        bins, no_drafts = draws.ints(0, 3, MAX_REQS, VOCAB), last_sampled[:, :0]
        lengths = (batch.seq_lens, batch.prefill_lens)

        @shortcuts.plain_decode(True)
        def step():
            prepare_positions(batch)
            logits_indices = input_batch.combine_sampled_and_draft_tokens(
                batch.input_ids, states, last_sampled, starts, *lengths, no_drafts, starts, num_reqs
            )
            counts = input_batch.get_num_sampled_and_rejected(
                starts.diff(), batch.seq_lens, starts, states, batch.prefill_lens
            )
            written = (batch.computed, last_sampled, bins)
            tokens = (batch.all_token_ids, total_lens)
            input_batch.post_update(states, *written, sampled, *counts, starts, *tokens)
            inputs = (batch.input_ids, batch.positions, batch.seq_lens, logits_indices)
            return inputs, counts, written, tokens

        return step

    check_against_vllm(scenario)


def test_a_request_at_the_length_limit_stays_inside_its_row():
    all_token_ids = torch.tensor([[1, 2, 3], [4, 5, 6]], dtype=torch.int32)
    states, starts = torch.tensor([1]), torch.tensor([0, 3], dtype=torch.int32)
    computed, one = torch.zeros(2, dtype=torch.int32), torch.ones(1, dtype=torch.int32)
    last_sampled = torch.zeros(2, 1, dtype=torch.int64)
    total_lens = torch.tensor([3, 3], dtype=torch.int32)
    with torch_forms():
        targets = get_prompt_logprobs_token_ids(3, starts, states, computed, all_token_ids)
        input_batch.post_update(
            states,
            computed,
            last_sampled,
            None,
            torch.tensor([[9]]),
            one,
            one - 1,
            starts,
            all_token_ids,
            total_lens,
        )
    assert targets[:2].tolist() == [5, 6]
    assert all_token_ids.tolist() == [[1, 2, 3], [4, 5, 6]]
    assert last_sampled.tolist() == [[0], [9]]


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32])
def test_staged_writes(dtype):
    def scenario(draws, num_reqs, classes):
        table = StagedWriteTensor((MAX_REQS, 1200), dtype, CPU)
        vector = StagedWriteTensor(MAX_REQS, dtype, CPU)
        for row in draws.distinct(MAX_REQS, num_reqs).tolist():
            values = draws.ints(1, 99, int(draws.ints(1, 1100)), dtype=dtype)
            table.stage_write(row, row, values.tolist() if row % 2 else values.numpy())
            vector.stage_write_elem(row, row + 1)
        # Growing a staging buffer takes a NumPy view of host memory, which the step may not do.
        for tensor in (table, vector):
            for _ in range(tensor.max_concurrency):
                tensor.write_contents.copy_to_uva(np.zeros(MAX_REQS * 1100))

        def step():
            table.apply_write()
            vector.apply_write()
            return table.gpu, vector.gpu

        return step

    check_against_vllm(scenario)


@pytest.mark.parametrize(("size", "rank", "interleave"), [(2, 0, 1), (2, 1, 1), (4, 2, 3)])
def test_dcp_local_seq_lens(size, rank, interleave):
    def scenario(draws, num_reqs, classes):
        local, seq_lens = draws.ints(1, 9, MAX_REQS), draws.ints(0, 40, MAX_REQS)
        return lambda: prepare_dcp_local_seq_lens(local, seq_lens, num_reqs, size, rank, interleave)

    check_against_vllm(scenario, num_reqs=20)


def test_mrope_positions():
    def scenario(draws, num_reqs, classes):
        batch = make_batch(draws, num_reqs)
        rope = RopeState(3, MAX_REQS, MAX_TOKENS, MAX_LEN, CPU)
        rope.prefill_positions.gpu.copy_(draws.ints(0, 999, 3 * MAX_REQS, MAX_LEN))
        rope.prefill_delta.gpu.copy_(draws.ints(-5, 5, MAX_REQS))

        def step():
            prepare_positions(batch)
            rope.prepare_positions(batch.states, batch.starts, batch.prefill_lens, batch.positions)
            return rope.positions

        return step

    check_against_vllm(scenario)


@pytest.mark.parametrize("mixes_in_token_ids", [False, True])
def test_prompt_embeds(mixes_in_token_ids):
    def scenario(draws, num_reqs, classes):
        batch, hidden_size = make_batch(draws, num_reqs), 8
        embeds = classes.prompt_embeds(MAX_REQS, hidden_size, torch.float32, CPU)
        req_ids = [str(state) for state in batch.states.tolist()]
        for state in batch.states.tolist():
            length = int(batch.prefill_lens[state])
            is_token = draws.ints(0, 2, length).bool().tolist()
            request = SimpleNamespace(
                req_id=str(state),
                prompt_embeds=draws.logits(length, hidden_size) if state % 4 else None,
                prompt_is_token_ids=is_token if mixes_in_token_ids else None,
            )
            embeds.add_request(state, request)
        embeds.apply_staged_writes()
        computed_prefill = batch.computed.minimum(batch.prefill_lens)[batch.states]
        scheduled = SimpleNamespace(
            req_ids=req_ids,
            num_reqs=num_reqs,
            idx_mapping=batch.states,
            query_start_loc=batch.starts,
            query_start_loc_np=batch.starts.numpy(),
            num_scheduled_tokens=batch.query_lens.numpy(),
            num_computed_prefill_tokens_np=computed_prefill.numpy(),
        )
        inputs_embeds = draws.logits(MAX_TOKENS, hidden_size)

        def step():
            embeds.apply(scheduled, batch.computed, inputs_embeds)
            return inputs_embeds

        return step

    check_against_vllm(scenario, num_reqs=10)
