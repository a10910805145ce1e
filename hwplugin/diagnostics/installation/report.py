"""What a bug report needs, as text that is safe to share. It imports neither torch nor vLLM."""

import os
import platform
import re
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

from hwplugin import envs
from hwplugin.detect import installed_version
from hwplugin.diagnostics.finding import Finding, redact
from hwplugin.diagnostics.installation.machine import find_nvcc
from hwplugin.diagnostics.installation.release import describe_release
from hwplugin.topology.machines.devices import GIB
from hwplugin.topology.serving.arguments import is_credential

PACKAGES = ("vllm", "torch", "torch-npu", "triton", "transformers", "xgrammar", "ray")
VARIABLE_PREFIXES = (
    *(envs.PREFIX, "VLLM_", "TORCH", "PYTORCH_", "TRITON_", "OMP_"),
    *("NCCL_", "HCCL_", "GLOO_", "CUDA_", "ASCEND_"),
)
PROGRAM_SECONDS = 10
CPU_INFO = Path("/proc/cpuinfo")
# `redact` finds secrets by their values, so it must let short ones pass. TOKENS is a count.
_HOLDS_A_SECRET = re.compile(
    r"TOKEN(?!S|IZER|_THRESHOLD)|KEY|SECRET|PASSW|_PASS$|_PWD$|CREDENTIAL|AUTH", re.IGNORECASE
)
# `redact` knows this machine's name, but not those of the others.
_NAMES_A_HOST = re.compile(r"_(IPS?|ADDR|ADDRESS|HOST|SERVER|ENDPOINT|URL|COMM_ID)$")
_WORD = re.compile(r"[\w.=+-]+")
# An Arm processor has a part number and no name.
_CPU_MODEL = re.compile(r"^(?:model name|CPU part)\s*: (.*)", re.MULTILINE)


def format_finding(finding: Finding) -> str:
    line = f"{finding.status:8}{finding.name}: {finding.detail}"
    return f"{line}\n{'':8}Remedy: {finding.remedy}" if finding.remedy else line


def bug_report(findings: Iterable[Finding]) -> str:
    sections = {
        "Software": _software(),
        "Machine": _machine(),
        "Environment variables": _variables(),
        "Checks": map(format_finding, findings),
    }
    return redact("\n".join(_section(title, lines) for title, lines in sections.items()))


def _section(title: str, lines: Iterable[str]) -> str:
    body = "\n".join(lines) or "none"
    return f"## {title}\n\n```text\n{body}\n```\n"


def _software() -> Iterator[str]:
    yield describe_release()
    yield f"Python {platform.python_version()}"
    for package in PACKAGES:
        yield f"{package} {installed_version(package) or 'is not installed'}"


def _machine() -> Iterator[str]:
    yield f"OS: {_distribution()}, {platform.platform()}"
    yield f"CPU: {_cpu_model()}, {os.cpu_count()} logical core(s)"
    yield f"Memory: {psutil.virtual_memory().total / GIB:.1f} GiB"
    for compiler in ("gcc", "g++", find_nvcc()):
        yield f"{Path(compiler).name}: {_version_of(compiler)}"


def _variables() -> Iterator[str]:
    for name, text in sorted(envs.for_child().items()):
        declared = envs.env_variables.get(name)
        if not (declared or name.startswith(VARIABLE_PREFIXES)):
            continue
        is_secret = _HOLDS_A_SECRET.search(name) or (declared and declared.sensitive)
        # Container images pass whole command lines in variables such as VLLM_EXTRA_ARGS.
        if is_secret or _holds_a_credential(text):
            yield f"{name}={envs.MASK}"
        elif _NAMES_A_HOST.search(name) and text != "127.0.0.1":
            yield f"{name}=<address>"
        else:
            yield f"{name}={text}"


def _holds_a_credential(text: str) -> bool:
    """The words are those of a command line, whether a shell or a JSON list quotes them."""
    return any(map(is_credential, (text, *_WORD.findall(text))))


def _distribution() -> str:
    try:
        return platform.freedesktop_os_release()["PRETTY_NAME"]
    except OSError:
        return platform.system()


def _cpu_model() -> str:
    try:
        model = _CPU_MODEL.search(CPU_INFO.read_text(errors="replace"))
    except OSError:
        model = None
    return f"{model[1]} ({platform.machine()})" if model else platform.machine()


def _version_of(compiler: str) -> str:
    """The first line that holds a version number."""
    try:
        output = subprocess.check_output(
            [compiler, "--version"], text=True, errors="replace", timeout=PROGRAM_SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        return "not found, or it does not run"
    line = re.search(r".*\d\.\d.*", output)
    return line[0] if line else "of unknown version"
