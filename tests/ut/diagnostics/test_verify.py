"""The meta-device check, on a tiny Llama. The nightly suite builds public models."""

import json

import pytest

from hwplugin.diagnostics.meta_device import verify as meta
from hwplugin.diagnostics.meta_device.verify import Case, verify, verify_many
from hwplugin.errors import BadInputError, UnsupportedError
from hwplugin.topology.machines.devices import GIB, find_device
from hwplugin.topology.serving.layout import Layout

HIDDEN, MLP, VOCAB, HEAD, KV_HEADS = 768, 1536, 1536, 128, 2
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": HIDDEN,
    "intermediate_size": MLP,
    "vocab_size": VOCAB,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": KV_HEADS,
    "max_position_embeddings": 512,
}
QWEN = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}
LAYER_MATRICES = HIDDEN * (2 * HIDDEN + 2 * KV_HEADS * HEAD + 3 * MLP)
KV_BYTES_PER_LAYER = KV_HEADS * 2 * HEAD * 2


def model_with_code(folder, **changes):
    """Its config class leaves a marker when it is imported."""
    folder.mkdir()
    (folder / "own.py").write_text(
        f"open({str(folder / 'ran')!r}, 'w').close()\n"
        "from transformers import LlamaConfig as OwnConfig\n"
    )
    code = {"auto_map": {"AutoConfig": "own.OwnConfig"}}
    (folder / "config.json").write_text(json.dumps(CONFIG | code | changes))
    return folder


def test_sizes_and_refusals_are_vllms_and_no_remote_code_runs(tmp_path, monkeypatch):
    folder = model_with_code(tmp_path / "my $(model)")
    # A model's folder could also offer code under the name of a module that we import.
    (folder / "pydantic.py").write_text((folder / "own.py").read_text())
    monkeypatch.chdir(folder)
    asks_for_trust = ["--trust-remote-code", "--hf-config-path", str(folder)]
    cases = [
        Case(folder, Layout(tp=2), asks_for_trust),
        Case(folder, Layout(pp=2, dp=2), ["--kv-cache-dtype", "fp8"]),
        Case(folder, Layout(tp=3)),
        Case(folder, Layout(tp=4)),
        Case(model_with_code(tmp_path / "qwen", **QWEN), Layout(tp=3)),
    ]
    tp2, pp2, tp3, tp4, bare = verify_many(cases, find_device("h100-80gb"))

    assert tp2.weights_gib * GIB == 2 * ((3 * LAYER_MATRICES + 2 * VOCAB * HIDDEN) / 2 + 7 * HIDDEN)
    assert tp2.kv_bytes_per_token == 3 * KV_BYTES_PER_LAYER / 2
    # The first stage has two of the three layers, and the embedding.
    assert pp2.weights_gib * GIB == 2 * (2 * LAYER_MATRICES + VOCAB * HIDDEN + 4 * HIDDEN)
    assert pp2.kv_bytes_per_token == 2 * KV_BYTES_PER_LAYER / 2
    assert [result.valid for result in (tp2, pp2, tp3, tp4)] == [True, True, False, False]
    assert "`assert tp_size % self.total_num_kv_heads == 0` (vllm/" in bare.error
    assert "3 is not divisible by 2 in `" in tp3.error
    assert "heads (6) must be divisible by tensor parallel size (4)" in tp4.error
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("setting", "value", "cause"),
    [
        ("IMPORT_SECONDS", -meta.SECONDS_PER_STAGE, "no answer in"),
        ("BUILDER", "gone:build", "No module named"),
    ],
)
def test_a_check_that_dies_or_hangs_is_no_verdict(tmp_path, monkeypatch, setting, value, cause):
    monkeypatch.setattr(meta, setting, value)
    with pytest.raises(UnsupportedError, match=cause):
        verify(model_with_code(tmp_path / "model"), find_device("h200"), Layout(), [])


def test_a_folder_without_a_config_is_bad_input(tmp_path):
    with pytest.raises(BadInputError, match=r"config\.json"):
        verify(tmp_path, find_device("h200"), Layout(), [])
