"""Fits an EAGLE-3 draft to a target that QuaRot has rotated since the draft was trained.

The target's hidden states and embeddings are the original ones times a rotation. Left alone, the
draft would read them as noise, and the only sign would be that its guesses are rejected.
"""

from collections.abc import Iterable

from torch import Tensor

from hwplugin.errors import UnsupportedError
from hwplugin.portable.quantised.translation import NamedTensors

ROTATION = "global_rotation"  # its name in the file
EMBEDDINGS = "embed_tokens.weight"
_MIXER = "fc.weight"
_HEAD = "lm_head.weight"
_NORMS_BEFORE_THE_MIXER = ("input_norm.", "fc_norm.")
_REMEDY = "Use another draft, or a checkpoint of the model without QuaRot."


def fit(draft: Iterable[tuple[str, Tensor]], rotation: Tensor, embeddings: Tensor) -> NamedTensors:
    """`embeddings` are the target's. A draft that has none would be given them as they are."""
    names = set()
    for name, tensor in draft:
        names.add(name)
        if name.startswith(_NORMS_BEFORE_THE_MIXER):
            raise UnsupportedError(
                f"The draft's {name} cannot be applied to states that QuaRot has rotated.", _REMEDY
            )
        if name == _MIXER:  # it reads several layers' states side by side
            tensor = (tensor.float().unflatten(1, (-1, len(rotation))) @ rotation).flatten(1)
        yield name, tensor
    for needed in sorted({_MIXER, _HEAD} - names):
        raise UnsupportedError(f"The draft has no {needed}, which it needs under QuaRot.", _REMEDY)
    if EMBEDDINGS not in names:
        yield EMBEDDINGS, embeddings.float() @ rotation.T
