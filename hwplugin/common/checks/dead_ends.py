"""Ends a request with a client error once its own options forbid every token.

The sampler then returns an arbitrary token. Whether a request gets there can depend on what it has
generated, so the front end cannot know. The scheduler already holds each token on the host, so
judging it there costs no device sync and works with every sampler.
"""

from collections.abc import Sequence
from typing import NamedTuple

from vllm.outputs import RequestError
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

# The registry imports this module before it replaces the method.
_vllms_update = Scheduler.update_from_output
# vLLM answers an error with this code with HTTP 400.
CLIENT_ERROR = "validation_error"
CONSTRAINTS = ("allowed_token_ids", "bad_words", "min_tokens", "structured_outputs")
# We cannot see what a grammar allows, and it would also reject a token from faulty logits.
OTHER_CAUSE = " If they do allow a token here, the server is at fault: see its log."


class _Step(NamedTuple):
    request: Request
    new_tokens: list[int]


def update_from_output(
    self: Scheduler, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
) -> dict[int, EngineCoreOutputs]:
    # Found now, since vLLM forgets a request as soon as it ends.
    constrained = _constrained_requests(self, model_runner_output)
    stuck = [name for name, step in constrained.items() if _reaches_dead_end(*step)]
    # Like an abort, which vLLM also handles just before this call, and whose tokens it drops.
    ended = self.finish_requests(stuck, RequestStatus.FINISHED_ERROR) if stuck else []
    by_client = _vllms_update(self, scheduler_output, model_runner_output)
    if not constrained:
        return by_client
    for outputs in by_client.values():
        for output in outputs.outputs:
            # Only a grammar's rejection of the sampled token gives an error that has tokens.
            is_rejected = output.finish_reason is FinishReason.ERROR and output.new_token_ids
            if is_rejected and (step := constrained.get(output.request_id)):
                output.error = _error(step.request.sampling_params, OTHER_CAUSE)
    for request in ended:
        output = EngineCoreOutput(
            request_id=request.request_id,
            new_token_ids=[],
            finish_reason=FinishReason.ERROR,
            events=request.take_events(),
            trace_headers=request.trace_headers,
            error=_error(request.sampling_params),
        )
        outputs = by_client.setdefault(request.client_index, EngineCoreOutputs())
        outputs.outputs = [*outputs.outputs, output]
    return by_client


def is_dead_end(params: SamplingParams, earlier: Sequence[int], token: int) -> bool:
    """Whether `token` came after the output `earlier` only because nothing else was allowed."""
    allowed = params.allowed_token_ids
    banned = _banned_after(params, earlier)
    if token not in banned and (not allowed or token in allowed):
        return False
    if params.structured_outputs is not None:
        # We cannot see what the grammar allows, but only a thinking budget overrules the options.
        return params.thinking_token_budget is None
    return bool(allowed) and banned.issuperset(allowed)


def _banned_after(params: SamplingParams, earlier: Sequence[int]) -> set[int]:
    banned = {
        last
        for *start, last in params.bad_words_token_ids or ()
        if not start or list(earlier[-len(start) :]) == start
    }
    # A grammar that allows nothing but stopping wins over min_tokens.
    if len(earlier) < params.min_tokens and params.structured_outputs is None:
        banned |= params.all_stop_token_ids
    return banned


def _constrained_requests(scheduler: Scheduler, output: ModelRunnerOutput) -> dict[str, _Step]:
    """Bad words and stop tokens alone are too few to ban a whole vocabulary."""
    steps = {}
    # A step that samples nothing has no rows at all.
    for request_id, tokens in zip(output.req_ids, output.sampled_token_ids or (), strict=False):
        request = scheduler.requests.get(request_id)
        if request is None or (params := request.sampling_params) is None:
            continue
        if params.allowed_token_ids or params.structured_outputs is not None:
            steps[request_id] = _Step(request, tokens)
    return steps


def _reaches_dead_end(request: Request, tokens: Sequence[int]) -> bool:
    """Speculation gives several tokens at once, and those after the answer's end do not count."""
    params = request.sampling_params
    if not (params.allowed_token_ids or params.bad_words_token_ids):
        return False  # vLLM itself finds the dead ends of a grammar
    # The options look no further back than this, and copying a long output each step would cost.
    reach = max(params.min_tokens, 1, *map(len, params.bad_words_token_ids or ()))
    earlier = list(request.output_token_ids[-reach:])
    for token in tokens[: request.max_tokens - request.num_output_tokens]:
        if is_dead_end(params, earlier, token):
            return True
        if token == params.eos_token_id or token in params.stop_token_ids_set:
            break
        earlier.append(token)
    return False


def _error(params: SamplingParams, doubt: str = "") -> RequestError:
    options = " and ".join(option for option in CONSTRAINTS if getattr(params, option))
    return RequestError(
        CLIENT_ERROR,
        f"No token can come next under this request's {options}. Relax its constraints.{doubt}",
    )
