"""A new user's path: a new environment outside the checkout, and `vllm serve` with no flag."""

import json
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from hwplugin.harness.server import running_server
from tests.e2e.engine import MAIN_BRANCH, SMOLLM2, Engine
from tests.environment import REPOSITORY, child_environment
from tests.ut.topology.configs import DENSE

pytestmark = pytest.mark.host_only

NEWEST_PYTHON = "3.14"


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


def editable(folder):
    return f"--editable={REPOSITORY}"


def this_python(folder):
    return sys.executable


def newest_python(folder):
    """The last that the manual claims."""
    if found := shutil.which(f"python{NEWEST_PYTHON}"):
        return found
    if not shutil.which("micromamba"):
        pytest.skip(f"needs python{NEWEST_PYTHON} on the PATH, or micromamba to fetch it")
    package = f"python={NEWEST_PYTHON}"
    command = ["micromamba", "create", "-qy", "-p", folder / "python", "-c", "conda-forge", package]
    subprocess.run(command, check=True)
    return folder / "python/bin/python"


def test_the_manual_claims_no_newer_python():
    for page in ("README.md", "docs/install.md"):
        assert f"Python 3.11 to {NEWEST_PYTHON}" in (REPOSITORY / page).read_text()


@pytest.mark.parametrize(
    ("source", "python"),
    [(built_wheel, newest_python), (git_url, this_python), (editable, this_python)],
)
def test_a_fresh_install_builds_its_c_code_and_answers(tmp_path, monkeypatch, source, python):
    monkeypatch.chdir(tmp_path)
    uv("venv", "--quiet", "--python", python(tmp_path), "env")
    uv("pip", "install", "--quiet", "--python", "env/bin/python", source(tmp_path))
    log, cache = tmp_path / "server.log", tmp_path / "cache"
    # Neither an earlier build nor the checkout may stand in for what was installed.
    environment = child_environment(HWPLUGIN_CACHE_DIR=str(cache), PYTHONPATH="")
    with running_server(SMOLLM2, MAIN_BRANCH, log, environment, ["env/bin/vllm"]) as server:
        answer = Engine(server).chat("What is the capital of France?", temperature=0, max_tokens=16)
    assert "Paris" in answer
    assert "hwplugin uses HWPLUGIN_HOST_ATTN" in log.read_text()
    assert list(cache.glob("host_decode-*.so"))
    shutil.rmtree("env")  # several GB


def test_the_planner_installs_alone_as_the_manual_says(tmp_path):
    page = (REPOSITORY / "docs/planner.md").read_text()
    command = re.search(r"```bash\n(pip install .*)\n```", page)[1].split()
    uv("venv", "--quiet", "--seed", "--python", sys.executable, tmp_path / "env")
    environment = child_environment(PYTHONPATH="")

    def run(program, *words, folder=tmp_path, stdin=""):
        command = [tmp_path / "env/bin" / program, *words]
        return subprocess.check_output(command, cwd=folder, env=environment, input=stdin, text=True)

    run(*command, folder=REPOSITORY)
    installed = run("pip", "freeze").lower()
    assert "torch" not in installed
    assert "vllm" not in installed
    (tmp_path / "config.json").write_text(json.dumps(DENSE))
    verdict = run("hwplugin", "check", "--device", "h200", stdin="vllm serve . -tp 2")
    assert verdict.startswith("TP2 on 2 x h200 works.")
    run("hwplugin", "plan", ".", "--device", "ascend-910b", "--output", "plan.json")
    assert "vllm serve" in run("hwplugin", "export", "plan.json")
    assert "topology" in run("hwplugin", "--help")
