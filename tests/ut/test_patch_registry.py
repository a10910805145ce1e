import sys
from dataclasses import replace
from types import ModuleType

import pytest

from hwplugin.errors import InstallationError
from hwplugin.hardware.records import Backend
from hwplugin.patch.registry import ABSENT, Patch, Phase, apply_patches

PATCH = Patch(
    name="greeting",
    target="victim:greet",
    replacement="victim:shout",
    phase=Phase.WORKER,
    backends=frozenset({Backend.HOST}),
    signature="(name)",
    reason="A test.",
    removable_when="never.",
)
SOURCE = """
def greet(name): return "hello"
def shout(name): return "HELLO"
class Base:
    def greet(self): return "inherited"
class Child(Base): pass
"""


@pytest.fixture
def victim(monkeypatch):
    module = ModuleType("victim")
    exec(SOURCE, vars(module))
    monkeypatch.setitem(sys.modules, "victim", module)
    return module


def test_applying_twice_and_undoing_once_restores_everything(victim):
    before = dict(vars(victim))
    PATCH.apply()
    PATCH.apply()
    assert victim.greet("x") == "HELLO"
    assert PATCH.is_applied()
    PATCH.undo()
    PATCH.undo()
    assert vars(victim) == before


def test_undo_uncovers_an_inherited_attribute(victim):
    patch = replace(PATCH, target="victim:Child.greet", signature="(self)")
    patch.apply()
    assert (victim.Child().greet(), victim.Base().greet()) == ("HELLO", "inherited")
    patch.undo()
    assert "greet" not in vars(victim.Child)


def test_a_patch_may_add_a_name(victim):
    patch = replace(PATCH, target="victim:wave", signature=ABSENT)
    patch.apply()
    assert victim.wave is victim.shout
    patch.undo()
    assert not hasattr(victim, "wave")


@pytest.mark.parametrize(
    ("change", "found"),
    [
        ({"signature": "(name, loudly)"}, r"is \(name\)"),
        ({"signature": ABSENT}, r"is \(name\)"),
        ({"target": "victim:renamed"}, "is absent"),
        ({"target": "victim:Gone.greet"}, "is unreachable"),
        ({"target": "victim.gone:greet"}, "is unreachable"),
    ],
)
def test_a_moved_target_names_the_patch_and_applies_nothing(victim, change, found):
    moved = replace(PATCH, name="moved-one", **change)
    with pytest.raises(InstallationError, match=f"'moved-one' has moved.*{found}"):
        apply_patches([PATCH, moved], Backend.HOST)
    assert victim.greet("x") == "hello"


def test_another_backends_patch_is_left_alone(victim):
    apply_patches([PATCH], Backend.CUDA)
    assert victim.greet("x") == "hello"
    apply_patches([PATCH], Backend.HOST)
    assert victim.greet("x") == "HELLO"
