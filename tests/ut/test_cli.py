import json
import subprocess
import sys
from pathlib import Path

import pytest

from hwplugin.diagnostics.installation.release import describe_release
from hwplugin.patch import catalogue
from tests.environment import child_environment


def hwplugin(*arguments, **settings):
    command = [Path(sys.executable).with_name("hwplugin"), *arguments]
    return subprocess.run(
        command, env=child_environment(**settings), capture_output=True, text=True
    )


def test_version_prints_one_line():
    result = hwplugin("--version")
    assert (result.returncode, result.stdout) == (0, f"{describe_release()}\n")


def test_env_gives_values_and_their_sources():
    result = hwplugin("env", "--json", HWPLUGIN_BACKEND=" Host ", HWPLUGIN_MLA_CHECK="")
    variables = {
        row["name"]: (row["value"], row["source"]) for row in json.loads(result.stdout)["variables"]
    }
    assert variables["HWPLUGIN_BACKEND"] == ("host", "environment")
    assert variables["HWPLUGIN_MLA_CHECK"] == (True, "default")
    assert result.returncode == 0


@pytest.mark.parametrize("flags", [(), ("--json",)])
def test_env_masks_secrets(flags):
    result = hwplugin("env", *flags, HF_TOKEN="hf_zq")
    assert "********" in result.stdout
    assert "hf_zq" not in result.stdout + result.stderr


def test_env_shows_a_bad_value_beside_the_rest():
    result = hwplugin("env", HWPLUGIN_BACKEND="[/red]", HWPLUGIN_MLA_CHEK="0", COLUMNS="120")
    assert result.returncode == 2
    assert "[/red]" in result.stdout
    assert "HWPLUGIN_HOST_THREADS" in result.stdout
    assert "Did you mean HWPLUGIN_MLA_CHECK?" in result.stderr
    assert "error: HWPLUGIN_BACKEND='[/red]' is not valid" in result.stderr


def test_patches_lists_every_record():
    report = json.loads(hwplugin("patches", "--json").stdout)
    names = [patch.name for patch in catalogue.PATCHES]
    assert [patch["name"] for patch in report["patches"]] == names
    assert all(patch["reason"] and patch["removable_when"] for patch in report["patches"])
    assert "HWPLUGIN_TRITON_MLA" in [entry["name"] for entry in report["registrations"]]
    table = hwplugin("patches").stdout
    assert all(name in table for name in names)


@pytest.mark.parametrize(
    "arguments",
    [
        ("nonsense",),
        ("doctor", "--report", "/no/such/folder/report.md"),
        ("bench", "serve", "--dtype", "int3"),
        ("bench", "serve", "/no/such/model"),
        ("bench", "dcp", "--heads", "7"),
    ],
)
def test_a_mistake_exits_with_2_and_no_traceback(arguments):
    result = hwplugin(*arguments, HWPLUGIN_BACKEND="host")
    assert result.returncode == 2
    assert arguments[-1] in result.stderr
    assert "Traceback" not in result.stderr


def test_the_command_starts_without_torch_or_vllm():
    code = "import sys, hwplugin.cli; hwplugin.cli.build_app(); "
    code += "print({'torch', 'triton', 'vllm'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
