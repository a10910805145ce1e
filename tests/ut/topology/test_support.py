"""The capability table, against the manual and the chips' records."""

from dataclasses import replace

import pytest

from hwplugin.cli.support import markdown_table
from hwplugin.hardware import host
from hwplugin.hardware.abilities import Ability
from hwplugin.hardware.catalogue import RECORDS
from hwplugin.topology import support
from hwplugin.topology.usage import Usage
from tests.environment import REPOSITORY

CHIPS = [chip for record in RECORDS.values() for chip in record.chips]


def test_the_docs_table_is_current():
    manual = (REPOSITORY / "docs/support.md").read_text()
    assert f"\n\n{markdown_table()}\n" in manual, "paste `hwplugin support --markdown` into it"


def test_every_ability_has_one_feature():
    assert [feature.ability for feature in support.FEATURES] == list(Ability)


@pytest.mark.parametrize("chip", CHIPS, ids=lambda chip: chip.name)
def test_every_refusal_is_enforced_and_has_a_remedy(chip):
    listed = [ability for abilities in chip.support.values() for ability in abilities]
    assert len(listed) == len(set(listed))
    for feature in (one for one in support.FEATURES if one.is_refused_by(chip)):
        assert feature.remedy
        assert feature.is_used or feature is support.MEDIA, "which is refused in a request"


def test_a_chips_record_decides_the_refusal():
    usage = Usage(is_mla=True, block_size=16)
    assert support.refused(usage, host.CPU) == []
    lesser = replace(host.CPU, support={support.ENGINE: (Ability.MLA,)})
    assert support.refused(usage, lesser) == [support.OTHER_BLOCK_SIZE]
