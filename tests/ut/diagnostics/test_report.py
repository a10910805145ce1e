"""What `--version` and `doctor --report` say of an installation, and what they keep back."""

import json
import subprocess
from importlib import metadata

import pytest

from hwplugin.diagnostics.finding import Finding, Status
from hwplugin.diagnostics.installation import release
from hwplugin.diagnostics.installation.report import bug_report


def git(folder, *arguments):
    identity = ("-c", "user.name=Test", "-c", "user.email=test@example.com")
    return subprocess.check_output(["git", "-C", folder, *identity, *arguments], text=True)


@pytest.fixture
def project(tmp_path):
    (tmp_path / "file").write_text("first")
    git(tmp_path, "init", "--quiet")
    git(tmp_path, "add", "file")
    git(tmp_path, "commit", "--quiet", "--no-gpg-sign", "--message", "first")
    return tmp_path


@pytest.fixture
def installed(project, monkeypatch):
    """The metadata of a wheel, in a virtual environment inside somebody's git project."""
    info = project / "site-packages/hwplugin-9.8.7.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: hwplugin\nVersion: 9.8.7\n")
    monkeypatch.syspath_prepend(info.parent)
    monkeypatch.setattr(release, "PACKAGE_PARENT", info.parent)
    return info


def test_a_wheel_has_no_commit(installed):
    assert release.describe_release() == "hwplugin 9.8.7"


def test_a_git_url_gives_its_commit(installed):
    origin = {"url": "https://me:pw@example.com/x", "vcs_info": {"commit_id": "0123456789" * 4}}
    (installed / "direct_url.json").write_text(json.dumps(origin))
    assert release.describe_release() == "hwplugin 9.8.7 (commit 012345678901)"


def test_a_checkout_gives_its_commit_and_admits_changes(installed, project, monkeypatch):
    monkeypatch.setattr(release, "PACKAGE_PARENT", project)
    commit = git(project, "rev-parse", "HEAD")[:12]
    assert release.describe_release() == f"hwplugin 9.8.7 (commit {commit})"
    (project / "file").write_text("second")
    assert release.describe_release() == f"hwplugin 9.8.7 (commit {commit}, with local changes)"
    monkeypatch.setenv("PATH", str(project))
    assert release.describe_release() == "hwplugin 9.8.7"


def test_a_report_describes_the_software_and_the_machine():
    report = bug_report([Finding("driver", Status.FAILED, "It is old.", "Upgrade it.")])
    gcc = subprocess.check_output(["gcc", "-dumpfullversion"], text=True).strip()
    lines = report.splitlines()
    assert f"transformers {metadata.version('transformers')}" in lines
    assert any(line.startswith("gcc: ") and gcc in line for line in lines)
    assert {"OS", "CPU", "Memory"} <= {line.partition(":")[0] for line in lines}
    assert "failed  driver: It is old.\n        Remedy: Upgrade it.\n" in report


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("NCCL_DEBUG", "INFO", "INFO"),
        ("HCCL_BUFFSIZE", "200", "200"),
        ("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True", "expandable_segments:True"),
        ("TORCH_NCCL_BLOCKING_WAIT", "1", "1"),
        ("VLLM_MAX_BAD_WORDS_TOTAL_TOKENS", "2048", "2048"),
        ("VLLM_API_KEY", "abc", "********"),
        ("HF_TOKEN", "hf_zq", "********"),
        ("VLLM_DP_MASTER_IP", "gpu07.corp.example", "<address>"),
        ("VLLM_RAY_DP_PLACEMENT_NODE_IPS", "gpu07.corp.example", "<address>"),
        ("VLLM_ASSETS_CACHE", "s3://10.1.2.3/x", "s3://<address>/x"),
        ("VLLM_ASSETS_CACHE", "s3://me:pw@10.1.2.3/x", "********"),
        ("VLLM_EXTRA_ARGS", "--max-num-seqs 8", "--max-num-seqs 8"),
        ("VLLM_EXTRA_ARGS", "--max-num-seqs 8 --api-key abc", "********"),
        ("VLLM_EXTRA_ARGS", '["--hf-token", "abc"]', "********"),
        ("VLLM_MODEL", "https://example.com/m?X-Amz-Signature=abc", "********"),
        ("VLLM_REDIS_PASS", "abc", "********"),
        ("VLLM_SHARED_EXPERTS_STREAM_TOKEN_THRESHOLD", "256", "256"),
        ("UNRELATED", "private", None),
    ],
)
def test_a_report_lists_the_variables_that_matter_without_secrets(monkeypatch, name, value, shown):
    monkeypatch.setenv(name, value)
    lines = [line for line in bug_report([]).splitlines() if line.startswith(f"{name}=")]
    assert lines == ([f"{name}={shown}"] if shown else [])
