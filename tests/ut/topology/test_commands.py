"""`check` and `plan`, as a user runs them."""

import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hwplugin.errors import BadInputError
from hwplugin.launch.plan import load_plan
from tests.environment import child_environment
from tests.ut.topology import configs
from tests.ut.topology.configs import DENSE, MLA, MOE, VISION

H200 = ("--device", "h200")


def test_check_reports_a_valid_layout(hwplugin, save):
    status, out, _ = hwplugin("check", save(MLA), *H200, "-tp", 16, "-dcp", 2, "-ep", "--json")
    report = json.loads(out)
    assert (status, report["valid"], report["fits"], report["problems"]) == (0, True, True, [])
    assert (report["nodes_per_replica"], report["kv_bytes_per_token"]) == (2, 11520)
    assert report["kv_cache_tokens"] == pytest.approx(
        2 * report["kv_cache_gib"] * 2**30 / 11520, rel=0.001
    )


def test_check_names_the_nearest_layouts(hwplugin, save):
    status, out, _ = hwplugin("check", save(DENSE), *H200, "-tp", 6, "--json")
    (problem,) = json.loads(out)["problems"]
    assert (status, problem["rule"]) == (1, "kv_heads")
    assert {one["tp"] for one in problem["nearest"][:2]} == {4, 8}
    assert (
        "The nearest layouts that work: TP8, TP4"
        in hwplugin("check", save(DENSE), *H200, "-tp", 6)[1]
    )


def test_a_valid_layout_that_does_not_fit_fails(hwplugin, save):
    model = save(DENSE | {"num_hidden_layers": 200})
    status, out, _ = hwplugin("check", model, "--device", "rtx-4090", "--json")
    report = json.loads(out)
    assert (status, report["valid"], report["fits"]) == (1, True, False)
    assert (report["fewest_devices"], report["cpu_offload_gb_needed"]) == (2, 8)


@pytest.mark.parametrize("command", ["check", "plan"])
def test_geometry_that_does_not_divide(hwplugin, save, command):
    geometry = ("--nodes", 3, "--nodes-per-replica", 3, "-tp", 8, "-pp", 1)
    status, out, _ = hwplugin(command, save(DENSE), *H200, *geometry)
    assert status == 1
    assert "8 % 3 = 2" in out


def test_an_unknown_architecture_is_an_estimate(hwplugin, save):
    model = save(DENSE | {"architectures": ["NewForCausalLM"]})
    status, out, _ = hwplugin("check", model, *H200)
    assert status == 0
    assert "NewForCausalLM, so these figures are estimates. `hwplugin check --verify`" in out
    assert "estimates. `" not in hwplugin("check", save(DENSE), *H200)[1]


def test_plan_saves_the_same_bytes_each_time(hwplugin, save, tmp_path):
    model, paths = save(MOE), [tmp_path / "a.json", tmp_path / "b.json"]
    for path in paths:
        status, out, _ = hwplugin(
            *("plan", model / "config.json", *H200, "--nodes", 2, "--output", path, "--json"),
            *("--kv-cache-dtype", "fp8", "--", "--served-model-name", "a b"),
        )
    best, plan = json.loads(out)["layouts"][0], load_plan(paths[0])
    assert (status, paths[0].read_bytes()) == (0, paths[1].read_bytes())
    assert (plan.model, plan.layout.tp, plan.replicas) == (str(model), best["tp"], best["replicas"])
    assert plan.serve_arguments == ("--kv-cache-dtype", "fp8", "--served-model-name", "a b")


def test_a_saved_plan_asks_for_a_context_that_fits(hwplugin, save, tmp_path):
    model, path = save(DENSE | {"max_position_embeddings": 1 << 24}), tmp_path / "plan.json"
    hwplugin("plan", model, *H200, "-tp", 1, "--output", path)
    assert load_plan(path).serve_arguments == ("--max-model-len", "auto")
    hwplugin("plan", model, "--device", "ascend-310p", "-tp", 8, "--output", path)
    assert load_plan(path).serve_arguments == ("--max-model-len", "262144")


def test_a_failed_plan_leaves_the_output_alone(hwplugin, save):
    model = save(DENSE)
    before = (model / "config.json").read_bytes()
    assert hwplugin("plan", model, *H200, "-tp", 6, "--output", model / "config.json")[0] == 1
    assert hwplugin("plan", model, *H200, "--output", model / "config.json")[0] == 2
    assert (model / "config.json").read_bytes() == before


