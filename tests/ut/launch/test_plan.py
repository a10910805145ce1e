import json
import resource
import subprocess
from pathlib import Path

import pytest

from hwplugin.cli.launch import launch
from hwplugin.errors import BadInputError
from hwplugin.launch.plan import load_plan, make_split_plan, save_plan
from hwplugin.launch.processes import processes_by_node
from hwplugin.topology.files import MAX_FILE_MIB
from tests.ut.launch.plans import HWPLUGIN, plan_for

FORMAT_1 = Path(__file__).with_name("format_1.json")
SAVED = json.loads(FORMAT_1.read_text())
SECRET = "zq81secret"


def edited(**changes):
    return json.dumps(SAVED | changes).encode()


def test_format_1_opens_and_means_what_it_did():
    [follower] = processes_by_node(load_plan(FORMAT_1))[1]
    assert follower.devices == (0, 2, 1, 3)
    assert " ".join(follower.command("HEAD")) == (
        "vllm serve deepseek-ai/DeepSeek-V3 --tensor-parallel-size 4 --pipeline-parallel-size 2 "
        "--decode-context-parallel-size 2 --enable-expert-parallel --nnodes 2 --node-rank 1 "
        "--master-addr HEAD --master-port 26001 --headless --max-model-len 4096"
    )


def test_launch_adds_only_draining_to_a_format_1_command(capsys):
    launch(FORMAT_1, node_rank=0, head="127.0.0.1", dry_run=True)
    [head] = processes_by_node(load_plan(FORMAT_1))[0]
    settings, command = capsys.readouterr().out.split(" vllm ")
    assert "CUDA_VISIBLE_DEVICES=0,2,1,3 " in settings
    assert f"vllm {command}" == " ".join(head.command("127.0.0.1")) + (
        " --middleware hwplugin.launch.service.gate.Middleware --shutdown-timeout 30"
        " --disable-access-log-for-endpoints /health,/metrics,/get_load\n"
    )


def test_the_bytes_are_stable_however_the_file_was_saved(tmp_path):
    path = tmp_path / "plan.json"
    shuffled = dict(reversed(SAVED.items())) | {"layout": SAVED["layout"] | {"eplb": None}}
    path.write_text(json.dumps(shuffled, indent=1), encoding="utf-8-sig", newline="\r\n")
    save_plan(load_plan(path), path)
    assert path.read_bytes() == FORMAT_1.read_bytes()


def test_a_write_that_fails_halfway_leaves_the_old_plan(tmp_path):
    path, plan = tmp_path / "plan.json", plan_for()
    path.write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50, limits[1]))
    try:
        with pytest.raises(BadInputError, match="File too large"):
            save_plan(plan, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "old")]


@pytest.mark.parametrize(("name", "cause"), [("no/plan.json", "No such"), (".", "not a regular")])
def test_a_place_that_cannot_hold_a_plan(tmp_path, name, cause):
    with pytest.raises(BadInputError, match=cause):
        save_plan(plan_for(), tmp_path / name)


BAD_FILES = {
    "not valid JSON": FORMAT_1.read_bytes()[:100],
    "larger than": b" " * (MAX_FILE_MIB << 20) + edited(),
    "no whole number as its format_version": b'{"architectures": ["LlamaForCausalLM"]}',
    "format 3, which is newer": edited(format_version=3, shape="unknown"),
    "TP 3 x PP 1 x DP 1 = 3 ranks do not divide over 2 nodes": edited(
        layout=SAVED["layout"] | {"tp": 3, "pp": 1}
    ),
    "layout.tp: Input should be greater": edited(layout=SAVED["layout"] | {"tp": 0}),
    "layout.tq: Extra": edited(layout=SAVED["layout"] | {"tq": 8}),
    "2 replicas do not fit": edited(replicas=2),
    "a device twice": edited(device_order=[0, 0, 1, 2]),
    "must not overlap": edited(internal_port=7999),
    "pass 65535": edited(internal_port=65534),
    "model: String should match": edited(model="a\0b"),
    "serve_arguments.0": edited(serve_arguments=["-\ud800"]),
    "VLLM_API_KEY": edited(serve_arguments=["--api-key", SECRET]),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, cause):
    (path := tmp_path / "plan.json").write_bytes(BAD_FILES[cause])
    with pytest.raises(BadInputError, match=cause):
        load_plan(path)


