"""Lets vLLM's MLA kernels run from copies of a few of its files, where vLLM is not installed."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType, SimpleNamespace

from hwplugin.errors import BadInputError

FILES = (
    "vllm/v1/attention/backends/mla/triton_mla.py",
    "vllm/v1/attention/ops/triton_decode_attention.py",
    "vllm/model_executor/warmup/jit_warmup.py",
    "vllm/model_executor/warmup/jit_warmup_triton_helper.py",
    "vllm/v1/attention/ops/flashmla.py",
    "vllm/third_party/flashmla/flash_mla_interface.py",
    "vllm/_flashmla_C.abi3.so",
)


def require_prepared(folder: Path) -> None:
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        raise BadInputError(
            f"--rivals {folder} lacks {missing[0]}.",
            "Fill it with `python scripts/prepare_rivals.py FOLDER` where vLLM is installed.",
        )


def stand_in_for_vllm(folder: Path) -> None:
    """From now on, `vllm` is those files and placeholders. It is for a process of its own."""
    import torch  # the script that fills the folder imports this module too
    import triton

    def is_family(capability: int) -> bool:
        has_gpu = torch.cuda.is_available()
        return has_gpu and torch.cuda.get_device_capability()[0] == capability // 10

    sys.modules.pop("vllm", None)
    sys.meta_path.insert(0, _Finder(folder.absolute()))
    platform = SimpleNamespace(
        is_cuda=lambda: True,
        is_rocm=lambda: False,
        is_xpu=lambda: False,
        is_device_capability_family=is_family,
    )
    # All that the kernels' launchers read at run time. The rest only has to import.
    facts: dict[str, dict[str, object]] = {
        "platforms": {"current_platform": platform},
        "triton_utils": {"HAS_TRITON": True, "triton": triton, "tl": triton.language},
        "v1.worker.workspace": {"is_workspace_manager_initialized": lambda: False},
        "v1.attention.backends.fa_utils": {"flash_attn_supports_mla": lambda: False},
    }
    for name, members in facts.items():
        vars(import_module(f"vllm.{name}")).update(members)


class _Anything(type):
    """A class that can be extended, indexed, called or asked for a member, and that is false."""

    def __getattr__(cls, name: str) -> "_Anything":
        if name.startswith("__"):
            raise AttributeError(name)
        return cls

    def __getitem__(cls, parameters: object) -> "_Anything":
        return cls

    def __call__(cls, *args: object, **kwargs: object) -> "_Anything":
        return cls

    def __bool__(cls) -> bool:
        return False


class _Placeholder(ModuleType):
    def __getattr__(self, name: str) -> _Anything:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Anything(name, (), {})


class _Finder(MetaPathFinder, Loader):
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        *parents, _ = fullname.split(".")
        if fullname.partition(".")[0] != "vllm":
            return None
        copied = PathFinder.find_spec(fullname, [str(self.folder.joinpath(*parents))])
        if copied and copied.has_location:
            return copied
        return ModuleSpec(fullname, self, is_package=True)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Placeholder(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """A placeholder has no code."""
