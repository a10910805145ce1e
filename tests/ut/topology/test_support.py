"""The capability table, against the manual and the chips' records."""

import re
import textwrap
from dataclasses import replace

import pytest

from hwplugin.cli.support import markdown_chip_table, markdown_model_table, markdown_table
from hwplugin.errors import UnsupportedError
from hwplugin.hardware import ascend, host
from hwplugin.hardware.abilities import Ability
from hwplugin.hardware.catalogue import RECORDS
from hwplugin.hardware.records import Backend, Limits
from hwplugin.topology import support
from hwplugin.topology.checks.features import usage_of
from hwplugin.topology.known_models import known_models
from hwplugin.topology.machines.smi import installed_chip
from hwplugin.topology.models.config import find_model
from hwplugin.topology.serving.layout import Layout
from hwplugin.topology.usage import Usage
from tests.environment import REPOSITORY
from tests.ut.topology.configs import DENSE, MLA, make_judge, verdict

CHIPS = [chip for record in RECORDS.values() for chip in record.chips]


@pytest.fixture
def npu_smi(tmp_path, monkeypatch):
    """The chip that is found where npu-smi gives this name. With no name, the tool is missing."""

    def find(name):
        table = f"| 0  {name} | OK | 90 |\n| 0 | 0000:C1:00.0 | 0  0 / 0  3400 / 65536 |"
        if name:
            (tmp_path / "npu-smi").write_text(f"#!/bin/sh\necho '{table}'\n")
            (tmp_path / "npu-smi").chmod(0o755)
        return installed_chip.__wrapped__(Backend.ASCEND)

    monkeypatch.setenv("PATH", str(tmp_path))
    return find


def test_the_docs_table_is_current():
    manual = (REPOSITORY / "docs/support.md").read_text()
    assert f"\n\n{markdown_table()}\n" in manual, "paste `hwplugin support --markdown` into it"
    assert f"\n\n{markdown_chip_table()}\n" in manual, "likewise, with --chips"


def test_every_ability_has_one_feature():
    assert [feature.ability for feature in support.FEATURES] == list(Ability)


def manuals_chip():
    page = (REPOSITORY / "docs/architecture.md").read_text()
    names = dict(vars(ascend))
    exec(textwrap.dedent(re.search(r"(?s)```python\n( *A4 = .*?)```", page)[1]), names)
    return names["A4"]


def test_the_manuals_chip_serves_a_plain_command_line():
    usage = usage_of(make_judge(DENSE, "ascend-910b").case(Layout(tp=2)))
    assert support.refused(usage, manuals_chip()) == []


@pytest.mark.parametrize("chip", [*CHIPS, manuals_chip()], ids=lambda chip: chip.name)
def test_every_refusal_is_enforced_and_has_a_remedy(chip):
    listed = [ability for abilities in chip.support.values() for ability in abilities]
    assert len(listed) == len(set(listed))
    for feature in (one for one in support.FEATURES if one.is_refused_by(chip)):
        assert feature.remedy
        assert feature.is_used or feature is support.MEDIA, "in a request"


def test_a_chips_record_decides_the_refusal():
    usage = Usage(is_mla=True, dcp=2)
    assert support.refused(usage, host.CPU) == []
    lesser = replace(host.CPU, support={support.ENGINE: (Ability.MLA,)})
    assert support.refused(usage, lesser) == [support.DCP]


def test_a_chips_own_limits_decide_the_refusal():
    limits = Limits(block_size=64, most_requests=256, most_context=32768)
    chip = replace(ascend.ATLAS_310P, limits=limits)
    assert support.refused(Usage(block_size=64, max_num_seqs=256, max_model_len=32768), chip) == []
    beyond = Usage(block_size=128, max_num_seqs=257, max_model_len=32769)
    assert [feature.name for feature in support.refused(beyond, chip)] == [
        "a block size other than 64",
        "more than 256 requests in a step",
        "more than 32768 tokens of context on one device",
    ]


@pytest.mark.parametrize(("dcp", "cause"), [(8, None), (16, "spans nodes"), (32, "at most 16")])
def test_the_planner_knows_where_the_peer_merge_cannot_serve(monkeypatch, dcp, cause):
    monkeypatch.setenv("HWPLUGIN_DCP_MERGE", "peer")
    messages = [problem.message for problem in verdict(MLA, "h200", tp=32, dcp=dcp).problems]
    assert [cause in message for message in messages] == ([True] if cause else [])


def test_the_docs_table_of_models_is_current():
    manual = (REPOSITORY / "docs/support.md").read_text()
    remedy = "paste `hwplugin support --models --markdown` into it"
    assert f"\n\n{markdown_model_table()}\n" in manual, remedy


@pytest.mark.parametrize(
    "model", [one for one in known_models() if one.example], ids=lambda model: model.example
)
def test_a_known_model_asks_for_what_its_published_config_does(shared_planner, model):
    config = find_model(str(shared_planner / "models" / model.example.replace("/", "--"))).read()
    published = usage_of(make_judge(config).case(Layout()))
    assert support.used_by(model.usage) == support.used_by(published)


@pytest.mark.parametrize(
    ("name", "chip"),
    [("910B3", "A2"), ("Ascend910", "A3"), ("310P3", "310P"), ("999Z", "A2"), ("", "A2")],
)
def test_the_front_end_learns_the_chip_from_npu_smi(npu_smi, name, chip):
    assert npu_smi(name).name == chip


@pytest.mark.parametrize("name", ["310B1", "910B", "910ProB"])
def test_the_front_end_refuses_a_chip_that_no_record_has(npu_smi, name):
    with pytest.raises(
        UnsupportedError, match=f"{name} is none of the chips that hwplugin serves on"
    ):
        npu_smi(name)


def test_a_950_is_refused_until_it_is_asked_for(monkeypatch):
    assert "Set HWPLUGIN_ASCEND_950=1" in ascend.ASCEND_950.missing_opt_in().remedy
    monkeypatch.setenv("HWPLUGIN_ASCEND_950", "1")
    assert ascend.ASCEND_950.missing_opt_in() is None
