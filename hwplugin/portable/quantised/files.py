"""A checkpoint's tensors by name. A weight and its scales may lie in different files."""

from collections.abc import Iterable, Mapping

import safetensors
from torch import Tensor

from hwplugin.errors import BadInputError


class Files:
    def __init__(self, paths: Iterable[str]) -> None:
        readers = [safetensors.safe_open(path, framework="pt") for path in paths]
        self._readers: Mapping[str, safetensors.safe_open] = {
            name: reader for reader in readers for name in reader.offset_keys()
        }

    @staticmethod
    def damaged(tensor: str, fault: str) -> BadInputError:
        return BadInputError(
            f"The checkpoint's tensor {tensor} {fault}.",
            "Fetch the checkpoint again, or use another of the model's.",
        )

    def __contains__(self, name: str) -> bool:
        return name in self._readers

    def tensor(self, name: str) -> Tensor:
        self.require(name)
        return self._readers[name].get_tensor(name)

    def shape(self, name: str) -> tuple[int, ...]:
        self.require(name)
        return tuple(self._readers[name].get_slice(name).get_shape())

    def require(self, name: str) -> None:
        if name not in self:
            raise self.damaged(name, "is in none of the files")
