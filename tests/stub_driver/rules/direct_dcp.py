"""vLLM's exchanges through symmetric memory under DCP, in `_C`."""

import torch

from tests.stub_driver.rules.checks import (
    ANY,
    FLOATS,
    FP8,
    HALVES,
    VECTOR_BYTES,
    aligned,
    exactly,
    require,
    shaped,
    typed,
)

PACKED_HEADS = "must have packed heads and an aligned token stride"


def _check_group(world_size, rank, machine):
    require(machine.has_peer_access, "it writes to its peers' memory")
    require(world_size > 1 and 0 <= rank < world_size, f"there is no rank {rank} of {world_size}")


def _check_packed_heads(name, x):
    shaped((ANY, ANY, ANY), **{name: x})
    (_, heads, dim), (token_stride, head_stride, value_stride) = x.shape, x.stride()
    is_packed = value_stride == 1 and head_stride == dim and token_stride >= heads * dim
    is_aligned = token_stride * x.element_size() % VECTOR_BYTES == 0
    found = f"shape {tuple(x.shape)}, strides {x.stride()}"
    require(is_packed and is_aligned, f"{name} {PACKED_HEADS}, but has {found}")


def direct_dcp_a2a_lse_reduce(
    partial_output,
    partial_lse,
    seq_lens,
    query_start_loc,
    peer_output_ptrs,
    peer_lse_ptrs,
    peer_signal_ptrs,
    received_output,
    received_lse,
    received_signal,
    combined_output,
    world_size,
    rank,
    max_num_tokens,
    machine,
):
    _check_group(world_size, rank, machine)
    typed(HALVES, partial_output=partial_output)
    _check_packed_heads("partial_output", partial_output)
    tokens, heads, dim = partial_output.shape
    require(0 < tokens <= max_num_tokens, f"{tokens} tokens exceed the room for {max_num_tokens}")
    require(heads % world_size == 0, "the ranks must divide the heads")
    require(dim * partial_output.element_size() % VECTOR_BYTES == 0, "a head must fill its stores")
    typed(FLOATS, partial_lse=partial_lse)
    shaped((tokens, heads), partial_lse=partial_lse)
    own_shape = (tokens, heads // world_size, dim)
    exactly(partial_output.dtype, own_shape, combined_output=combined_output)
    typed(partial_output.dtype, received_output=received_output)
    typed(torch.float32, received_lse=received_lse)
    typed(torch.int32, received_signal=received_signal)
    typed(torch.int64, outputs=peer_output_ptrs, lses=peer_lse_ptrs, signals=peer_signal_ptrs)
    require((seq_lens is None) == (query_start_loc is None), "seq_lens goes with query_start_loc")
    if seq_lens is not None:
        exactly(torch.int32, (ANY,), seq_lens=seq_lens)
        exactly(torch.int32, (len(seq_lens) + 1,), query_start_loc=query_start_loc)
        require(len(seq_lens), "there must be a request")


def direct_dcp_q_gather(
    local_query,
    final_query,
    world_size,
    rank,
    max_num_tokens,
    padded_num_heads,
    query_mc_ptr,
    signal_mc_ptr,
    machine,
):
    _check_group(world_size, rank, machine)
    require(query_mc_ptr and signal_mc_ptr, "it needs multicast")
    _check_packed_heads("local_query", local_query)
    aligned(local_query=local_query, final_query=final_query)
    tokens, heads, dim = local_query.shape
    require(0 < tokens <= max_num_tokens, f"{tokens} tokens exceed the room for {max_num_tokens}")
    require(padded_num_heads >= heads * world_size, "the padding must cover the group's heads")
    typed(local_query.dtype, final_query=final_query)
    shaped((tokens, heads * world_size, dim), final_query=final_query)
    _check_packed_heads("final_query", final_query)


def direct_dcp_kv_gather(
    local_kv,
    received_kv,
    gathered_kv,
    world_size,
    rank,
    max_gathered_tokens,
    kv_mc_ptr,
    signal_mc_ptr,
    machine,
):
    _check_group(world_size, rank, machine)
    require(kv_mc_ptr and signal_mc_ptr, "it needs multicast")
    exactly((*HALVES, FP8), (ANY, ANY), local_kv=local_kv)
    tokens, dim = local_kv.shape
    require(0 < tokens * world_size <= max_gathered_tokens, "the tokens exceed the buffer")
    exactly(local_kv.dtype, (ANY, max_gathered_tokens, dim), received_kv=received_kv)
    exactly(local_kv.dtype, (tokens * world_size, dim), gathered_kv=gathered_kv)
    aligned(local_kv=local_kv, gathered_kv=gathered_kv)
