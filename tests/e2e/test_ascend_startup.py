"""What the Ascend backend refuses, before any engine starts."""

import json
import shutil
import sys

from tests.e2e.test_startup import CONFIGURE, run
from tests.ut.topology.configs import compressed

QUANTISED = "other quantisation"
REFUSED_ON_ASCEND = (
    (
        QUANTISED,
        {"quant_method": "gptq", "bits": 8, "group_size": 128, "desc_act": False, "sym": True},
    ),
    (
        QUANTISED,
        compressed({"type": "int", "num_bits": 8}),
    ),
    ("float32", {"dtype": "float32"}),
    ("a quantised KV cache", {"kv_cache_dtype": "fp8"}),
    ("a block size other than 128", {"block_size": 16}),
    ("requests in a step", {"max_num_seqs": 5000, "max_num_batched_tokens": 5000}),
    ("LoRA", {"enable_lora": True}),
    ("sleep mode", {"enable_sleep_mode": True}),
)


def test_what_ascend_cannot_do_is_refused_before_an_engine_starts(tiny_model, npu):
    cases = [
        {"hf_overrides": {"quantization_config": case}} if "quant_method" in case else case
        for _, case in REFUSED_ON_ASCEND
    ]
    command = (sys.executable, "-c", CONFIGURE, tiny_model("qwen3_moe"), json.dumps([{}, *cases]))
    result = run(*command, **npu.settings())
    plain, *verdicts = (line for line in result.stdout.splitlines() if line.startswith("verdict:"))
    assert plain == "verdict: accepted"
    for (feature, _), verdict in zip(REFUSED_ON_ASCEND, verdicts, strict=True):
        assert "UnsupportedError" in verdict
        assert feature in verdict


def test_a_modelslim_checkpoint_of_another_type_is_refused_by_name(tiny_model, npu, tmp_path):
    model = shutil.copytree(tiny_model("deepseek_v3"), tmp_path / "model")
    (model / "quant_model_description.json").write_text('{"lm_head.weight": "W4A4_MXFP4"}')
    # As on a real host, `import torch` loads torch_npu here.
    settings = {**npu.settings(), "TORCH_DEVICE_BACKEND_AUTOLOAD": "1"}
    result = run(sys.executable, "-c", CONFIGURE, model, "[{}]", **settings)
    assert "lm_head.weight has the type W4A4_MXFP4" in result.stdout, result.stderr
