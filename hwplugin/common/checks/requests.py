"""Request limits that vLLM meets too late, where breaking one stops the engine or gives a 500."""

from typing import TYPE_CHECKING

import msgspec
from vllm.exceptions import VLLMValidationError

if TYPE_CHECKING:
    from vllm import PoolingParams, SamplingParams

# The sizes of the sampler's buffers. They are repeated here to keep the worker's modules out of
# the front end, and a contract test holds them equal.
MAX_ALLOWED_TOKEN_IDS = 1024
MAX_LOGIT_BIAS_TOKENS = 1024
MAX_STOP_TOKEN_IDS = 128
# vLLM adds the model's own end tokens to the stop tokens after this check.
ROOM_FOR_END_TOKENS = 16
SEEDS = range(-(2**63), 2**63)


def refuse_oversized_options(params: "SamplingParams | PoolingParams") -> None:
    _refuse_what_cannot_be_sent(params)
    # Each of the n answers takes the next seed.
    seed = getattr(params, "seed", None)
    if seed is not None and not SEEDS.start <= seed <= SEEDS.stop - params.n:
        raise VLLMValidationError(
            "seed and seed + n - 1 must fit in a signed 64-bit integer. Send a smaller seed.",
            parameter="seed",
        )
    limits = {"allowed_token_ids": MAX_ALLOWED_TOKEN_IDS, "logit_bias": MAX_LOGIT_BIAS_TOKENS}
    if getattr(params, "min_tokens", 0):
        limits["stop_token_ids"] = MAX_STOP_TOKEN_IDS - ROOM_FOR_END_TOKENS
    for option, limit in limits.items():
        count = len(getattr(params, option, None) or ())
        if count > limit:
            raise VLLMValidationError(
                f"{option} has {count} entries, which is too many for this request. "
                f"Send at most {limit}.",
                parameter=option,
            )


def _refuse_what_cannot_be_sent(params: msgspec.Struct) -> None:
    """JSON has integers of any size and broken text, but the link to the engine has neither."""
    if _can_be_sent(params):
        return
    for option, value in msgspec.structs.asdict(params).items():
        if not _can_be_sent(value):
            raise VLLMValidationError(
                f"{option} holds an integer that does not fit in 64 bits, or text that is not "
                "valid Unicode. Send another value.",
                parameter=option,
            )


def _can_be_sent(value: object) -> bool:
    try:
        # vLLM has encoders of its own for the types that msgspec lacks, such as arrays.
        msgspec.msgpack.encode(value, enc_hook=lambda _: None)
    except (OverflowError, UnicodeEncodeError):
        return False
    return True
