"""The start-up check of graphs: two decode steps of different lengths, replayed and then eager."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor
from vllm import SamplingParams
from vllm.distributed import get_world_group
from vllm.v1.core.sched.output import CachedRequestData, NewRequestData, SchedulerOutput
from vllm.v1.worker.gpu.warmup import _warmup_block_counter
from vllm.v1.worker.gpu_worker import Worker

from hwplugin.backends.ascend.speedups import trial
from hwplugin.common.ranks import agreement
from hwplugin.errors import UnsupportedError

# Of the requests in each step, taken in turn. In a short prompt, one stale length changes much.
PROMPT_LENGTHS = ((2, 5), (7, 3))
FIRST_TOKEN = 100  # most vocabularies begin with special ones


def gap_to_eager(worker: Worker) -> float | None:
    """The eager steps fill the graph's size, so that they get its shapes and its roundings."""
    runner = worker.model_runner
    # A stage whose attention runs in torch has none, and must take the same steps as the others.
    sizes = max(agreement.gather(list(runner.cudagraph_manager.graphs), get_world_group()), key=len)
    widest = max(size.uniform_token_count for size in sizes)
    counts = sorted({size.num_reqs for size in sizes if size.uniform_token_count == widest})
    # The second replay lacks one request, if some graph is then padded.
    padded = [count for count in counts if count > 1 and count - 1 not in counts]
    requests = padded[0] if padded else counts[-1]
    full = [list(itertools.islice(itertools.cycle(x), requests)) for x in PROMPT_LENGTHS]

    def decode_all(steps: list[list[int]]) -> list[Tensor]:
        outputs = [_decode(worker, lengths, drafts=widest - 1) for lengths in steps]
        return [output for output in outputs if output is not None]

    with runner.eplb.suppress():
        replayed = decode_all([full[0], full[1][:-1]] if padded else full)
        with runner.eagerly():
            eager = decode_all(full)
    expected = [whole[: len(part)] for part, whole in zip(replayed, eager, strict=True)]
    return trial.gap(replayed, expected) if eager else None


def _decode(worker: Worker, lengths: list[int], drafts: int) -> Tensor | None:
    """The last stage's hidden states."""
    names = [f"hwplugin-check-{index}" for index in range(len(lengths))]
    try:
        return _prompts_and_one_step(worker, names, lengths, drafts)
    finally:
        end = SchedulerOutput.make_empty()
        end.finished_req_ids = set(names)
        worker.execute_model(end)


def _prompts_and_one_step(
    worker: Worker, names: list[str], lengths: list[int], drafts: int
) -> Tensor | None:
    """A prompt's last token runs as a decode, so no token is drawn."""
    runner = worker.model_runner
    blocks = itertools.count(1)  # after the null block
    for name, length in zip(names, lengths, strict=True):
        prompt = SchedulerOutput.make_empty()
        prompt.scheduled_new_reqs = [_request(worker, name, length, drafts, blocks)]
        _run(worker, prompt, {name: length - 1}, drafts)

    decode = SchedulerOutput.make_empty()
    decode.scheduled_cached_reqs = cached = CachedRequestData.make_empty()
    cached.req_ids = names
    cached.num_computed_tokens = [length - 1 for length in lengths]
    cached.num_output_tokens = [0] * len(names)
    cached.new_block_ids = [None] * len(names)
    if drafts:
        decode.scheduled_spec_decode_tokens = {name: [0] * drafts for name in names}
        runner.req_states.draft_tokens.fill_(FIRST_TOKEN % runner.vocab_size)
    return _run(worker, decode, dict.fromkeys(names, 1 + drafts), drafts)


def _request(
    worker: Worker, name: str, length: int, drafts: int, blocks: Iterator[int]
) -> NewRequestData:
    runner = worker.model_runner
    cache, count_blocks = runner.kv_cache_config, _warmup_block_counter(runner)
    block_ids = tuple(
        list(itertools.islice(blocks, count_blocks(length + drafts, group)))
        for group in cache.kv_cache_groups
    )
    is_too_long = length + drafts >= runner.max_model_len or length > runner.max_num_tokens
    if is_too_long or max(itertools.chain(*block_ids)) >= cache.num_blocks:
        raise UnsupportedError("The context or the cache is too small for its requests.", "")
    tokens = [(FIRST_TOKEN + length * place) % runner.vocab_size for place in range(length)]
    return NewRequestData(
        req_id=name,
        prompt_token_ids=tokens,
        mm_features=[],
        sampling_params=SamplingParams(temperature=0, max_tokens=1 + drafts),
        pooling_params=None,
        block_ids=block_ids,
        num_computed_tokens=0,
        lora_request=None,
        prefill_token_ids=tokens,
    )


def _run(
    worker: Worker, step: SchedulerOutput, tokens: dict[str, int], drafts: int
) -> Tensor | None:
    step.num_scheduled_tokens = tokens
    step.total_num_scheduled_tokens = sum(tokens.values())
    step.num_spec_tokens_to_schedule = drafts
    worker.execute_model(step)
    hidden = worker.model_runner.execute_model_state.hidden_states
    hidden = None if hidden is None else hidden[: step.total_num_scheduled_tokens].cpu()
    worker.sample_tokens(None)
    torch.accelerator.synchronize()  # the next step writes over this one's pinned inputs
    return hidden
