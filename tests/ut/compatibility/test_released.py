"""What the last release offered still imports, and still takes the same calls."""

import json
import re
import subprocess
import sys

import pytest

from hwplugin.moved import MOVED
from tests import emulator, stub_driver
from tests.environment import REPOSITORY, child_environment
from tests.ut.compatibility.surface import RELEASED, accepts_every_call_of

MODULES = [old for old in MOVED if ":" not in old]
NAMES = [old.split(":") for old in MOVED if ":" in old]
WITHOUT_A_ROW = """
import runpy, sys
from hwplugin import moved

lost = sys.argv[1].removeprefix("hwplugin.")
moved.MOVED = {old: new for old, new in moved.MOVED.items() if old != lost}
runpy.run_module("tests.ut.compatibility.surface", run_name="__main__")
"""


def losses(*command, **settings):
    process = subprocess.run(
        [sys.executable, *command],
        cwd=REPOSITORY,
        env=child_environment(**settings),
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout.splitlines()[-1])


def test_nothing_that_was_released_is_lost(tmp_path):
    """With both vendors' stand-ins, since some modules load a vendor's library."""
    assert len(RELEASED) == 232
    settings = emulator.environment()
    settings["LD_LIBRARY_PATH"] += f":{stub_driver.build(tmp_path)}"
    assert losses("-m", "tests.ut.compatibility.surface", HWPLUGIN_BACKEND="off", **settings) == []


def test_a_deleted_row_is_noticed():
    path = "hwplugin.diagnostics.isolation"
    assert losses("-c", WITHOUT_A_ROW, path) == [
        f"{path} cannot be imported: No module named '{path}'"
    ]


def test_the_table_holds_only_released_paths_whose_files_are_gone():
    for old in MODULES:
        assert f"hwplugin.{old}" in RELEASED
        assert not list((REPOSITORY / "hwplugin").glob(old.replace(".", "/") + ".py"))
        assert not (REPOSITORY / "hwplugin" / old.replace(".", "/")).exists()


def test_we_use_no_old_path_ourselves():
    """The table would hide one that was forgotten."""
    spellings = [rf"hwplugin\.{re.escape(old)}\b" for old in MODULES]
    spellings += [rf"\b{old.replace('.', '/')}\.py" for old in MODULES]
    for package, _, module in (old.rpartition(".") for old in MODULES):
        spellings.append(rf"from hwplugin\.{package} import (?:\([^)]*|.*)(?<!as )\b{module}\b")
    for module, name in NAMES:
        spellings.append(rf"\b{module.rpartition('.')[2]}\.{name}\b")
        spellings.append(rf"from hwplugin\.{module} import (?:\([^)]*|.*)\b{name}\b")
    old_path = re.compile("|".join(spellings))
    files = [REPOSITORY / "README.md", REPOSITORY / "pyproject.toml"]
    for folder in ("hwplugin", "tests", "docs", "scripts"):
        files += (REPOSITORY / folder).rglob("*")
    found = {
        str(path.relative_to(REPOSITORY)): match[0]
        for path in files
        if path.suffix in (".py", ".md", ".sh", ".toml") and path.parent.name != "compatibility"
        if (match := old_path.search(path.read_text()))
    }
    assert found == {}


@pytest.mark.parametrize(
    ("now", "is_compatible"),
    [
        ("a b= * c", True),
        ("a= b= d= * c= e=", True),
        ("a b= c=", True),
        ("a b * c", False),
        ("a d= b= * c", False),
        ("a b= * c e", False),
        ("a * b= c", False),
        ("x b= * c", False),
        ("a b=", False),
    ],
)
def test_what_counts_as_taking_the_same_calls(now, is_compatible):
    assert accepts_every_call_of(now, "a b= * c") == is_compatible
