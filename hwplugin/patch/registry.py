"""The record of one patch, and how it is checked, applied and undone."""

import inspect
import pkgutil
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, Self

from hwplugin.detect import REINSTALL
from hwplugin.errors import InstallationError
from hwplugin.hardware.records import Backend

# Stands for a signature where Python cannot report one, as for classes written in C.
OPAQUE = "(...)"
# Stands for a signature where the patch adds a name that the target's owner lacks.
ABSENT = "absent"
# Stands for a signature where the target is a table, not a function.
DATA = "data"


class Phase(StrEnum):
    PLATFORM = "platform"  # every vLLM process
    COMMAND = "command"  # the first process of the `vllm` command
    WORKER = "worker"  # workers only, before the worker class is imported
    MODEL = "model"  # any process, as it loads the class of a model that needs the patch
    RAY = "ray"  # Ray's worker processes, before they run any of vLLM


def signature_of(target: Any) -> str:
    """Parameter names in order, such as `(self, stream)`."""
    if not callable(target):
        return DATA
    try:
        return f"({', '.join(inspect.signature(target).parameters)})"
    except ValueError:
        return OPAQUE


@dataclass(frozen=True)
class _Original:
    """What undo puts back. The owner did not hold a name that was inherited or absent."""

    held_by_owner: bool
    value: Any


@dataclass(frozen=True, kw_only=True)
class Patch:
    """Replaces one attribute. Both paths are written `package.module:Owner.attribute`."""

    name: str
    target: str
    replacement: str
    phase: Phase
    backends: frozenset[Backend]
    signature: str
    reason: str
    removable_when: str

    def for_backends(self, backends: frozenset[Backend], name: str, replacement: str) -> Self:
        """The same target, where other backends have a replacement of their own."""
        return replace(self, backends=backends, name=name, replacement=replacement)

    def check(self) -> None:
        """Raise unless the target is what this patch was written against."""
        try:
            owner, attribute = self._locate()
            if self.is_applied():
                return
            found = signature_of(getattr(owner, attribute)) if hasattr(owner, attribute) else ABSENT
        except (ImportError, AttributeError, TypeError) as error:
            found = f"unreachable ({error})"
        if found != self.signature:
            raise InstallationError(
                f"The target of patch {self.name!r} has moved: {self.target} should be "
                f"{self.signature}, but is {found}.",
                f"{REINSTALL} Or set HWPLUGIN_BACKEND=off.",
            )

    def is_applied(self) -> bool:
        return self._original_attribute in vars(self._locate()[0])

    def apply(self) -> None:
        self.check()
        if self.is_applied():
            return
        owner, attribute = self._locate()
        replacement = pkgutil.resolve_name(self.replacement)
        # Kept on the owner, so that "applied" is true exactly where the patch is: it is
        # inherited by a forked worker, and not by a spawned one.
        original = _Original(attribute in vars(owner), vars(owner).get(attribute))
        setattr(owner, self._original_attribute, original)
        setattr(owner, attribute, replacement)

    def undo(self) -> None:
        if not self.is_applied():
            return
        owner, attribute = self._locate()
        original: _Original = getattr(owner, self._original_attribute)
        delattr(owner, self._original_attribute)
        if original.held_by_owner:
            setattr(owner, attribute, original.value)
        else:
            delattr(owner, attribute)

    def _locate(self) -> tuple[Any, str]:
        module, _, path = self.target.partition(":")
        owner_path, _, attribute = path.rpartition(".")
        return pkgutil.resolve_name(f"{module}:{owner_path}"), attribute

    @property
    def _original_attribute(self) -> str:
        return f"_hwplugin_original_{self._locate()[1]}"


def apply_patches(patches: Iterable[Patch], backend: Backend) -> None:
    """Apply a backend's patches: all of them, or none if a target has moved."""
    selected = [patch for patch in patches if backend in patch.backends]
    for patch in selected:
        patch.check()
    for patch in selected:
        patch.apply()


@dataclass(frozen=True)
class Registration:
    """One of our classes or tables, handed to a hook that vLLM offers for it."""

    name: str
    path: str  # package.module.attribute, as vLLM spells class paths
    backends: frozenset[Backend]


@dataclass(frozen=True, kw_only=True)
class Installs:
    """What one backend puts into vLLM."""

    patches: tuple[Patch, ...] = ()
    attention_backends: tuple[Registration, ...] = ()
    layers: tuple[Registration, ...] = ()  # each named after the vLLM class that it stands in for
    linear_kernels: tuple[Registration, ...] = ()  # each named after the kind of layer it serves
