"""The sizes of well-known models, so that the planner can say which fit without the hub."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from hwplugin.hardware.records import BackendRecord
from hwplugin.topology.models.wished import with_weights

SHAPES_FILE = Path(__file__).with_name("shapes.json")
# What people make of a checkpoint, the most exact first.
_PRECISIONS = {
    "bf16": ("bf16", "fp8", "w8a8", "int4"),
    "fp8": ("fp8", "w8a8", "int4"),
    "int4": ("int4",),
    "mxfp4": ("bf16", "mxfp4"),
}


@dataclass(frozen=True)
class Shape:
    name: str
    hub_id: str
    published: str  # the precision of that checkpoint
    shape: Mapping[str, object]  # the keys of a config that the planner reads

    @property
    def precisions(self) -> tuple[str, ...]:
        return _PRECISIONS[self.published]

    def config(self, precision: str, hardware: BackendRecord) -> dict[str, object]:
        """A shape records its quantisation where that spares some of the layers."""
        if precision == self.published and "quantization_config" in self.shape:
            return dict(self.shape)
        return with_weights(self.shape, precision, hardware)


def shapes() -> list[Shape]:
    return [Shape(**entry) for entry in json.loads(SHAPES_FILE.read_bytes())]
