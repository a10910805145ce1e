"""Faults that a boot can plant in hwplugin, to show that it would notice them."""

import contextlib
import functools
from unittest import mock

import torch


def head_major_partials():
    from hwplugin.kernels.sparse import triton_ops as sparse_triton

    attend = sparse_triton.attend

    def attend_head_major(*args, token_major):
        return attend(*args, token_major=False)

    return mock.patch.object(sparse_triton, "attend", attend_head_major)


def one_backend_for_both_caches():
    return mock.patch("hwplugin.common.attn.indexer.index_backend", lambda attention: attention)


def direct_merge_left_to_vllm():
    return mock.patch("hwplugin.backends.cuda.worker.settle_direct_merge")


def prefill_split_left_to_vllm():
    return mock.patch("hwplugin.backends.cuda.worker.settle_prefill_split")


def unguarded_matmuls():
    return mock.patch("hwplugin.backends.cuda.model_runner.guard_matmuls")


def fresh_row_lens():
    from hwplugin.common.attn.mla import PluginMLAMetadataBuilder

    build = PluginMLAMetadataBuilder.build

    @functools.wraps(build)
    def build_anew(builder, *args, **kwargs):
        builder._row_lens = torch.zeros_like(builder._row_lens)
        return build(builder, *args, **kwargs)

    return mock.patch.object(PluginMLAMetadataBuilder, "build", build_anew)


def vllms_own_sparse_layer():
    return mock.patch("hwplugin.patch.sparse.PATCHES", ())


@contextlib.contextmanager
def planting(names):
    """Each name is that of a function above."""
    with contextlib.ExitStack() as stack:
        for name in names:
            stack.enter_context(globals()[name]())
        yield
