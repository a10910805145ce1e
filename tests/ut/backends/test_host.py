"""The host backend's share of the machine, and what it refuses."""

import pytest
import torch
from vllm.exceptions import VLLMValidationError
from vllm.v1.attention.selector import AttentionSelectorConfig

from hwplugin.backends.host import resources
from hwplugin.backends.host.attention import choose_attention_backend
from hwplugin.errors import BadInputError, UnsupportedError
from hwplugin.portable import limits
from hwplugin.portable.attn.gqa import TorchAttentionImpl

GIB = 1 << 30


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


def test_images_are_a_client_error():
    limits.refuse_unsupported_request({"type": "token"}, "host")
    with pytest.raises(VLLMValidationError, match="Send text alone"):
        limits.refuse_unsupported_request({"type": "multimodal"}, "host")


@pytest.mark.parametrize("option", ["alibi_slopes", "sinks"])
def test_attention_options_are_refused_rather_than_ignored(option):
    TorchAttentionImpl(2, 8, 1.0, **{option: None})
    with pytest.raises(UnsupportedError, match=option):
        TorchAttentionImpl(2, 8, 1.0, **{option: [0.5, 0.25]})