@pytest.mark.parametrize("command", ["export", "launch"])
def test_the_commands_exit_with_2_on_a_bad_file(tmp_path, command):
    (path := tmp_path / "plan.json").write_bytes(BAD_FILES["not valid JSON"])
    result = subprocess.run([HWPLUGIN, command, path], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith(f"error: {path} is not valid JSON")


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        (["--api-key", SECRET], "VLLM_API_KEY"),
        ([f"--api_key={SECRET}"], "VLLM_API_KEY"),
        ([f"--api-k {SECRET}"], "VLLM_API_KEY"),
        (["--enforce-eager", "--hf_t", SECRET], "HF_TOKEN"),
        (["--tokenizer", f"https://me:{SECRET}@host/x"], "environment"),
        ([f"--tokenizer=https://host/x?a=1&X-Amz-Signature={SECRET}"], "environment"),
        (["--model-loader-extra-config", f'{{"s3_secret_access_key": "{SECRET}"}}'], "environment"),
        (["--speculative-config.hf_token", SECRET], "environment"),
        (["--watermark-config", f'{{"key": "{SECRET}"}}'], "key_file"),
        ([f"--watermark_config.key={SECRET}"], "key_file"),
    ],
)
def test_a_secret_is_refused_and_not_repeated(words, remedy):
    with pytest.raises(BadInputError, match=remedy) as refusal:
        plan_for(*words)
    assert SECRET not in str(refusal.value)


def test_a_model_with_a_password_is_refused():
    with pytest.raises(BadInputError, match="The model's name holds a credential"):
        plan_for(model=f"s3://me:{SECRET}@bucket/model")


@pytest.mark.parametrize(
    "words",
    [
        "-tp 2",
        "-tp=2",
        "-t 2",
        "--tensor_par=2",
        "-n2",
        "--port 1",
        "--config a.yaml",
        "x",
        "-q --",
    ],
)
def test_what_the_plan_decides_cannot_be_passed_on(words):
    with pytest.raises(BadInputError, match=r"cannot pass|must be options"):
        plan_for(*words.split())


def test_words_that_only_look_like_secrets_pass():
    words = ("--max-model-len", "-1", "--hf-overrides", '{"bos_token": "a@b", "key": 1}')
    words += ("--tokenizer", "/models/secret", "--eplb-config.window_size", "8")
    assert plan_for(*words).serve_arguments == words


@pytest.mark.parametrize(
    ("layout", "cause"),
    [({"dcp": 3}, "DCP 3 does not divide TP"), ({"eplb": True, "ep": False}, "EPLB needs")],
)
def test_an_edited_layout_that_serves_no_model_is_refused(tmp_path, layout, cause):
    content = json.loads(Path(__file__).with_name("format_1.json").read_text())
    content["layout"] |= layout
    (tmp_path / "plan.json").write_text(json.dumps(content))
    with pytest.raises(BadInputError, match=cause):
        load_plan(tmp_path / "plan.json")


def split_plan(**changes):
    roles = (plan_for(order=range(2), dp=2), plan_for(order=(2, 3), port=8001))
    content = json.loads(make_split_plan(*roles, share_nodes=True).text())
    content["roles"][1] |= changes
    return content


def test_only_a_plan_with_roles_has_format_2(tmp_path):
    path = tmp_path / "plan.json"
    path.write_text(json.dumps(split_plan(first_node=1), indent=2) + "\n")
    plan = load_plan(path)
    assert (plan.format_version, plan.text()) == (2, path.read_text())
    names = {node: [one.name for one in own] for node, own in processes_by_node(plan).items()}
    assert names == {0: ["prefill 0"], 1: ["decode 0", "decode 1"]}
    assert json.loads(plan_for().text())["format_version"] == 1


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"role": "prefill"}, "wrong roles"),
        ({"device_order": [1, 2]}, "device 1 to both roles"),
        ({"serve_arguments": ["--served-model-name", "chat"]}, "names the model differently"),
        ({"port": 8000}, "port 8000, twice"),
        ({"transfer_port": 29741}, "port 29741, twice"),
        ({"transfer_port": 65535}, "port 65536"),
        ({"serve_arguments": ["--api-key", "k"]}, "secret"),
    ],
)
def test_edited_roles_are_checked(tmp_path, changes, cause):
    (tmp_path / "plan.json").write_text(json.dumps(split_plan(**changes)))
    with pytest.raises(BadInputError, match=cause):
        load_plan(tmp_path / "plan.json")
