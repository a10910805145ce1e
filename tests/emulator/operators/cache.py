"""Writes to the paged KV cache."""

import torch

from tests.emulator.operators.registry import reference
from tests.emulator.operators.rules import (
    FLOATS,
    emulated,
    require,
    require_contiguous,
    require_dtype,
    require_shape,
)

PARAMETERS = "page, Parameters"
CONSTRAINTS = "page, Constraints"
# The pages allow no negative slot. The kernels skip one, and vLLM pads with this value.
PADDING_SLOT = -1


def written_slots(slot_mapping, capacity, source):
    """Returns which tokens are not padding, and their slots."""
    written = slot_mapping != PADDING_SLOT
    slots = slot_mapping[written].long()
    require(((slots >= 0) & (slots < capacity)).all(), "a slot lies outside the cache", source)
    require(len(slots.unique()) == len(slots), "slots must not repeat", source)
    return written, slots


@reference("npu_scatter_pa_kv_cache", writes=("key_cache",))
def scatter_pa_kv_cache(key, value, key_cache, value_cache, slot_mapping, cache_mode):
    emulated(cache_mode in (None, "Norm"), f"cache_mode {cache_mode}, which is an NZ layout")
    emulated(key.dim() != 4, "the compressed form of npu_scatter_pa_kv_cache")
    others = {"value": value, "key_cache": key_cache, "value_cache": value_cache}
    require_dtype((*FLOATS, torch.int8, torch.uint8, torch.int16, torch.int32), PARAMETERS, key=key)
    require_dtype((key.dtype,), CONSTRAINTS, **others)
    require_dtype((torch.int32, torch.int64), PARAMETERS, slot_mapping=slot_mapping)
    require_contiguous(CONSTRAINTS, key=key, slot_mapping=slot_mapping, **others)
    require(key.dim() == value.dim() == 3, "key and value must have 3 axes", PARAMETERS)
    require(key_cache.dim() == 4, "the caches must have 4 axes", PARAMETERS)
    require_shape((*key.shape[:2], value.shape[2]), CONSTRAINTS, value=value)
    require_shape(key.shape[:1], "page, Function", slot_mapping=slot_mapping)
    pages = key_cache.shape[:2]
    require_shape((*pages, *key.shape[1:]), "page, Function", key_cache=key_cache)
    require_shape((*pages, *value.shape[1:]), "page, Function", value_cache=value_cache)

    def kernel():
        written, slots = written_slots(slot_mapping, pages.numel(), CONSTRAINTS)
        key_cache.flatten(0, 1)[slots] = key[written]
        value_cache.flatten(0, 1)[slots] = value[written]

    return kernel
