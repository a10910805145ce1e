"""Every variant that `hwplugin tune` may pick compiles within its card's limits, and is right."""

import json

import pytest
import torch

from hwplugin.bench.tune.subject import variants
from hwplugin.kernels.mla.candidates import candidates
from hwplugin.kernels.mla.decode import NATIVE_FP8_CAPABILITY
from hwplugin.kernels.mla.tiling import KNOWN_CARDS, Workload
from tests.environment import HAS_NVIDIA_GPU
from tests.ut.bench.kernel.test_compile import SHARED_LIMITS, run_python
from tests.ut.kernels.mla.test_tilings import assert_variant_matches

COMPILE = """
import json, sys
from hwplugin.bench.tune.compiling import compile_variant
from hwplugin.bench.tune.subject import KV_DTYPES, variants
from hwplugin.kernels.mla.tiling import KNOWN_CARDS

HALF = {"plain": "fp16", "fp8": "fp8-fp16", "packed": "fp8_ds_mla-fp16"}
target, dtype, family = sys.argv[1:]
card, names = KNOWN_CARDS[target], HALF if dtype == "fp16" else KV_DTYPES
print(json.dumps({
    str(one): compile_variant(one, card, card.capability, names[one.cache_format])
    for one in variants(card)
    if one.family == family
}))
"""


def compiled(target, dtype="bf16", family="dense"):
    process = run_python("-c", COMPILE, target, dtype, family)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.mark.parametrize("family", ["dense", "sparse"])
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("target", KNOWN_CARDS)
def test_every_variant_fits(target, dtype, family):
    rows = compiled(target, dtype, family)
    assert list(rows) == [str(one) for one in variants(KNOWN_CARDS[target]) if one.family == family]
    assert {name: row["problems"] for name, row in rows.items() if row["problems"]} == {}
    assert max(row["spill_bytes"] for row in rows.values()) == 0
    assert max(row["shared_bytes"] for row in rows.values()) <= SHARED_LIMITS[target]


def test_an_a100_variant_for_128_heads_has_a_third_less_shared_memory_traffic():
    rows = compiled("sm80")
    default, *others = (
        rows[f"dense plain, {tiling}"]["loop_shared_bytes"] / (tiling.queries * tiling.keys)
        for tiling in candidates(KNOWN_CARDS["sm80"], Workload("dense", "plain", 128))
    )
    print(f"bytes for each query and key: {default:.0f} by default, {min(others):.0f} at best")
    assert 0 < min(others) <= default * 2 / 3


def interpreted_forms():
    """To the interpreter, cards differ only in whether they have an fp8 type."""
    forms = {}
    for target, card in KNOWN_CARDS.items():
        for variant in variants(card):
            unpacks = variant.cache_format != "plain" and card.capability < NATIVE_FP8_CAPABILITY
            forms.setdefault((variant, unpacks), (target, variant))
    return list(forms.values())


@pytest.mark.skipif(HAS_NVIDIA_GPU, reason="on a GPU, `hwplugin tune` checks each variant")
@pytest.mark.parametrize(("target", "variant"), interpreted_forms(), ids=str)
def test_every_variant_matches_the_reference(target, variant):
    """In float16, where the interpreter rounds each operand as a card does."""
    form = (variant.family, variant.cache_format, variant.tiling)
    assert_variant_matches("cpu", KNOWN_CARDS[target], *form, dtype=torch.float16)


OLDER_KERNEL = """
import torch
from hwplugin.bench.kernel.offline import compile_launches, dump_binary
from hwplugin.bench.tune import launches
from hwplugin.bench.tune.subject import make_problem
from hwplugin.kernels.mla.tiling import HOPPER, KNOWN_CARDS

given = launches.arguments("dense", make_problem("fp8", 128, 8, 4096), torch.device("meta"))
with compile_launches(HOPPER) as kernels:
    launches.kernel("dense", KNOWN_CARDS["sm80"])(**given)
code = dump_binary(kernels[0], "--dump-sass")
print("sm_90" in code, "HGMMA" in code, "HMMA" in code)
"""


@pytest.mark.parametrize(("override", "has_warp_groups"), [("", True), ("sm80", False)])
def test_the_override_builds_an_older_cards_kernel_for_hopper(override, has_warp_groups):
    settings = {"TRITON_OVERRIDE_ARCH": override} if override else {}
    process = run_python("-c", OLDER_KERNEL, **settings)
    assert process.stdout.split() == ["True", str(has_warp_groups), "True"], process.stderr
