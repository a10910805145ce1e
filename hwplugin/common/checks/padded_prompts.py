"""Keeps draft slots out of a prompt's log-probabilities."""

from collections.abc import Callable

import numpy as np
from torch import Tensor
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.prompt_logprob import PromptLogprobsWorker


class UnpaddedPromptLogprobs(PromptLogprobsWorker):
    """The scheduler pads a prompt's lone token with draft slots, to look like a decode step."""

    def compute_prompt_logprobs(
        self,
        logits_fn: Callable[[Tensor], Tensor],
        hidden_states: Tensor,
        input_batch: InputBatch,
        all_token_ids: Tensor,
        num_computed_tokens: Tensor,
        prompt_lens: np.ndarray,
    ) -> dict[str, LogprobsTensors]:
        scored = super().compute_prompt_logprobs(
            logits_fn, hidden_states, input_batch, all_token_ids, num_computed_tokens, prompt_lens
        )
        if not scored:
            return scored
        # All of these are numpy arrays on the host, so nothing here waits for the device.
        step_tokens = np.diff(input_batch.query_start_loc_np[: input_batch.num_reqs + 1])
        step_ends = input_batch.num_computed_prefill_tokens_np + step_tokens
        paddings = step_ends - prompt_lens[input_batch.idx_mapping_np]
        for request, padding in zip(input_batch.req_ids, paddings, strict=True):
            if padding > 0 and request in scored:
                padded = scored.pop(request)
                if (rows := len(padded.logprobs) - int(padding)) > 0:
                    scored[request] = LogprobsTensors(
                        padded.logprob_token_ids[:rows],
                        padded.logprobs[:rows],
                        padded.selected_token_ranks[:rows],
                    )
        return scored
