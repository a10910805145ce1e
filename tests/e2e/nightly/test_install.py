"""A new user's path: a new environment outside the checkout, and `vllm serve` with no flag."""

import subprocess
import sys
import zipfile

import pytest

from hwplugin.harness.server import running_server
from tests.e2e.engine import SMOLLM2, Engine
from tests.environment import REPOSITORY, child_environment

pytestmark = pytest.mark.host_only


def uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", *map(str, arguments)], check=True)


def built_wheel(folder):
    uv("build", "--quiet", "--out-dir", folder, REPOSITORY)  # by way of the source archive
    [wheel] = folder.glob("*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    files = (path for path in (REPOSITORY / "hwplugin").rglob("*.*") if path.suffix != ".pyc")
    sources = {f"hwplugin/csrc/{path.name}" for path in (REPOSITORY / "csrc").iterdir()}
    assert shipped == {str(path.relative_to(REPOSITORY)) for path in files} | sources
    return wheel


def git_url(folder):
    return f"git+{REPOSITORY.as_uri()}"


@pytest.mark.parametrize("source", [built_wheel, git_url])
def test_a_fresh_install_answers_a_chat_request(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    uv("venv", "--quiet", "--python", sys.executable, "env")
    uv(
        "pip",
        "install",
        "--quiet",
        "--compile-bytecode",
        "--python",
        "env/bin/python",
        source(tmp_path),
    )
    log = tmp_path / "server.log"
    with running_server(SMOLLM2, [], log, child_environment(), ["env/bin/vllm"]) as server:
        answer = Engine(server).chat("What is the capital of France?", temperature=0, max_tokens=16)
    assert "Paris" in answer
    assert "hwplugin uses its" in log.read_text()
    assert "could not be built" not in log.read_text()
