"""Our MLA backend's decode as vLLM calls it for drafts and under DCP, which host never does."""

from types import SimpleNamespace

import pytest
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.v1.worker import workspace

from hwplugin.common.attn.mla_triton import TritonMLAImpl
from hwplugin.common.attn.sparse_mla import SparseMLAImpl
from hwplugin.kernels.mla.cases import describe_mismatch, make_case
from hwplugin.kernels.mla.reference import mla_decode_reference
from hwplugin.kernels.sparse import torch_ops as sparse_torch

HEADS = 4
LENGTHS = (200, 0, 37)
QUERY_LEN = 3


@pytest.fixture
def locked_impl(kernel_device):
    """Builds an implementation, lets it reserve its workspace or not, and locks that."""

    def build(scale, cache_dtype, reserve=True):
        config = VllmConfig()
        config.scheduler_config.max_num_seqs = len(LENGTHS) * QUERY_LEN
        with set_current_vllm_config(config):
            impl = TritonMLAImpl(
                HEADS, 576, scale, 1, None, None, cache_dtype, None, "decoder", None,
                q_lora_rank=None, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64,
                qk_head_dim=192, v_head_dim=128, kv_b_proj=None,
            )  # fmt: skip
        if reserve:
            impl.reserve_workspace()
        workspace.lock_workspace()
        return impl

    workspace.init_workspace_manager(torch.device(kernel_device))
    yield build
    workspace.reset_workspace_manager()


def draft_case(cache_dtype):
    return make_case(
        LENGTHS, dtype=torch.float16, cache_dtype=cache_dtype, heads=HEADS, query_len=QUERY_LEN
    )


def decode(impl, case, device, causal=True):
    given = SimpleNamespace(**case.arguments(device))
    joined = torch.cat((given.q_latent, given.q_rope), dim=-1)
    metadata = SimpleNamespace(decode=given, causal=causal, row_lens=None)
    return impl.forward_mqa(
        joined, given.cache, metadata, SimpleNamespace(_k_scale=given.cache_scale)
    )


@pytest.mark.parametrize(
    ("name", "cache_dtype", "causal"),
    [("auto", torch.float16, False), ("fp8", torch.float8_e4m3fn, True)],
)
def test_the_largest_batch_fits_the_reserved_workspace(
    locked_impl, kernel_device, name, cache_dtype, causal
):
    case = draft_case(cache_dtype)
    actual = decode(locked_impl(case.scale, name), case, kernel_device, causal)
    assert (
        describe_mismatch(actual, mla_decode_reference(**case.arguments(), causal=causal)) is None
    )


def test_decode_really_uses_vllms_workspace(locked_impl, kernel_device):
    case = draft_case(torch.float16)
    with pytest.raises(AssertionError, match="Workspace is locked"):
        decode(locked_impl(case.scale, "auto", reserve=False), case, kernel_device)


def test_a_packed_cache_gets_bfloat16_rope_from_a_float16_model():
    torch.manual_seed(0)
    latents, ropes = torch.randn(4, 512).half(), torch.randn(4, 1, 64).half()
    cache = torch.zeros(3, 2, 16, 656, dtype=torch.uint8)[:, 1]  # blocks outermost
    slots = torch.tensor([17, -1, 40])
    impl = SparseMLAImpl(4, 576, 1.0, "fp8_ds_mla", 512, 64, torch.empty(4, 8))
    impl.do_kv_cache_update(latents, ropes, cache, slots, "fp8_ds_mla", torch.ones(1))
    stored = sparse_torch.read_latents(cache, slots[::2], None)
    assert torch.equal(stored[:, 512:], ropes[::2, 0].bfloat16().float())
    assert torch.allclose(stored[:, :512], latents[::2].float(), rtol=1 / 16, atol=1e-3)
