"""An NPU worker that measures the floats which it holds while it loads, on any device."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hwplugin.backends.ascend.worker import AscendWorker


class LiveFloats(TorchDispatchMode):
    """Counts the values of 16 bits or more that operators have made, until they are freed."""

    def __init__(self):
        super().__init__()
        self.live = self.most = 0
        self._counted = weakref.WeakSet()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            is_float = isinstance(tensor, torch.Tensor) and tensor.is_floating_point()
            if is_float and tensor.element_size() > 1 and not operator.is_view:
                self._count(tensor.untyped_storage(), tensor.element_size())
        return result

    def _count(self, storage, element_size):
        if storage not in self._counted:
            self._counted.add(storage)
            self._add(count := storage.nbytes() // element_size)
            weakref.finalize(storage, self._add, -count)

    def _add(self, count):
        self.live += count
        self.most = max(self.most, self.live)


class MeasuringWorker(AscendWorker):
    def load_model(self, **options):
        from hwplugin.portable.quantised.converted_loader import ConvertingLoader

        load = ConvertingLoader.load_model

        def measured(loader, *args, **kwargs):
            with LiveFloats() as floats:
                model = load(loader, *args, **kwargs)
            self._floats = {"passing": floats.most - floats.live, "kept": floats.live}
            return model

        ConvertingLoader.load_model = measured
        super().load_model(**options)

    def floats_while_loading(self):
        return self._floats
