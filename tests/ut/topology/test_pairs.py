"""The rules of NIXL for one engine and for a pair, some of them against vLLM's own code."""

import json
import shlex
from dataclasses import replace

import pytest

from hwplugin.topology.checks.pairs import check_pair
from hwplugin.topology.checks.rules import check_layout
from hwplugin.topology.machines.devices import find_device
from hwplugin.topology.serving.layout import Layout
from hwplugin.topology.serving.options import read_options
from hwplugin.topology.serving.roles import Role
from hwplugin.topology.serving.transfer import transfer_arguments
from tests.ut.topology.configs import DENSE, HYBRID, MLA, SPARSE, make_judge, rules

MTP = """-sc '{"method": "mtp", "num_speculative_tokens": %d}'"""
EAGLE = """-sc '{"method": "eagle3", "model": "%s"}'"""
NPU = "ascend-910b"


def side(flags="", device="h200", **layout):
    return device, shlex.split(flags), Layout(**layout)


def case_of(config, device, words, layout):
    return replace(make_judge(config, device), options=read_options(words)).case(layout)


def found(config, prefill, decode):
    backends = [find_device(device).backend for device, _, _ in (prefill, decode)]
    cases = (
        case_of(config, device, [*transfer_arguments(role, own, peer), *words], layout)
        for role, (device, words, layout), own, peer in zip(
            Role, (prefill, decode), backends, backends[::-1], strict=True
        )
    )
    return check_pair(*cases)


@pytest.mark.parametrize(
    ("config", "prefill", "decode"),
    [
        (DENSE, side(), side()),
        (DENSE, side(tp=2, pp=2), side(tp=8)),
        (DENSE, side(tp=8), side(tp=2)),
        (DENSE, side(tp=16), side(tp=16)),
        (DENSE, side("--dtype bfloat16"), side()),
        (DENSE, side("--block-size 16"), side("--block-size 64")),
        (DENSE, side(), side("""-sc '{"method": "ngram"}'""")),
        (DENSE, side(), side(device=NPU, tp=2)),
        (DENSE, side(device=NPU), side(device="host")),
        (DENSE, side("--kv-cache-dtype fp8"), side("--kv-cache-dtype fp8", "h100-80gb")),
        (DENSE, side("--disable-hybrid-kv-cache-manager", "host"), side(device="host")),
        (MLA, side(tp=16), side(tp=8, dcp=8)),
        (MLA, side(MTP % 1), side(MTP % 3)),
        (SPARSE, side(device=NPU), side(device=NPU)),
    ],
)
def test_pairs_that_work_get_no_word(config, prefill, decode):
    assert found(config, prefill, decode) == []


@pytest.mark.parametrize(
    ("config", "prefill", "decode", "rule", "words"),
    [
        (DENSE, side(), side(pp=2), "transfer_pipeline", "decode side"),
        (HYBRID, side(pp=2), side(), "transfer_pipeline", "linear attention"),
        (DENSE, side(), side(tp=16, dcp=2), "transfer_dcp", "only with MLA"),
        (MLA, side(), side(tp=8, dcp=2), "transfer_dcp", "-dcp 8"),
        (DENSE, side("--dtype half"), side(), "pair_dtype", "float16"),
        (DENSE, side(), side("--kv-cache-dtype fp8"), "pair_cache", "decode fp8"),
        (DENSE, side(), side("--kv-cache-dtype bfloat16"), "pair_cache", "prefill has auto"),
        (
            *(MLA, side("--kv-cache-dtype fp8"), side("--kv-cache-dtype fp8", "host")),
            *("pair_cache", "between cuda and host"),
        ),
        (SPARSE, side(), side(device=NPU), "pair_cache", "Sparse MLA"),
        (MLA, side(pp=2), side(tp=8, dcp=8), "pair_pipeline", "either role has DCP"),
        (DENSE, side("--block-size 64", "host"), side(device="host"), "pair_blocks", "of 128"),
        (MLA, side(tp=4), side(tp=6), "pair_tp", "6 % 4 = 2"),
        (DENSE, side(tp=16), side(tp=8), "pair_tp", "at most -tp 8"),
        (DENSE, side("--block-size 64"), side("--block-size 16"), "pair_blocks", "a multiple"),
        (DENSE, side("--block-size 16", tp=2), side("--block-size 64"), "pair_blocks", "wider"),
        (DENSE, side("--block-size 64"), side(device=NPU), "pair_blocks", "host buffer"),
        (
            *(MLA, side("--block-size 16"), side("--block-size 64", tp=2, dcp=2)),
            *("pair_blocks", "under DCP"),
        ),
        (DENSE, side("--disable-hybrid-kv-cache-manager"), side(), "pair_blocks", "to both"),
        (MLA, side(), side(MTP % 1), "pair_drafts", "decode mtp"),
        (DENSE, side(EAGLE % "a"), side(EAGLE % "b"), "pair_drafts", "eagle3 b"),
        (
            *(DENSE, side("--attention-backend FLASHINFER"), side("-ac.backend TRITON_ATTN")),
            *("pair_attention", "TRITON_ATTN"),
        ),
        (HYBRID, side(), side(device="host"), "pair_states", "hybrid cache manager"),
        (DENSE, side("--runner pooling"), side("--runner pooling"), "pair_model", "writes"),
    ],
)
def test_a_pair_that_cannot_work_breaks_one_rule(config, prefill, decode, rule, words):
    (problem,) = (one for one in found(config, prefill, decode) if not one.is_warning)
    assert problem.rule == rule
    assert words in problem.message


