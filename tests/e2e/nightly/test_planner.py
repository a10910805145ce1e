"""The planner against vLLM itself, on layouts and formats that no published table covers."""

import json
import re

import pytest

from hwplugin.diagnostics.meta_device.verify import Case, verify_many
from hwplugin.topology.case import Case as RuleCase
from hwplugin.topology.checks.rules import check_layout
from hwplugin.topology.machines.devices import GIB, find_device
from hwplugin.topology.models.config import find_model
from hwplugin.topology.models.families import FAMILIES
from hwplugin.topology.models.reader import read_model
from hwplugin.topology.serving.layout import Layout
from hwplugin.topology.serving.options import Options
from tests.e2e import tiny_models
from tests.ut.topology.configs import INVENTED, make_judge, rules
from tests.ut.topology.conftest import shared_planner  # noqa: F401

pytestmark = pytest.mark.host_only

LAYOUTS = (
    Layout(),
    Layout(tp=2, pp=3),
    Layout(tp=8),
    Layout(tp=4, dcp=2),
    Layout(tp=2, dp=4),
    Layout(dp=7, ep=True),
    Layout(tp=16, dp=2, ep=True),
    Layout(tp=4, ep=True, eplb=True, redundant_experts=4),
)
# These fail only when the cache is laid out, or in a step.
UNSEEN_BY_A_BUILD = {"dcp_window", "linear_heads", "sparse_mla"}


def disagreements(cases, device):
    found = []
    for case, theirs in zip(cases, verify_many(cases, find_device(device)), strict=True):
        config = find_model(str(case.folder)).read()
        ours = make_judge(config, device, replicas=1).judge(case.layout)
        name = f"{case.folder.name} {case.layout}"
        slack = 0.001 if "o_groups" in config else 0  # DeepSeek-V4's pages are aligned
        if theirs.valid and ours.problems and rules(ours.problems) <= UNSEEN_BY_A_BUILD:
            continue
        if ours.is_valid != theirs.valid:
            found.append(f"{name}: {theirs.error} against {ours.problems}")
        elif ours.is_valid and (
            ours.memory.weights / GIB != pytest.approx(theirs.weights_gib, rel=0.02)
            or ours.memory.token_bytes != pytest.approx(theirs.kv_bytes_per_token, rel=slack)
        ):
            sizes = (ours.memory.weights / GIB, ours.memory.token_bytes)
            found.append(f"{name}: {theirs.weights_gib, theirs.kv_bytes_per_token} against {sizes}")
    return "\n".join(found)


def test_invented_models_under_every_kind_of_parallelism(tmp_path):
    cases = []
    for name, config in INVENTED.items():
        (tmp_path / name).mkdir()
        stated = {key: value for key, value in config.items() if value is not None}
        (tmp_path / name / "config.json").write_text(json.dumps(stated))
        cases += [Case(tmp_path / name, layout) for layout in LAYOUTS]
    assert not (found := disagreements(cases, "h100-80gb")), found


@pytest.mark.parametrize("device", ["h200", "a100-80gb", "rtx-pro-6000"])
def test_published_models_with_their_towers_on_a_pipeline(shared_planner, device):  # noqa: F811
    folders = sorted((shared_planner / "models").iterdir())
    layout = Layout(tp=4, pp=2, dp=2, ep=True) if device == "h200" else Layout(tp=4, pp=2)
    cases = [Case(folder, layout) for folder in folders]
    assert not (found := disagreements(cases, device)), found


def test_the_engines_form_of_a_config_breaks_no_other_rule(shared_planner):  # noqa: F811
    """transformers renames keys and fills in defaults, and the engine's check reads that form."""
    from vllm.transformers_utils.config import get_config

    for folder in (shared_planner / "models").iterdir():
        stated = json.loads((folder / "config.json").read_text())
        try:
            loaded = get_config(folder, trust_remote_code=False).to_dict()
        except (RuntimeError, ValueError):
            assert "auto_map" in stated
            continue
        for tp in (2, 3, 8, 16, 32):
            ours, engines = (
                check_layout(RuleCase(read_model(one), Layout(tp=tp), Options(), "cuda", 90))
                for one in (stated, loaded)
            )
            if all(problem.is_warning for problem in ours):
                assert all(problem.is_warning for problem in engines), (folder.name, tp)


def test_vllm_has_every_family():
    from vllm import ModelRegistry

    assert set(FAMILIES) <= set(ModelRegistry.get_supported_archs())


@pytest.mark.parametrize(
    ("name", "layout"),
    [("gemma2", Layout()), ("deepseek_v3", Layout(tp=2, dcp=2)), ("deepseek_v3", Layout(pp=2))],
    ids=str,
)
def test_cache_tokens_are_what_the_engine_logs(start_engine, tiny_model, name, layout):
    flags = [*map(str, tiny_models.FLAGS), "--dtype", "float32", "--max-model-len", "500"]
    with start_engine(tiny_model(name), *flags, *layout.flags()) as engine:
        logged = re.search(r"KV cache size: ([\d,]+) tokens", engine.log)[1]
    config = find_model(str(tiny_model(name))).read()
    ours = make_judge(config, "host", " ".join(flags), nodes=1, per_node=2, replicas=1)
    assert f"{ours.judge(layout).memory.tokens:,}" == logged
