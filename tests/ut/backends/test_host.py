"""The host backend's share of the machine, and what it refuses."""

import ctypes
import time

import psutil
import pytest
import torch
from vllm.exceptions import VLLMValidationError
from vllm.v1.attention.selector import AttentionSelectorConfig

from hwplugin.backends.host import resources
from hwplugin.backends.host.attention import choose_attention_backend
from hwplugin.errors import BadInputError, UnsupportedError
from hwplugin.portable import limits
from hwplugin.portable.attn.encoder import EncoderAttentionImpl
from hwplugin.portable.attn.gqa import TorchAttentionImpl

GIB = 1 << 30
MIB = 1 << 20
BLOCK_BYTES = 32 << 10  # too small for malloc to map by itself


@pytest.mark.parametrize(
    ("free", "requested", "workers", "expected"),
    [(500, None, 1, 4), (500, None, 4, 1), (6, None, 1, 3), (500, 100, 2, 100)],
)
def test_cache_size(monkeypatch, free, requested, workers, expected):
    monkeypatch.setattr(resources, "get_available_memory", lambda: free * GIB)
    assert resources.cache_bytes(requested and requested * GIB, workers) == expected * GIB


def test_a_cache_beyond_the_free_memory_is_refused():
    with pytest.raises(BadInputError, match=r"--kv-cache-memory-bytes asks for 1048576\.0 GiB"):
        resources.cache_bytes(1 << 50, workers=1)


@pytest.fixture
def released_mib():
    """Leaves 128 MiB of holes in the heap, and tells how much the process has shrunk since."""
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    blocks = [ctypes.c_void_p(libc.malloc(BLOCK_BYTES)) for _ in range(256 * MIB // BLOCK_BYTES)]
    for block in blocks:
        ctypes.memset(block, 1, BLOCK_BYTES)
    for block in blocks[::2]:
        libc.free(block)
    before = psutil.Process().memory_info().rss
    yield lambda: (before - psutil.Process().memory_info().rss) // MIB
    for block in blocks[1::2]:
        libc.free(block)


def test_freed_memory_goes_back_only_after_a_pause(released_mib):
    release = resources.IdleRelease(seconds=0.2)
    release.after_step(is_idle=True)
    release.before_step(has_tokens=True)
    release.after_step(is_idle=False)
    time.sleep(0.4)
    assert released_mib() < 32
    release.after_step(is_idle=True)
    release.before_step(has_tokens=False)
    deadline = time.monotonic() + 10
    while released_mib() < 96:
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_every_worker_gets_a_thread(monkeypatch):
    assert resources.compute_threads(workers=10_000) == 1
    monkeypatch.setenv("HWPLUGIN_HOST_THREADS", "7")
    assert resources.compute_threads(workers=10_000) == 7


def test_without_a_compiler_attention_runs_in_torch(monkeypatch, tmp_path):
    def choose(head_size):
        layer = AttentionSelectorConfig(head_size, torch.float32, "auto", None)
        return choose_attention_backend(layer).rpartition(".")[2]

    assert choose(head_size=40) == "HostAttentionBackend"
    monkeypatch.setenv("PATH", str(tmp_path))
    assert choose(head_size=48) == "TorchAttentionBackend"


def test_audio_and_video_are_a_client_error():
    limits.refuse_unsupported_request({"type": "token"}, "host")
    limits.refuse_unsupported_request({"mm_placeholders": {"image": [0], "video": []}}, "host")
    for kind in ("audio", "video"):
        with pytest.raises(VLLMValidationError, match="Send text or images"):
            limits.refuse_unsupported_request({"mm_placeholders": {kind: [0]}}, "host")


def test_an_encoder_refuses_sinks():
    encoder = EncoderAttentionImpl(2, 8, 1.0, sinks=torch.ones(2))
    with pytest.raises(UnsupportedError, match="sinks"):
        encoder.process_weights_after_loading(torch.float32)


@pytest.mark.parametrize("option", ["alibi_slopes", "dual_chunk_attention_config"])
def test_attention_options_are_refused_rather_than_ignored(option):
    TorchAttentionImpl(2, 8, 1.0, **{option: None})
    with pytest.raises(UnsupportedError, match=option):
        TorchAttentionImpl(2, 8, 1.0, **{option: [0.5, 0.25]})
