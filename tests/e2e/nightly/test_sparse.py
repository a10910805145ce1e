"""Sparse MLA on host: both models on both paths, and other layouts and caches."""

import pytest

from tests.e2e import layouts, npu_checks, parity, tiny_models
from tests.e2e.nightly.test_ascend import DEEPSEEK_YARN
from tests.e2e.test_sparse import DCP, PATHS, TP, assert_sparse_parity

pytestmark = pytest.mark.host_only

MEAN_TOLERANCE = 0.05
SWAPPED_TOKENS_TOLERANCE = 0.15


def name_of(flags):
    return " ".join(map(str, flags)) if isinstance(flags, tuple) else None


@pytest.mark.parametrize("flags", [(), TP, DCP], ids=name_of)
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", ["deepseek_v32", "glm_moe_dsa"])
def test_parity(start_engine, tiny_model, name, path, flags):
    assert_sparse_parity(start_engine, tiny_model(name), path, flags)


@pytest.mark.parametrize(
    "flags",
    [
        ("-tp", 4),
        ("-tp", 4, "-dcp", 2),
        ("-tp", 4, "-dcp", 4),
        (*DCP, "--cp-kv-cache-interleave-size", 16, "--no-dcp-q-replicate"),
        # The second stage starts on a layer that reuses the first one's choice.
        ("-pp", 3),
    ],
    ids=name_of,
)
def test_layout(start_engine, tiny_model, flags):
    assert_sparse_parity(start_engine, tiny_model("glm_moe_dsa"), "torch", flags)


def test_yarn(start_engine, tiny_model):
    model = tiny_model("deepseek_v32", rope_parameters=DEEPSEEK_YARN)
    assert_sparse_parity(start_engine, model, "torch", ())


@pytest.mark.parametrize("merge", ["a2a", "ag_rs", "peer"])
def test_the_merge_is_head_major(start_engine, tiny_model, merge):
    model = tiny_model("deepseek_v32")
    with start_engine(model, *layouts.FLAGS, *DCP, HWPLUGIN_DCP_MERGE=merge) as engine:
        layouts.assert_parity(engine, model, new_tokens=4)
        layouts.assert_matmuls_get_the_merged_heads_apart(engine)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("cache", ["auto", "fp8", "fp8_ds_mla"])
def test_half_precision_with_an_fp8_indexer(start_engine, tiny_model, cache, path):
    """Tightly where every token is chosen. Beyond, e4m3 keys swap many of the last chosen."""
    model = tiny_model(**npu_checks.GLM_SPARSE)
    flags = (*tiny_models.FLAGS, "--dtype", "bfloat16", "--kv-cache-dtype", cache)
    settings = {"HWPLUGIN_MLA_BACKEND": path, "HWPLUGIN_HOST_PACK_WEIGHTS": "0"}
    with start_engine(model, *flags, **settings) as engine:
        reference, (*short, long) = parity.load_reference(model), layouts.PROMPTS
        parity.assert_close_on_average(engine, reference, short, 8, MEAN_TOLERANCE)
        sound = npu_checks.mean_gap(engine, reference, [long])
        engine.ask_workers("choose_the_worst_tokens")
        engine.server.request("/reset_prefix_cache", b"")
        assert (
            sound <= SWAPPED_TOKENS_TOLERANCE < npu_checks.mean_gap(engine, reference, [long]) / 2
        )
