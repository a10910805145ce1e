"""The planner on FP8 and int4 checkpoints for Ascend, and on those that `--weights` supposes."""

import json
import subprocess
import sys

import pytest

import hwplugin
from hwplugin.errors import BadInputError
from hwplugin.topology.estimates.cache import paging
from hwplugin.topology.models.config import Section
from hwplugin.topology.models.converted import weights_of
from hwplugin.topology.serving.layout import Layout
from hwplugin.topology.usage import Weights
from tests.environment import REPOSITORY
from tests.ut.topology import configs
from tests.ut.topology.configs import AWQ, GPTQ, INT4, compressed, quantised, rules, verdict

FP8 = {"type": "float", "num_bits": 8}
PUBLISHED = (
    "deepseek-ai--DeepSeek-V3.2",
    "zai-org--GLM-5-FP8",
    "MiniMaxAI--MiniMax-M2.5",
    "moonshotai--Kimi-K2.5",
    "Qwen--Qwen3.5-397B-A17B",
    "Qwen--Qwen3-VL-30B-A3B-Instruct",
)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, Weights.PLAIN),
        (configs.BLOCK_FP8, Weights.FP8),
        ({"quant_method": "fp8"}, Weights.OTHER),
        (compressed(FP8, FP8, "float-quantized"), Weights.FP8),
        (compressed(FP8 | {"group_size": 32}, FP8), Weights.OTHER),
        (INT4, Weights.INT4),
        (INT4 | {"kv_cache_scheme": FP8}, Weights.OTHER),
        (INT4 | {"transform_config": {"config_groups": {}}}, Weights.OTHER),
        (compressed({"num_bits": 4, "actorder": "group"}), Weights.OTHER),
        (compressed({"num_bits": 4}, FP8), Weights.OTHER),
        (GPTQ | {"desc_act": True}, Weights.OTHER),
        (GPTQ | {"desc_act": True, "group_size": -1}, Weights.INT4),
        (GPTQ | {"checkpoint_format": "marlin"}, Weights.OTHER),
        (AWQ | {"version": "GEMM"}, Weights.INT4),
        (AWQ | {"version": "gemv"}, Weights.OTHER),
        (configs.W8A8, Weights.DYNAMIC_W8A8),
    ],
)
def test_which_formats_are_converted(settings, weights):
    assert weights_of(Section(settings)) is weights


@pytest.mark.parametrize(("device", "nodes"), [("ascend-910b", 4), ("ascend-910c", 2)])
@pytest.mark.parametrize("model", PUBLISHED)
def test_a_published_checkpoint_has_a_layout(shared_planner, model, device, nodes):
    assert hwplugin.plan(shared_planner / "models" / model, device, nodes=nodes).layouts


@pytest.mark.parametrize(
    ("model", "flags", "feature"),
    [
        ("google--gemma-4-26B-A4B", [], "attend to later ones"),
        ("google--gemma-4-26B-A4B", ["--language-model-only"], None),
        ("XiaomiMiMo--MiMo-V2-Flash", [], "of different sizes"),
    ],
)
def test_attention_that_ascend_lacks(shared_planner, model, flags, feature):
    folder = shared_planner / "models" / model
    problems = hwplugin.check(folder, "ascend-910b", tp=8, ep=True, arguments=flags).problems
    assert [feature in problem.message for problem in problems] == [True] * bool(feature)


def test_each_draft_token_takes_a_page_of_linear_states():
    def request_bytes(drafts):
        flags = f"--spec-method ngram --spec-tokens {drafts}" if drafts else ""
        case = configs.make_judge(configs.HYBRID, "ascend-910b", flags).case(Layout())
        return paging(case, case.model.stages(1, False)[0], 1).request_bytes(1)

    # In pages of three layers: one of keys, and two or five for each of three groups of states.
    assert request_bytes(3) / request_bytes(0) == pytest.approx((1 + 3 * 5) / (1 + 3 * 2))


def test_an_expert_may_not_be_cut_into_groups_that_the_operator_refuses():
    model = quantised(configs.MOE | {"moe_intermediate_size": 384}, INT4)
    assert rules(verdict(model, "ascend-910b", tp=4).problems) == set()
    assert rules(verdict(model, "ascend-910b", tp=8).problems) == {"quant_group"}
    assert rules(verdict(model, "ascend-910b", tp=8, ep=True).problems) == set()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(quantised(configs.MOE, configs.BLOCK_FP8)))
    return tmp_path


@pytest.mark.parametrize("device", ["ascend-910b", "h200"])
def test_supposed_weights_replace_the_checkpoints_own(folder, device):
    def gib(**options):
        result = hwplugin.check(folder, device, tp=2, ep=True, **options)
        assert result.valid
        return result.weights_gib

    whole = gib(weights="bf16")
    assert gib(weights="fp8") == gib()
    for name, least, most in (("w8a8", 0.5, 0.56), ("w4a8", 0.25, 0.35), ("int4", 0.25, 0.33)):
        assert least < gib(weights=name) / whole < most, name


def test_supposed_weights_are_checked_and_never_saved(folder):
    with pytest.raises(BadInputError, match="Give one of bf16, fp8"):
        hwplugin.check(folder, "h200", weights="fp4")
    with pytest.raises(BadInputError, match="--verify needs the checkpoint itself"):
        hwplugin.check(folder, "h200", weights="int4", verify=True)
    with pytest.raises(BadInputError, match="--output needs the checkpoint itself"):
        hwplugin.plan(folder, "h200", weights="int4", output=folder / "plan.json")
    assert not (folder / "plan.json").exists()


def test_deployments_are_counted_by_the_support_table(tmp_path):
    rows = [
        ("A", "A2", ["vision"]),
        ("a", "A3", ["audio"]),
        ("b", "A2", ["linear-attention", "dflash"]),
        ("c", "A2", ["a need that is not known"]),
        ("d", "310P", []),
    ]
    path = tmp_path / "deployments.json"
    path.write_text(json.dumps([{"checkpoint": x, "chip": y, "needs": z} for x, y, z in rows]))
    command = (sys.executable, REPOSITORY / "scripts/count_deployments.py", path)
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.startswith("2 of 3 checkpoints load.\n1 of 4 deployments run as written.\n")
