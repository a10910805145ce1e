"""A valid call of each operator, as keyword arguments on the CPU, and the means to make it."""

import itertools
import os

import pytest
import torch
from torch.utils._pytree import tree_map_only

V1, V2 = "npu_fused_infer_attention_score", "npu_fused_infer_attention_score_v2"
BLOCK = 128
_V2_NAMES = {
    "actual_seq_lengths": "actual_seq_qlen",
    "actual_seq_lengths_kv": "actual_seq_kvlen",
    "num_heads": "num_query_heads",
    "scale": "softmax_scale",
    "softmax_lse_flag": "return_softmax_lse",
}


def rand(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def int8(*shape):
    return torch.randint(-127, 128, shape, dtype=torch.int8)


def on_device(arguments):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to("npu"), arguments)


def call(name, *positional, **arguments):
    if name == V2:
        arguments = as_v2(arguments)
    result = getattr(torch.ops.npu, name)(*on_device(positional), **on_device(arguments))
    return tree_map_only(torch.Tensor, lambda tensor: tensor.cpu(), result)


def as_v2(arguments):
    return {_V2_NAMES.get(key, key): value for key, value in arguments.items()}


def causal(size=2048):
    return {"sparse_mode": 3, "atten_mask": torch.ones(size, size, dtype=torch.int8).triu(1)}


def _attention(heads, kv_heads, queries, keys):
    return {
        "num_heads": heads,
        "num_key_value_heads": kv_heads,
        "scale": 0.07,
        "input_layout": "TND",
        "actual_seq_lengths": list(itertools.accumulate(queries)),
        "actual_seq_lengths_kv": list(keys),
    }


def _pages(requests, block):
    table = torch.randperm(2 * requests, dtype=torch.int32).view(requests, 2)
    return {"block_table": table, "block_size": block}


def gqa(queries=(3, 1), keys=(130, 7), size=128, block=BLOCK, dtype=torch.bfloat16):
    cache = (2 * len(keys), block, 2 * size)
    return {
        "query": rand(sum(queries), 4, size, dtype=dtype),
        "key": rand(*cache, dtype=dtype),
        "value": rand(*cache, dtype=dtype),
        **_attention(4, 2, queries, keys),
        **_pages(len(keys), block),
    }


def mla_prefill(queries=(5, 3), keys=(5, 9)):
    return {
        "query": rand(sum(queries), 2, 128),
        "query_rope": rand(sum(queries), 2, 64),
        "key": rand(sum(keys), 2, 128),
        "key_rope": rand(sum(keys), 2, 64),
        "value": rand(sum(keys), 2, 128),
        **_attention(2, 2, queries, itertools.accumulate(keys)),
    }


def mla_decode(queries=(1, 1), keys=(130, 7), heads=4, latent=512, rope=64):
    cache = rand(2 * len(keys), 1, BLOCK, latent)
    return {
        "query": rand(sum(queries), heads, latent),
        "query_rope": rand(sum(queries), heads, rope),
        "key": cache,
        "value": cache,
        "key_rope": rand(*cache.shape[:3], rope),
        **_attention(heads, 1, queries, keys),
        **_pages(len(keys), BLOCK),
    }


def scatter():
    return {
        "key": rand(3, 2, 16),
        "value": rand(3, 2, 8),
        "key_cache": rand(2, BLOCK, 2, 16),
        "value_cache": rand(2, BLOCK, 2, 8),
        "slot_mapping": torch.tensor([130, -1, 5]),
        "cache_mode": "Norm",
    }


def add_rms_norm():
    return {"x1": rand(3, 32), "x2": rand(3, 32), "gamma": rand(32)}


def gating():
    return {
        "x": rand(9, 16, dtype=torch.float32),
        "bias": rand(16, dtype=torch.float32),
        "k": 3,
        "k_group": 2,
        "group_count": 4,
        "group_select_mode": 1,
        "norm_type": 1,
        "routed_scaling_factor": 2.5,
    }


def routing():
    return {
        "x": rand(3, 8),
        "expert_idx": torch.tensor([[3, 0], [1, 2], [2, 3]], dtype=torch.int32),
        "expert_num": 4,
        "expert_tokens_num_type": 1,
        "expert_tokens_num_flag": True,
    }


def unpermute():
    return {
        "permuted_tokens": rand(6, 8),
        "sorted_indices": torch.tensor([4, 0, 1, 2, 3, 5], dtype=torch.int32),
        "probs": rand(3, 2),
    }


def grouped():
    return {
        "x": [rand(6, 16)],
        "weight": [rand(3, 16, 8)],
        "group_list": torch.tensor([2, 0, 3]),
        "split_item": 2,
        "group_type": 0,
        "group_list_type": 1,
    }


def grouped_int8():
    return grouped() | {
        "x": [int8(6, 16)],
        "weight": [int8(3, 16, 8)],
        "scale": [rand(3, 8)],
        "per_token_scale": [torch.rand(6)],
        "output_dtype": torch.bfloat16,
    }


def quant_matmul():
    return {
        "x1": int8(3, 32),
        "x2": int8(32, 16),
        "scale": torch.rand(16),
        "pertoken_scale": torch.rand(3),
        "output_dtype": torch.bfloat16,
    }


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def nz(tensor):
    torch.npu.config.allow_internal_format = True
    return torch.ops.npu.npu_format_cast(tensor.npu(), 29)


def use_chip(soc):
    """Call this before the test's first use of the device."""
    os.environ["NPU_EMULATOR_SOC"] = soc


def assert_near(found, expected, tolerance=0.02):
    """The tolerance is a share of the largest value."""
    found, expected = found.cpu().double(), expected.cpu().double()
    torch.testing.assert_close(
        found, expected, rtol=0, atol=tolerance * expected.abs().max().item()
    )


def assert_rejected(name, valid, cases):
    """Each case is the reason for a refusal, and the arguments to change for it."""
    call(name, **valid)
    for reason, changes in cases.items():
        with pytest.raises(RuntimeError, match=reason):
            call(name, **valid | changes)
