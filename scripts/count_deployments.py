"""Counts how many of a list of deployments the support table allows on Ascend.

Usage: python scripts/count_deployments.py DEPLOYMENTS.json

The file is a list of objects, each with a `checkpoint`, a `chip`, and a list of `needs`.
"""

import json
import sys
from collections import Counter
from pathlib import Path
from types import MappingProxyType

from hwplugin.hardware import ascend
from hwplugin.topology import support

OTHER_CHIPS = ("310P", "950")
SPARSE_CHECKPOINTS = ("DeepSeek-V3.2", "GLM-5")
# A checkpoint loads without these.
SPEED_OPTIONS = MappingProxyType(
    {
        "graphs": support.GRAPHS,
        "graphs-with-drafts": support.GRAPHS_WITH_DRAFTS,
        "mtp": support.DRAFTS,
        "eagle3": support.EAGLE3,
        "dflash": support.OTHER_DRAFTS,
        "dspark": support.OTHER_DRAFTS,
        "pd": support.BLOCK_TRANSFER,
        "kv-offload": support.KV_TRANSFER,
        "encoder-disaggregation": support.KV_TRANSFER,
        "eplb": support.EPLB,
        "dcp": support.DCP,
        "kv-c8": support.QUANTISED_CACHE,
        "context-over-256k": support.LONG_CONTEXT,
    }
)
# A need that is not here counts as refused.
FEATURES = MappingProxyType(
    {
        **SPEED_OPTIONS,
        "modelslim-w8a8": support.MODELSLIM,
        "modelslim-w4a8": support.MODELSLIM,
        "compressed-tensors-int4": support.INT4,
        "compressed-tensors-w4a8": support.OTHER_QUANTISATION,
        "linear-attention": support.DELTA_NET,
        "vision": support.IMAGES,
        "audio": support.MEDIA,
        "pooling": support.POOLING,
        "sinks": support.DENSE,
        "encoder-decoder": support.ENCODER_DECODER,
        "deepseek-v4": support.OTHER_SPARSE_MLA,
    }
)


def refused(needs: list[str], checkpoint: str = "") -> set[str]:
    features = dict(FEATURES)
    if checkpoint.startswith(SPARSE_CHECKPOINTS):
        features["kv-c8"] = support.INT8_SPARSE_CACHE
    if {"kv-c8", "linear-attention", "pooling"} & set(needs):
        features["pd"] = support.OTHER_BLOCK_TRANSFER
    return {x for x in needs if x not in features or features[x].is_refused_by(ascend.A2)}


def main(path: str) -> None:
    deployments = [x for x in json.loads(Path(path).read_bytes()) if x["chip"] not in OTHER_CHIPS]
    lacks = [(x["checkpoint"].lower(), refused(x["needs"], x["checkpoint"])) for x in deployments]
    checkpoints = {name for name, _ in lacks}
    loading = {name for name, lack in lacks if lack <= SPEED_OPTIONS.keys()}
    print(f"{len(loading)} of {len(checkpoints)} checkpoints load.")
    print(f"{sum(not lack for _, lack in lacks)} of {len(lacks)} deployments run as written.")
    for need, count in Counter(need for _, lack in lacks for need in sorted(lack)).most_common():
        print(f"{count} need {need}.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
