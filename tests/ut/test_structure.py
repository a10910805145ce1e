"""The rules of the source tree that import-linter cannot state."""

import ast
import tomllib
from collections import Counter

import pytest

from hwplugin import envs
from hwplugin.hardware.catalogue import RECORDS
from hwplugin.hardware.records import Backend
from tests.environment import REPOSITORY

PACKAGE = REPOSITORY / "hwplugin"
SOURCES = [path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py")]
MOST_MODULES = 16
NAMES = {backend.value for backend in Backend}
VENDORS_OWN = (
    "backends/",
    "hardware/",
    "diagnostics/installation/devices.py",
    "diagnostics/selftest/ascend.py",
    "topology/machines/smi_tables.py",
)


def test_no_folder_is_crowded():
    counts = Counter(str(path.parent) for path in SOURCES)
    assert {name: n for name, n in counts.items() if n > MOST_MODULES and name != "cli"} == {}


def backends_named_in(nodes):
    found = set()
    for node in (inner for outer in nodes if outer for inner in ast.walk(outer)):
        spelled = (getattr(node, field, None) for field in ("attr", "id"))
        found |= {word.lower() for word in spelled if word and word.isupper()} & NAMES
        if isinstance(node, ast.Constant) and node.value in NAMES:
            found.add(node.value)
    return found


def is_a_branch_on_a_backend(node):
    """A comparison, a case or a table. torch's own `device.type` is no backend's name."""
    if isinstance(node, ast.Compare):
        return getattr(node.left, "attr", "") != "type" and bool(backends_named_in([node]))
    if isinstance(node, ast.MatchValue):
        return bool(backends_named_in([node]))
    return isinstance(node, ast.Dict) and len(backends_named_in(node.keys)) > 1


def branches_in(source):
    return [
        ast.unparse(node) for node in ast.walk(ast.parse(source)) if is_a_branch_on_a_backend(node)
    ]


def test_shared_code_never_branches_on_a_backends_name():
    shared = (path for path in SOURCES if not str(path).startswith(VENDORS_OWN))
    found = {str(path): branches_in((PACKAGE / path).read_text()) for path in shared}
    # This one asks whether a torch device is CUDA's, from its text.
    assert found.pop("diagnostics/meta_device/stand_ins.py") == ["'cuda' in str(device)"]
    assert {path: branches for path, branches in found.items() if branches} == {}


@pytest.mark.parametrize(
    "source",
    [
        "x = backend == 'ascend'",
        "x = case.backend is Backend.HOST",
        "x = (backend, stage) == (HOST, 'device')",
        "x = backend in (Backend.CUDA, other)",
        "x = {'cuda': 1, 'host': 2}[backend]",
        "match backend:\n case 'cuda': pass",
    ],
)
def test_each_kind_of_branch_is_noticed(source):
    assert branches_in(source)


def test_every_backend_has_a_record_and_can_be_asked_for():
    assert list(RECORDS) == list(Backend)
    assert envs.BACKEND.type.choices == (envs.AUTO, *Backend, "off")


def test_the_planner_alone_is_the_same_package_without_vllm():
    whole, alone = (
        tomllib.loads((REPOSITORY / folder / "pyproject.toml").read_text())["project"]
        for folder in ("", "planner-only")
    )
    assert alone["dependencies"] == [one for one in whole["dependencies"] if "vllm" not in one]
    assert alone["version"] == f"{whole['version']}+planner"
    assert alone["requires-python"] == whole["requires-python"]
