"""Python runs this at start-up. It attaches the emulator to the imports of torch and torch_npu."""

import ctypes
import sys
from importlib.machinery import PathFinder


def _as_cpu_build(execute, module):
    execute(module)
    module.cuda = None


def _on_emulator(execute, module):
    import torch

    # The shim's one undefined symbol is in libc10.
    ctypes.CDLL(f"{torch.__path__[0]}/lib/libc10.so", ctypes.RTLD_GLOBAL)
    ctypes.CDLL("liballocator_keys.so").release_allocator_keys()
    execute(module)
    from tests.emulator import activation

    activation.activate()


class _Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        wrapper = {"torch.version": _as_cpu_build, "torch_npu": _on_emulator}.get(name)
        spec = wrapper and PathFinder.find_spec(name, path)
        if spec:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: wrapper(execute, module)
        return spec


sys.meta_path.insert(0, _Finder)