def test_options_count_after_the_dashes_too(hwplugin, save):
    before = hwplugin("check", save(DENSE), *H200, "--kv-cache-dtype", "fp8", "--json")
    assert before == hwplugin("check", save(DENSE), *H200, "--json", "--", "--kv_cache_dtype=fp8")
    assert before != hwplugin("check", save(DENSE), *H200, "--json")


def test_overrides_and_online_quantisation_change_the_model(hwplugin, save):
    def check(config, *words):
        return json.loads(hwplugin("check", save(config), *H200, "--json", "--", *words)[1])

    longer = ("--max-model-len", "64K", "--hf-overrides")
    assert not check(DENSE, *longer, "{}")["valid"]
    assert check(DENSE, *longer, '{"max_position_embeddings": 65536}')["fits"]
    assert check(VISION, *longer, '{"text_config": {"max_position_embeddings": 65536}}')["fits"]
    assert check(DENSE, "-q", "fp8")["weights_gib"] < 0.7 * check(DENSE)["weights_gib"]
    assert "draft model" in check(DENSE, "--speculative-config", '{"model": "a/b"}')["notes"][0]
    assert "a byte for each" in check(DENSE, "--kv-cache-dtype", "nvfp4")["notes"][0]


def test_the_whole_eplb_config_is_judged_and_kept(hwplugin, save, tmp_path):
    flags = ("plan", save(MOE), *H200, "-tp", 8, "-ep", "--enable-eplb", "--output", tmp_path / "p")
    assert hwplugin(*flags, "--", "--eplb-config", '{"num_redundant_experts": 3}')[0] == 1
    settings = '{"num_redundant_experts": 4, "window_size": 100}'
    assert hwplugin(*flags, "--eplb-config", settings)[0] == 0
    assert load_plan(tmp_path / "p").serve_arguments == ("--eplb-config", settings)


def test_smaller_devices_in_a_pasted_topology_count(hwplugin, save):
    text = (
        "| NPU Name | Health | Power(W) |\n| Chip | Bus-Id | HBM-Usage(MB) |\n"
        "| 0 910B4 | OK | 90.0 40 0 / 0 |\n| 0 | 0000:C1:00.0 | 0 0 / 0 2800 / 32768 |\n"
    )
    flags = ("--device", "ascend-910b", "--topology", save(text.encode(), "npu.txt") / "npu.txt")
    assert "Each device's 30.4 GiB" in hwplugin("check", save(DENSE), *flags)[1]
    save(text.replace("910B4", "310P3").encode(), "npu.txt")
    assert "describes 310P3 devices" in hwplugin("check", save(DENSE), *flags)[2]


def test_the_fewest_devices_are_never_more_than_work(hwplugin, save):
    model = save(
        DENSE | {"num_hidden_layers": 1000, "num_attention_heads": 47, "num_key_value_heads": 47}
    )
    status, out, _ = hwplugin("check", model, "--device", "rtx-4090", "-pp", 17, "--json")
    assert (status, json.loads(out)["fewest_devices"]) == (0, 13)


def test_plan_orders_devices_by_a_pasted_topology(hwplugin, save):
    links = ["X SYS NV4 SYS", "SYS X SYS NV4", "NV4 SYS X SYS", "SYS NV4 SYS X"]
    text = "GPU0 GPU1 GPU2 GPU3\n" + "".join(f"GPU{n} {row}\n" for n, row in enumerate(links))
    flags = ("--topology", save(text.encode(), "topo.txt") / "topo.txt", "-tp", 2)
    assert (
        "replica 1  DP 0  stage 0  TP 0-1  devices 1,3"
        in hwplugin("plan", save(DENSE), *H200, *flags)[1]
    )
    assert hwplugin("plan", save(DENSE), "--device", "ascend-910b", *flags)[0] == 2


