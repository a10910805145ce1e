"""Refusals reach the person who ran `vllm serve`."""

import json
import subprocess
import sys

import pytest

from hwplugin.harness.server import VLLM_COMMAND
from tests.environment import child_environment

pytestmark = pytest.mark.host_only

TIME_LIMIT = 120
PLATFORM = "from vllm.platforms import current_platform as p; print(type(p).__module__)"


def run(*command, **settings):
    return subprocess.run(
        command,
        env=child_environment(**settings),
        capture_output=True,
        text=True,
        timeout=TIME_LIMIT,
    )


def last_error(result):
    assert result.returncode != 0
    return result.stderr.strip().splitlines()[-1]


def test_a_bad_setting_stops_vllm_serve():
    result = run(*VLLM_COMMAND, "serve", "any-model", HWPLUGIN_MLA_BACKEND="tritn")
    assert "HWPLUGIN_MLA_BACKEND='tritn' is not valid. Allowed: auto, triton" in last_error(result)
    assert "Traceback" not in result.stderr


def test_a_wrong_vllm_version_stops_vllm_serve(tmp_path):
    (tmp_path / "vllm-0.34.0.dist-info").mkdir()
    (tmp_path / "vllm-0.34.0.dist-info/METADATA").write_text("Name: vllm\nVersion: 0.34.0\n")
    result = run(*VLLM_COMMAND, "serve", "any-model", PYTHONPATH=str(tmp_path))
    assert "found 0.34.0. Run `pip install vllm==0.35.0`" in last_error(result)


def test_ascend_without_its_stack_stops_vllm():
    result = run(sys.executable, "-c", PLATFORM, HWPLUGIN_BACKEND="ascend")
    assert "torch-npu is not installed" in last_error(result)


def test_off_leaves_vllm_its_own_platform():
    result = run(sys.executable, "-c", PLATFORM, HWPLUGIN_BACKEND="off")
    assert result.stdout.splitlines()[-1].startswith("vllm.platforms")


REFUSED_CONFIGS = {
    "LoRA": {"enable_lora": True},
    "sleep mode": {"enable_sleep_mode": True},
    "quantising at start-up": {"quantization": "fp8"},
    "speculation other than": {
        "speculative_config": {
            "method": "ngram",
            "num_speculative_tokens": 2,
            "rejection_sample_method": "block",
        }
    },
    "prefill context parallelism": {"prefill_context_parallel_size": 2},
    "GPU transports for experts": {"all2all_backend": "deepep_low_latency"},
    "KV offloading": {"kv_offloading_size": 1},
    "weight offloading": {"cpu_offload_gb": 1},
    "vLLM's own attention backends": {"attention_backend": "TRITON_MLA"},
}
CONFIGURE = """
import json, sys, vllm
for arguments in json.loads(sys.argv[2]):
    try:
        vllm.EngineArgs(sys.argv[1], skip_tokenizer_init=True, **arguments).create_engine_config()
        print("verdict: accepted")
    except Exception as error:
        print("verdict:", type(error).__name__, repr(str(error)))
"""


def test_what_host_cannot_do_is_refused_before_an_engine_starts(tiny_model):
    cases = json.dumps([{}, *REFUSED_CONFIGS.values()])
    result = run(
        sys.executable, "-c", CONFIGURE, tiny_model("deepseek_v3"), cases, HWPLUGIN_BACKEND="host"
    )
    plain, *verdicts = (line for line in result.stdout.splitlines() if line.startswith("verdict:"))
    assert plain == "verdict: accepted"
    for feature, verdict in zip(REFUSED_CONFIGS, verdicts, strict=True):
        assert "UnsupportedError" in verdict
        assert feature in verdict
