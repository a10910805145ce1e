"""What `tune` refuses before it starts. The nightly suite runs it from end to end."""

import pytest
from typer.testing import CliRunner

from hwplugin.bench.tune.options import Options
from hwplugin.cli import build_app
from hwplugin.errors import BadInputError
from tests.ut.bench.kernel.test_compile import run_python

BLOCKED = ("vllm", "pydantic", "pynvml", "psutil")


def bare_machine(folder):
    """The settings under which a process and its children can import none of BLOCKED."""
    folder.mkdir()
    for name in BLOCKED:
        (folder / f"{name}.py").write_text(f"raise ModuleNotFoundError('blocked', name='{name}')")
    return {"PYTHONPATH": str(folder), "CUDA_VISIBLE_DEVICES": ""}


def test_without_a_gpu_it_says_so_in_one_sentence(tmp_path):
    flags = ("--out", tmp_path / "out")
    process = run_python("-m", "hwplugin.bench.tune", *flags, **bare_machine(tmp_path / "blocked"))
    assert (process.returncode, process.stdout) == (1, "")
    [line] = process.stderr.splitlines()
    assert line.startswith("error: Tuning needs an NVIDIA GPU")
    assert line.index(".") == len(line) - 1
    assert not (tmp_path / "out").exists()


def test_a_folder_without_the_rivals_names_the_script_that_fills_it(tmp_path):
    flags = ["tune", "--interpret", "--rivals", str(tmp_path)]
    with pytest.raises(BadInputError, match=r"lacks vllm/.*scripts/prepare_rivals\.py"):
        CliRunner().invoke(build_app(), flags, catch_exceptions=False)


@pytest.mark.parametrize("seconds", [-1, 19, 86_401])
def test_a_time_out_of_range(seconds):
    with pytest.raises(BadInputError, match="Give 20 to 86400"):
        Options(seconds=seconds)


def test_another_cards_kernels_are_never_timed_as_this_ones(monkeypatch):
    monkeypatch.setenv("TRITON_OVERRIDE_ARCH", "sm80")
    with pytest.raises(BadInputError, match="TRITON_OVERRIDE_ARCH is set"):
        Options()