@pytest.mark.parametrize(
    ("config", "prefill", "decode", "rule"),
    [
        (DENSE, side(), side(device="b200"), "pair_attention"),
        (DENSE, side(), side("--block-size 32"), "pair_blocks"),
        (MLA, side(EAGLE % "a", tp=2), side(EAGLE % "a"), "pair_drafts"),
        (HYBRID, side(), side(), "pair_states"),
    ],
)
def test_a_doubt_only_warns(config, prefill, decode, rule):
    assert [(one.rule, one.is_warning) for one in found(config, prefill, decode)] == [(rule, True)]


def connector(role, name="NixlConnector", **others):
    return {"kv_connector": name, "kv_role": role, **others}


def several(*connectors):
    extra = {"connectors": list(connectors)}
    return connector("kv_both", "MultiConnector", kv_connector_extra_config=extra)


def broken(settings, config=MLA, **layout):
    words = ["--kv-transfer-config", json.dumps(settings)]
    return rules(check_layout(case_of(config, "h200", words, Layout(**layout))))


@pytest.mark.parametrize(
    ("settings", "is_refused"),
    [
        (connector("kv_consumer"), True),
        (connector("kv_both", "NixlPushConnector"), True),
        (connector("kv_producer", kv_connector_extra_config={"bidirectional_kv_xfer": 1}), True),
        (several(connector("kv_both", "LMCacheConnectorV1"), connector("kv_consumer")), True),
        (several(connector("kv_producer")), False),
        (several("nonsense"), False),
        (connector("kv_producer"), False),
        (connector("kv_consumer", "MooncakeConnector"), False),
        (connector("kv_consumer", kv_connector_module_path="their.module"), False),
    ],
)
def test_one_engines_pipeline_is_refused_only_where_nixl_does(settings, is_refused):
    assert broken(settings, tp=8, pp=2) == ({"transfer_pipeline"} if is_refused else set())
    assert broken(settings, tp=8) == set()


@pytest.mark.parametrize(("mode", "is_refused"), [("pull", True), ("push", False)])
def test_only_a_push_takes_a_pipeline_of_mla_with_windows(mode, is_refused):
    settings = connector("kv_producer", kv_connector_extra_config={"transfer_mode": mode})
    case = case_of(MLA, "h200", ["--kv-transfer-config", json.dumps(settings)], Layout(pp=2))
    first, *others = case.model.kinds
    windowed = replace(first, caches=(replace(first.caches[0], window=128),))
    case = replace(case, model=replace(case.model, kinds=(windowed, *others)))
    assert rules(check_layout(case)) == ({"transfer_pipeline"} if is_refused else set())


@pytest.mark.parametrize("name", ["NixlConnector", "NixlPullConnector", "NixlPushConnector"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_the_dcp_rule_holds_for_the_connectors_that_vllm_applies_it_to(name, is_nested):
    from vllm.config import KVTransferConfig

    settings = connector("kv_consumer", name)
    settings = several(settings) if is_nested else settings
    applies = KVTransferConfig(**settings).has_connector("NixlPullConnector")
    assert broken(settings, tp=8, dcp=2) == ({"transfer_dcp"} if applies else set())


def test_check_refuses_a_consumer_with_a_pipeline_and_plan_avoids_it(hwplugin, save):
    asked = (save(MLA), "--device", "h200", "--nodes", 2, "--json")
    asked += ("--kv-transfer-config", json.dumps(connector("kv_consumer")))
    status, out, _ = hwplugin("check", *asked, "-tp", 8, "-pp", 2)
    assert (status, json.loads(out)["problems"][0]["rule"]) == (1, "transfer_pipeline")
    layouts = json.loads(hwplugin("plan", *asked)[1])["layouts"]
    assert {one["pp"] for one in layouts} == {1}
    assert {one["dcp"] for one in layouts if one["tp"] == 8} == {1, 8}
