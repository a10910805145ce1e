"""`hwplugin.check` and `hwplugin.plan`, against the commands and the manual."""

import dataclasses
import json
import re
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import hwplugin
from hwplugin.api.question import Question
from hwplugin.cli import build_app
from hwplugin.cli.question import Question as Flags
from hwplugin.errors import BadInputError
from hwplugin.launch.plan import load_plan
from tests.environment import REPOSITORY, child_environment
from tests.ut.topology.configs import MLA

EXAMPLE = REPOSITORY / "examples/deepseek-v3.2"
MTP = {"method": "mtp", "num_speculative_tokens": 1}


def assert_attributes_are(result, printed):
    if isinstance(printed, dict):
        for key, value in printed.items():
            assert_attributes_are(getattr(result, key), value)
    elif isinstance(printed, list):
        assert isinstance(result, tuple)
        for item, value in zip(result, printed, strict=True):
            assert_attributes_are(item, value)
    else:
        assert result == printed


@pytest.mark.parametrize(
    ("command", "device", "options", "flags"),
    [
        ("check", "h200", {"tp": 8, "dcp": 2, "ep": True}, ["-tp", "8", "-dcp", "2", "-ep"]),
        ("check", "h200", {"tp": 7}, ["-tp", "7"]),
        ("check", "h100-80gb", {"tp": 8}, ["-tp", "8"]),
        (
            "check",
            "h200",
            {"tp": 8, "max_model_len": 4096, "speculative_config": MTP, "arguments": ["-q", "fp8"]},
            ["-tp", "8", "--max-model-len=4096", "--speculative-config", json.dumps(MTP)],
        ),
        (
            "plan",
            "h200",
            {"nodes": 2, "objective": "latency"},
            ["--nodes=2", "--objective=latency"],
        ),
        ("plan", "ascend-910b", {}, []),
        ("check", "ascend-910c", {"tp": 16, "weights": "w8a8"}, ["-tp", "16", "--weights=w8a8"]),
        (
            "plan",
            "h200",
            {"nodes": 2, "split": "always", "input_len": 2000, "output_len": 200},
            ["--nodes=2", "--split=always", "--input-len=2000", "--output-len=200"],
        ),
    ],
    ids=["works", "invalid", "too large", "options", "plan", "nothing works", "weights", "split"],
)
def test_a_result_is_what_the_command_prints(command, device, options, flags, capfd):
    result = getattr(hwplugin, command)(EXAMPLE, device=device, **options)
    assert capfd.readouterr() == ("", "")
    words = [command, str(EXAMPLE), "--device", device, "--json", *flags]
    printed = json.loads(CliRunner().invoke(build_app(command), words).stdout)
    assert result.to_dict() == printed
    assert_attributes_are(result, printed)
    assert hash(result)
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.notes = ()


def test_the_functions_take_every_flag_of_the_commands():
    declared = Flags.__annotations__
    flags = [name for name in declared if declared[name] is not dataclasses.KW_ONLY]
    assert [*flags, "line"] == list(Question.__annotations__)


def test_a_notebook_shows_a_table_in_which_a_models_text_stays_text(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MLA | {"architectures": ["<script>"]}))
    planned = hwplugin.plan(tmp_path, "h200", devices_per_node=2)
    page = planned._repr_html_()
    assert page.count("<tr>") == 1 + len(planned.layouts) > 2
    assert f"<td>{planned.layouts[0].kv_cache_tokens:,}</td>" in page
    assert "&lt;script&gt;" in page
    refused = hwplugin.check(tmp_path, "h200", tp=7)._repr_html_()
    assert "<td>TP7</td><td>1</td><td>no</td>" in refused
    assert "<script>" not in page + refused


def test_a_plan_can_be_saved(tmp_path):
    best = hwplugin.plan(EXAMPLE, "h200", output=tmp_path / "plan.json", port=9000).layouts[0]
    saved = load_plan(tmp_path / "plan.json")
    assert (saved.layout.tp, saved.layout.pp, saved.port) == (best.tp, best.pp, 9000)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"tp": 0}, "tp is 0. Give an int from 1"),
        ({"nodes": "2"}, "nodes is '2'"),
        ({"dp": True}, "dp is True"),
        ({"ep": "no"}, "Give True or False"),
        ({"max_model_length": 9}, "Did you mean max_model_len"),
        ({"arguments": "--dtype float16"}, "Give a list of words"),
        ({"gpu_memory_utilization": 2}, "at most 1"),
        ({"port": "8000"}, "port is '8000'. Give an int"),
        ({"output": 3}, "output is 3. Give a file's path"),
        ({"topology": ["GPU0"]}, "Give a file's path"),
        ({"objective": "speed"}, "Give latency or throughput or capacity"),
    ],
)
def test_bad_input_names_the_cause(options, complaint):
    with pytest.raises(BadInputError, match=complaint):
        hwplugin.plan(EXAMPLE, "h200", **options)


def test_the_manuals_example_prints_what_it_shows_without_torch_or_vllm():
    page = (REPOSITORY / "docs/python.md").read_text()
    code, shown = re.search(r"```python\n(.*?)```.*?```text\n(.*?)```", page, re.S).groups()
    code += "import sys; assert not {'torch', 'triton', 'vllm'} & set(sys.modules)"
    process = subprocess.run(
        [sys.executable, "-c", code],
        cwd=REPOSITORY,
        env=child_environment(),
        capture_output=True,
        text=True,
    )
    assert (process.stdout, process.stderr) == (shown, "")