def test_a_modelopt_file_beside_the_config_is_read(hwplugin, save):
    save(
        {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}},
        "hf_quant_config.json",
    )
    report = json.loads(hwplugin("check", save(DENSE), *H200, "--json")[1])
    assert report["kv_bytes_per_token"] == 10 * 8 * 256


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + json.dumps(VISION).encode(),
        json.dumps(VISION, indent=2).replace("\n", "\r\n").encode(),
        json.dumps(VISION).encode("utf-16"),
        json.dumps(VISION, sort_keys=True).encode(),
        json.dumps(VISION | {"quantization_config": None, "dtype": None}).encode(),
        json.dumps(VISION | {"unused": float("nan")}).encode(),
        json.dumps(VISION).replace("2048", "2048.0").encode(),
    ],
    ids=["bom", "crlf", "utf-16", "key order", "nulls", "nan", "floats"],
)
def test_a_config_as_people_save_it(hwplugin, save, content):
    clean = hwplugin("plan", save(VISION), *H200, "--json")
    assert clean[0] == 0
    assert hwplugin("plan", save(content), *H200, "--json") == clean


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (json.dumps(DENSE).encode()[:-20], "not valid JSON"),
        (b"", "not valid JSON"),
        (b"\x89PNG\r\n\x1a\n\xff\xfe", "not valid JSON"),
        (b" " * (17 << 20), "larger than 16 MiB"),
        (b"[" * 100_000, "nests more than 32"),
        (b"[]", "no JSON object"),
        (b'{"vocab_size": 1, "vocab_size": 2}', "two values"),
        ({"tokenizer_class": "X"}, "no hidden_size"),
        (DENSE | {"hidden_size": "2048"}, "hidden_size as '2048'"),
        (DENSE | {"num_attention_heads": 0}, "no num_attention_heads above 0"),
        (DENSE | {"num_hidden_layers": 10**6}, "at most 1024"),
        (DENSE | {"layer_types": ["full_attention"]}, "one entry for each layer"),
        (configs.quantised(DENSE, configs.W8A8, ignore=["re:("]), "regular expression"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_config_is_bad_input(hwplugin, save, content, cause):
    status, out, error = hwplugin("plan", save(content), *H200, "--json")
    assert (status, out) == (2, "")
    assert cause in error


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("-tp", 0), "Invalid value"),
        (("--gpu-memory-utilization", "90"), "at most 1"),
        (("--cpu-offload-gb", "nan"), "from 0 to"),
        (("--max-model-len", "long"), "such as 4096"),
        (("--kv-cache-dtype", "fp7"), "invalid choice"),
        (("--speculative-config", "mtp"), "not a JSON object"),
        (("--eplb-config", '{"num_redundant_experts": "x"}'), "not a count"),
        (("--cpu-offload-gb", "1e300"), "from 0 to"),
        (("--nodes", 100_000), "more than 100000 devices"),
        (("--", "-pcp", 2), "cannot be planned"),
    ],
)
def test_a_bad_flag_is_bad_input(hwplugin, save, flags, cause):
    status, out, error = hwplugin("check", save(DENSE), *H200, *flags)
    assert (status, out) == (2, "")
    assert cause in error


_CONFIGS = [getattr(configs, name) for name in ("MOE", "SPARSE", "SLIDING", "HYBRID")]
_VALUES = [None, 0, 1, -1, 3, 2**31, 10**30, 0.5, True, "", "x", [], [1], ["x"], {}, {"a": 1}]


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.data())
def test_no_value_in_a_config_gives_a_traceback(data):
    config = data.draw(st.sampled_from(_CONFIGS))
    keys = st.sampled_from([*config, "quantization_config", "rope_scaling", "vision_config"])
    changes = data.draw(st.dictionaries(keys, st.sampled_from(_VALUES), max_size=3))
    try:
        found = configs.verdict(config | changes, tp=2, pp=2)
    except BadInputError:
        return
    assert found.problems or found.speed.cluster > 0


def test_a_hub_id_is_read_from_the_hubs_cache(tmp_path):
    repository, commit = tmp_path / "models--someone--model", "0" * 40
    (repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "snapshots" / commit / "config.json").write_text(json.dumps(MLA))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    program = (
        "import atexit, sys; from hwplugin.cli import main\n"
        "atexit.register(lambda: print({'torch', 'vllm'} & set(sys.modules))); main()"
    )
    found, missing = (
        subprocess.run(
            [sys.executable, "-c", program, "plan", name, *H200, "--nodes", "128"],
            env=child_environment(HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path)),
            capture_output=True,
            text=True,
        )
        for name in ("someone/model", "someone/other")
    )
    assert (found.returncode, found.stdout.splitlines()[-1]) == (0, "set()")
    assert missing.returncode == 2
    assert "someone/other is no folder here, and the hub did not give" in missing.stderr


def test_the_benchmark_measures_each_cluster(hwplugin, save):
    status, out, _ = hwplugin("bench", "plan", save(DENSE), "--rounds", 1, "--json")
    clusters = json.loads(out)["clusters"]
    assert (status, [one["devices"] for one in clusters]) == (0, [8, 128, 1024, 10_000])
    assert all(one["seconds"] > 0 and one["peak_mb"] > 10 for one in clusters)
