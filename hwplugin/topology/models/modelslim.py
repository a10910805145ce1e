"""The description of a checkpoint from ModelSlim, Huawei's quantisation tool.

It gives each tensor a type. The planner and the engine both read it here, and so refuse alike.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Self

from hwplugin.topology.files import read_json
from hwplugin.topology.usage import DUMMY_WEIGHTS

DESCRIPTION_FILE = "quant_model_description.json"
ROTATION_FILE = "optional/quarot.safetensors"
MAX_DESCRIPTION_MIB = 128  # a line for each of Kimi's 280,000 tensors takes about 25
METHOD = "modelslim"  # also the --load-format that the engine turns to
LOAD_FORMATS = ("auto", "hf", "safetensors", METHOD)
LOAD_FORMAT_REMEDY = "Serve it from a folder or a hub id, with no --load-format."


class Kind(StrEnum):
    """The types of a weight that are served."""

    FLOAT = "FLOAT"
    W8A8 = "W8A8"
    W8A8_DYNAMIC = "W8A8_DYNAMIC"
    W8A8_MIX = "W8A8_MIX"
    W8A16 = "W8A16"
    W4A8 = "W4A8_DYNAMIC"


REMEDY = f"Use a checkpoint whose types are among {', '.join(Kind)}, with one scale for each row."
# Scales for an int8 cache and for int8 attention. Both stay in 16 bits, and so need none.
_CACHE_TYPES = frozenset({"C8", "FAQuant"})
_KNOWN_TYPES = _CACHE_TYPES | {kind.value for kind in Kind}
# Older releases save each smoothed norm a second time.
_SECOND_COPIES = ("norm.module.weight", "norm.module.bias")
_EXPERT = re.compile(r"(?<=\.experts)\.\d+\..*")
_UNSERVED_TENSORS = (
    (re.compile(r"\.weight_scale_second$"), "scales a group of 4-bit weights"),
    (re.compile(r"\.(div\.mul_scale|svd_lowrank_l1)$"), "transforms activations as the model runs"),
    (
        re.compile(r"\.(experts\.\d+\.\w+|mlp\.gate|kv_b_proj|wk|weights_proj)\.bias$"),
        "is a bias for a layer that adds none",
    ),
)


@dataclass(frozen=True)
class Description:
    types: Mapping[str, str]  # by tensor
    has_groups: bool  # of inputs, each with a scale of its own
    rotates_online: bool
    rotates_for_drafts: bool
    is_rotated: bool = False  # by QuaRot, whose matrix is then in ROTATION_FILE

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.of(read_json(path, f"ModelSlim's {DESCRIPTION_FILE}", MAX_DESCRIPTION_MIB))

    @classmethod
    def of(cls, content: Mapping[str, object]) -> Self:
        # The other entries are settings, some of which stand under a layer's name.
        types = {
            name: str(kind)
            for name, kind in content.items()
            if "." in name and not name.endswith("quant_type")
        }
        metadata = content.get("metadata")
        optional = content.get("optional")
        return cls(
            types,
            has_groups=content.get("group_size") not in (None, 0, -1),
            rotates_online=isinstance(metadata, dict) and bool(metadata.get("quarot")),
            rotates_for_drafts=content.get("is_rot_used") is True,
            is_rotated=isinstance(optional, dict) and "quarot" in optional,
        )

    def is_unneeded(self, tensor: str) -> bool:
        return self.types.get(tensor) in _CACHE_TYPES or tensor.endswith(_SECOND_COPIES)

    def kind_of(self, module: str) -> Kind:
        """Call it only where there is no objection."""
        return Kind(self.types.get(f"{module}.weight", Kind.FLOAT))

    def modules(self) -> list[str]:
        """Those that have a weight."""
        weights = (name for name in self.types if name.endswith(".weight"))
        return [name.removesuffix(".weight") for name in weights if not self.is_unneeded(name)]

    def quantised_layers(self) -> dict[str, str]:
        """The type of each, with a layer's routed experts as one. Those that mix are left out."""
        found: dict[str, set[str]] = {}
        for module in self.modules():
            found.setdefault(layer_of(module), set()).add(self.types[f"{module}.weight"])
        return {
            layer: min(kinds)
            for layer, kinds in found.items()
            if len(kinds) == 1 and kinds != {Kind.FLOAT}
        }

    def objection(self) -> str:
        """Why it cannot be served, or else empty."""
        for name, kind in self.types.items():
            if kind not in _KNOWN_TYPES:
                return f"The ModelSlim tensor {name} has the type {kind:.40}, which is not served."
            if self.has_groups and kind in (Kind.W8A16, Kind.W8A8_DYNAMIC):
                return f"The ModelSlim tensor {name} is {kind} by group, which is not served."
        for pattern, purpose in _UNSERVED_TENSORS:
            if found := next(filter(pattern.search, self.types), None):
                return f"The ModelSlim tensor {found} {purpose}, which is not served."
        if self.rotates_online:
            return (
                "This ModelSlim checkpoint needs QuaRot's online rotations, which are not served."
            )
        return ""


def load_format_objection(load_format: str) -> str:
    if load_format in (*LOAD_FORMATS, DUMMY_WEIGHTS):
        return ""
    return f"The load format {load_format} cannot read a ModelSlim checkpoint."


def layer_of(module: str) -> str:
    """vLLM holds all the routed experts of a layer in one module."""
    return _EXPERT.sub("", module)
