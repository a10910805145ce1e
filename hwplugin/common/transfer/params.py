"""What a request's `kv_transfer_params` must be. vLLM trusts them, and a bad one ends it."""

import math
from collections.abc import Callable, Mapping
from types import MappingProxyType

from hwplugin.topology.serving.layout import MAX_DEVICES

REMEDY = (
    'Ask the prefill engine for one token with {"do_remote_decode": true}. Send the decode engine '
    "the same prompt, and the kv_transfer_params of that answer."
)
MOST = 2**31 - 1
LAST_PORT = 65535


def _whole(lowest: int, highest: int) -> Callable[[object], bool]:
    return lambda value: type(value) is int and lowest <= value <= highest


def _is_name(value: object) -> bool:
    return isinstance(value, str) and bool(value)


def _is_time(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _is_block_table(groups: object) -> bool:
    is_id = _whole(0, MOST)
    return (
        isinstance(groups, list | tuple)
        and bool(groups)
        and all(isinstance(ids, list) and ids and all(map(is_id, ids)) for ids in groups)
    )


_REQUIRED: Mapping[str, Callable[[object], bool]] = MappingProxyType(
    {
        "remote_block_ids": _is_block_table,
        "remote_engine_id": _is_name,
        "remote_request_id": _is_name,
        "remote_host": _is_name,
        "remote_port": _whole(1, LAST_PORT),
    }
)
_OPTIONAL: Mapping[str, Callable[[object], bool]] = MappingProxyType(
    {
        **dict.fromkeys(("tp_size", "dcp_size", "pp_size"), _whole(1, MAX_DEVICES)),
        "remote_num_tokens": _whole(0, MOST),
        "remote_prefill_cached_tokens": _whole(0, MOST),
        "remote_lease_extension": _whole(0, MOST),
        "remote_blocks_expiry_time": _is_time,
    }
)


def objection(params: object, prompt_tokens: int | None = None) -> str | None:
    """Why no transfer can follow from them, if none can."""
    if params is None:
        return None
    if not isinstance(params, Mapping):
        return "kv_transfer_params is not an object."
    # Images move a prompt's later positions back. Further than that is outside the rope's table.
    delta = params.get("mrope_position_delta")
    if prompt_tokens is not None and delta is not None and not _whole(-prompt_tokens, 0)(delta):
        return "kv_transfer_params has a bad mrope_position_delta."
    if params.get("do_remote_decode"):
        if params.get("do_remote_prefill") or params.get("remote_block_ids"):
            return "kv_transfer_params asks one engine both to fetch blocks and to hand them on."
        return None
    if not params.get("do_remote_prefill"):
        return None
    given = {key: is_good for key, is_good in _OPTIONAL.items() if params.get(key) is not None}
    for key, is_good in {**_REQUIRED, **given}.items():
        if not is_good(params.get(key)):
            return f"kv_transfer_params has {'a bad' if key in params else 'no'} {key}."
    # vLLM pairs the blocks from the last one back, so it would fetch the wrong ones.
    computed = params.get("remote_num_tokens") or 0
    if prompt_tokens is not None and computed > prompt_tokens:
        return f"The prefill engine holds {computed} tokens, and this prompt has {prompt_tokens}."
    return None
