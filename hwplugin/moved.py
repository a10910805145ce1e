"""Keeps the import paths of earlier releases working. Our own code uses only today's paths."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import MappingProxyType, ModuleType

# Each released module that has moved, and where it is now. Both are under `hwplugin`.
MOVED = MappingProxyType(
    {
        "diagnostics.isolation": "harness.isolation",
    }
)
_PACKAGE = "hwplugin."


class OldPathImporter:
    """Gives the module itself under its old name, so that its classes and state exist once."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname.startswith(_PACKAGE) and fullname.removeprefix(_PACKAGE) in MOVED:
            return ModuleSpec(fullname, self)  # type: ignore[arg-type]  # importlib.abc is slow
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes an empty one, which `exec_module` replaces."""

    def exec_module(self, module: ModuleType) -> None:
        new_path = _PACKAGE + MOVED[module.__name__.removeprefix(_PACKAGE)]
        sys.modules[module.__name__] = import_module(new_path)
