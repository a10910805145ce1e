"""vLLM's own MLA decode kernels, set up to run on the benchmark's inputs."""

import contextlib
import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch
from triton.backends import backends

from hwplugin.errors import UnsupportedError
from hwplugin.kernels.mla.cases import DecodeCase
from hwplugin.kernels.mla.tiling import Card

# Runs one decode step and returns its output as [rows, heads, latent].
Launch = Callable[[], torch.Tensor]
Contender = Callable[[DecodeCase, int, Card], Launch]

STOCK = "TRITON_MLA"
FLASHMLA_PAGE_SIZE = 64
_FLOAT32_BYTES = 4


def _import_vllm(name: str) -> ModuleType:
    # vLLM logs to whatever stdout is at import, and ours is for the report. Without an active
    # driver it also replaces Triton with a placeholder that cannot compile.
    with (
        contextlib.redirect_stdout(sys.stderr),
        mock.patch.object(backends["nvidia"].driver, "is_active", return_value=True),
    ):
        return import_module(f"vllm.{name}")


def _stock_module() -> ModuleType:
    return _import_vllm("v1.attention.backends.mla.triton_mla")


def _has_flashmla() -> bool:
    if torch.cuda.is_available():
        _import_vllm("_flashmla_C")  # vLLM would hide why its library does not load
    return bool(_import_vllm("v1.attention.ops.flashmla").is_flashmla_dense_supported()[0])


def find_rivals() -> tuple[dict[str, Contender], list[str]]:
    """The kernels that this machine can run, and a note on each of the others."""
    probes: dict[str, tuple[Contender, Callable[[], object]]] = {
        STOCK: (triton_mla, _stock_module),
        "FLASHMLA": (flashmla, _has_flashmla),
        "FLASH_ATTN_MLA": (
            flash_attn_mla,
            lambda: _import_vllm("v1.attention.backends.fa_utils").flash_attn_supports_mla(),
        ),
    }
    rivals, notes = {}, []
    for name, (contender, is_available) in probes.items():
        try:
            if is_available():
                rivals[name] = contender
            else:
                notes.append(f"{name} is left out: vLLM does not offer it on this device.")
        # A missing or mismatched vLLM fails to import in many ways, and none should stop ours.
        except Exception as error:
            notes.append(f"{name} is left out: {type(error).__name__}: {error}")
    return rivals, notes


def stock_scratch_bytes(rows: int, heads: int, latent_dim: int, context: int, card: Card) -> int:
    splits = _stock_module()._compute_num_kv_splits(context, card.multiprocessors)
    return rows * heads * splits * (latent_dim + 1) * _FLOAT32_BYTES


def triton_mla(case: DecodeCase, context: int, card: Card) -> Launch:
    """The backend's whole decode step. It splits by the true context, which a graph cannot."""
    forward = _stock_module().TritonMLAImpl.forward_mqa
    impl = SimpleNamespace(
        kv_lora_rank=case.q_latent.shape[-1],
        scale=case.scale,
        decode_sliding_window=None,
        dcp_world_size=1,
        _sm_count=card.multiprocessors,
    )
    decode = SimpleNamespace(block_table=case.block_table, seq_lens=case.seq_lens)
    metadata = SimpleNamespace(decode=decode, max_seq_len=context, causal=True)
    layer = SimpleNamespace(_k_scale=torch.ones(1, device=case.cache.device))
    return lambda: forward(impl, (case.q_latent, case.q_rope), case.cache, metadata, layer)[0]


def flashmla(case: DecodeCase, context: int, card: Card) -> Launch:
    _refuse_fp8(case)
    if case.cache.shape[1] != FLASHMLA_PAGE_SIZE:
        raise UnsupportedError("It has one page size.", f"Use --page-size {FLASHMLA_PAGE_SIZE}.")
    ops = _import_vllm("v1.attention.ops.flashmla")
    # The first call fills this in; in serving, all layers share it too.
    schedule, _ = ops.get_mla_metadata()

    def launch() -> torch.Tensor:
        queries = torch.cat([case.q_latent, case.q_rope], dim=-1)
        out, _ = ops.flash_mla_with_kvcache(
            q=queries.unflatten(0, (len(case.seq_lens), -1)),
            k_cache=case.cache.unsqueeze(2),
            block_table=case.block_table,
            cache_seqlens=case.seq_lens,
            head_dim_v=case.q_latent.shape[-1],
            tile_scheduler_metadata=schedule,
            softmax_scale=case.scale,
            causal=True,
        )
        return out.flatten(0, 1)

    return launch


def flash_attn_mla(case: DecodeCase, context: int, card: Card) -> Launch:
    _refuse_fp8(case)
    attend = _import_vllm("v1.attention.backends.fa_utils").flash_attn_varlen_func
    rows, _, latent_dim = case.q_latent.shape
    query_len = rows // len(case.seq_lens)
    starts = torch.arange(0, rows + 1, query_len, dtype=torch.int32, device=case.cache.device)
    keys = case.cache.unsqueeze(2)
    return lambda: attend(
        q=case.q_rope,
        q_v=case.q_latent,
        k=keys[..., latent_dim:],
        v=keys[..., :latent_dim],
        cu_seqlens_q=starts,
        max_seqlen_q=query_len,
        seqused_k=case.seq_lens,
        max_seqlen_k=context,
        block_table=case.block_table,
        softmax_scale=case.scale,
        causal=True,
        fa_version=3,
    )


def _refuse_fp8(case: DecodeCase) -> None:
    if case.cache_scale is not None:
        raise UnsupportedError(
            "It cannot pair an fp8 cache with 16-bit queries.", "Compare it on bf16 or fp16."
        )
