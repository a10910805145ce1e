"""The capability table, against the manual and the code that refuses by it."""

import json
from dataclasses import replace

import pytest
from vllm import EngineArgs

from hwplugin.cli.support import markdown_table
from hwplugin.errors import UnsupportedError
from hwplugin.portable import limits
from hwplugin.topology import support
from tests.environment import REPOSITORY
from tests.ut.topology.configs import MLA

REFUSED = {feature for feature in support.FEATURES if support.REFUSED in feature.levels}


@pytest.fixture(scope="module")
def config(tmp_path_factory, plugin_undone_afterwards):
    folder = tmp_path_factory.mktemp("model")
    (folder / "config.json").write_text(json.dumps(MLA))
    return EngineArgs(str(folder), skip_tokenizer_init=True).create_engine_config()


def test_the_docs_table_is_current():
    manual = (REPOSITORY / "docs/support.md").read_text()
    assert f"\n\n{markdown_table()}\n" in manual, "paste `hwplugin support --markdown` into it"


def test_every_refusal_is_enforced_and_has_a_remedy(config):
    assert {*limits.features_used(config), support.MEDIA} == REFUSED
    assert all(feature.remedy for feature in REFUSED)
    assert not any(feature.is_refused_on(support.CUDA) for feature in support.FEATURES)


def test_a_cell_decides_the_refusal(config, monkeypatch):
    limits.refuse_unsupported_config(config, support.HOST)
    refused = replace(support.OTHER_BLOCK_SIZE, levels=(support.REFUSED,) * 3)
    monkeypatch.setattr(support, "OTHER_BLOCK_SIZE", refused)
    with pytest.raises(UnsupportedError, match="host backend does not support a block size"):
        limits.refuse_unsupported_config(config, support.HOST)
