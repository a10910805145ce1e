"""The config of a checkpoint that the user does not have yet, for `--weights`."""

from collections.abc import Mapping

from hwplugin.errors import BadInputError
from hwplugin.hardware.records import BackendRecord
from hwplugin.topology.models import modelslim
from hwplugin.topology.models.config import TEXT_CONFIGS

FORMATS = ("bf16", "fp8", "w8a8", "w4a8", "int4")
_KEY = "quantization_config"
_GROUP = 128


def with_weights(
    config: Mapping[str, object], name: str, hardware: BackendRecord
) -> dict[str, object]:
    """As the usual tool for this hardware would write it, with every linear layer quantised."""
    if name not in FORMATS:
        raise BadInputError(f"weights is {name!r}.", f"Give one of {', '.join(FORMATS)}.")
    plain = {
        key: _without_quantisation(value) if key in TEXT_CONFIGS else value
        for key, value in config.items()
        if key != _KEY
    }
    return plain if name == "bf16" else plain | {_KEY: _settings(name, hardware)}


def _without_quantisation(nested: object) -> object:
    if not isinstance(nested, dict):
        return nested
    return {key: value for key, value in nested.items() if key != _KEY}


def _settings(name: str, hardware: BackendRecord) -> dict[str, object]:
    int4 = {"type": "int", "num_bits": 4, "group_size": _GROUP}
    if name == "fp8":
        return {"quant_method": "fp8", "weight_block_size": [_GROUP, _GROUP]}
    if name == "int4":
        return _compressed_tensors(int4, None)
    if not hardware.has_vllms_kernels:
        experts = {"re:.*\\.experts": modelslim.Kind.W4A8} if name == "w4a8" else {}
        layers = experts | {"Linear": modelslim.Kind.W8A8_DYNAMIC}
        return {"quant_method": modelslim.METHOD, "layers": layers}
    if name == "w4a8":
        return _compressed_tensors(int4, {"type": "float", "num_bits": 8, "dynamic": True})
    int8 = {"type": "int", "num_bits": 8}
    return _compressed_tensors(int8, int8 | {"dynamic": True})


def _compressed_tensors(weights: object, inputs: object) -> dict[str, object]:
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"weights": weights, "input_activations": inputs}},
    }
