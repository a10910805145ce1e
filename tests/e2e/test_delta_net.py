"""Qwen3.5 in FP8 with its MTP layer. nightly/ has each of those alone, and on Ascend."""

import pytest

from tests.e2e import layouts, parity, speculation
from tests.e2e.quantised import checks, decoded, published

pytestmark = pytest.mark.host_only


def test_qwen3_5_as_it_is_published(start_engine, tiny_model, tmp_path):
    folder, source = tmp_path / "model", speculation.with_qwens_mtp(tiny_model("qwen3_5_moe_text"))
    reference = decoded.reference(folder, tmp_path, published.write(source, folder, "fp8"))
    with start_engine(folder, *layouts.FLAGS, *speculation.flags("mtp")) as engine:
        assert engine.ask_workers("classes_of", "DeltaNet") == [["TorchDeltaNet"]]
        checks.assert_parity_on_host(engine, reference)
        parity.assert_parity(reference, engine.greedy(speculation.PROMPTS, 24))
        speculation.assert_some_drafts_stood_and_some_fell(engine)
