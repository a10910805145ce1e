"""Drafting and verifying, against vLLM's own kernels."""

from types import SimpleNamespace

import pytest
import torch
from vllm.v1.worker.gpu.spec_decode import rejection_sampler
from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator
from vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils import rejection_sample
from vllm.v1.worker.gpu.spec_decode.target_dependent_ar import speculator

from hwplugin.portable.runner_kernels.speculation.drafting import PortableNgramSpeculator
from hwplugin.portable.runner_kernels.speculation.verifying import accept
from tests.ut.runner_kernels.harness import STOCK, check_against_vllm, starts_of

STATES, TOKENS, DRAFTS, CONTEXT = 32, 256, 3, 60


def buffers(draws):
    return SimpleNamespace(
        input_ids=draws.ints(0, 99, TOKENS),
        positions=draws.ints(0, CONTEXT, TOKENS, dtype=torch.int64),
        query_start_loc=draws.ints(0, 99, STATES + 1),
        seq_lens=draws.ints(CONTEXT - 3, CONTEXT + 1, STATES),
    )


def first_inputs(draws, count, classes):
    lengths, ours, batch = draws.ints(1, 9, count), buffers(draws), buffers(draws)
    batch.num_reqs, batch.idx_mapping = count, draws.distinct(STATES, count).int()
    batch.query_start_loc = starts_of(lengths)
    rejected = torch.minimum(draws.ints(0, DRAFTS + 1, count), lengths - 1)
    lasts, step = draws.ints(0, 99, STATES, dtype=torch.int64), torch.tensor(2)
    given = (
        draws.ints(0, 2, count),
        rejected,
        draws.ints(0, 99, STATES, 1, dtype=torch.int64),
        draws.ints(0, 99, 1, STATES),
    )

    def run():
        speculator.prepare_prefill_inputs(lasts, step, ours, batch, *given, STATES)
        return lasts, step, vars(ours)

    return run


def later_inputs(draws, count, classes):
    ours, target = buffers(draws), buffers(draws)
    drafts = draws.ints(0, 99, STATES, DRAFTS, dtype=torch.int64)
    sources, rejected = draws.ints(0, 99, STATES, dtype=torch.int64), draws.ints(0, 3, count)
    hidden, new_hidden = draws.logits(TOKENS, 8), draws.logits(count + 2, 8)
    new, step = draws.ints(0, 99, count, dtype=torch.int64), draws.ints(1, DRAFTS, 1)[0].long()
    owner = SimpleNamespace(
        draft_tokens=drafts,
        input_buffers=ours,
        sample_src_positions=sources,
        max_model_len=CONTEXT,
        max_num_reqs=STATES,
        advance_draft_positions=True,
    )
    limit = torch.tensor(CONTEXT, dtype=torch.int32)

    def run():
        prepare = speculator.TargetDependentARSpeculator._prepare_decode_inputs
        prepare(owner, target, rejected, count, False, None)
        speculator.update_draft_inputs(
            new, step, new_hidden, drafts, hidden, ours, sources, count, limit, DRAFTS
        )
        return drafts, hidden, sources, vars(ours)

    return run


def ngram_drafts(draws, count, classes):
    lengths = draws.ints(1, CONTEXT + 1, STATES)
    states = SimpleNamespace(
        all_token_ids=SimpleNamespace(gpu=draws.ints(0, 4, STATES, CONTEXT)),
        total_len=SimpleNamespace(gpu=lengths),
    )
    config = SimpleNamespace(
        speculative_config=SimpleNamespace(
            prompt_lookup_min=2, prompt_lookup_max=4, num_speculative_tokens=DRAFTS
        ),
        scheduler_config=SimpleNamespace(max_num_seqs=STATES),
        model_config=SimpleNamespace(max_model_len=CONTEXT),
    )
    kind = NgramGPUSpeculator if classes is STOCK else PortableNgramSpeculator
    drafter, requests = kind(config, torch.device("cpu"), states), draws.distinct(STATES, count)
    bounds = (lengths[requests] - 1).numpy()  # it is on the host, and may be read
    batch = SimpleNamespace(num_reqs=count, idx_mapping=requests, seq_lens_cpu_upper_bound=bounds)
    sampled, last = draws.ints(0, 4, count), draws.ints(90, 99, STATES, 1, dtype=torch.int64)
    return lambda: drafter.propose(batch, *[None] * 4, sampled, None, last, *[None] * 3)


def greedy_verdicts(draws, count, classes):
    sizes = draws.ints(1, DRAFTS + 2, count)
    starts, requests = starts_of(sizes), draws.distinct(STATES, count).int()
    rows = int(starts[-1])
    states = requests.repeat_interleave(sizes)
    offsets = (torch.arange(rows) - starts[:-1].repeat_interleave(sizes)).int()
    logits, given = draws.logits(rows, 2), buffers(draws)
    given.input_ids %= 2
    prefills, places = draws.ints(0, 20, STATES), draws.distinct(TOKENS, rows)

    def run():
        inputs, positions = rejection_sampler.gather_draft_sampled(
            given.input_ids, given.positions, places, states, offsets, prefills
        )
        if classes is STOCK:
            greedy = (torch.zeros(STATES), torch.zeros(STATES, dtype=torch.int64))
            sampled, kept = rejection_sample(
                logits, None, inputs, starts, positions, requests, states, offsets, *greedy, DRAFTS
            )
        else:
            sampled, kept = accept(logits.argmax(1), inputs, starts, DRAFTS)
        flat = torch.zeros(rows, dtype=torch.int64)
        flatten = rejection_sampler._flatten_sampled_kernel[(count,)]
        flatten(flat, sampled, sampled.stride(0), kept, starts)
        return inputs, positions, kept, flat

    return run


@pytest.mark.parametrize("scenario", [first_inputs, later_inputs, ngram_drafts, greedy_verdicts])
def test_against_vllm(scenario):
    check_against_vllm(scenario)
