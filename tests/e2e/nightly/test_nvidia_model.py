"""The model class that CUDA uses for sparse MLA, with our attention layer, in the host engine."""

import json

import pytest

from tests.e2e import layouts, parity
from tests.e2e.nightly.test_ascend import DEEPSEEK_YARN
from tests.e2e.test_sparse import PATHS, assert_scoring_is_shared

pytestmark = pytest.mark.host_only

NVIDIA_CLASS = "vllm.models.deepseek_v32.nvidia.model:DeepseekV32ForCausalLM"
OVERRIDES = dict.fromkeys(("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM"), NVIDIA_CLASS)
FLAGS = (
    *layouts.FLAGS,
    *("--model-class-overrides", json.dumps(OVERRIDES)),
    *("--worker-cls", "tests.e2e.nvidia_model.Worker"),
)
CASES = {
    "alone, with YaRN": ("deepseek_v32", ()),
    "dcp": ("glm_moe_dsa", ("-tp", 2, "-dcp", 2)),
    "tp": ("glm_moe_dsa", ("-tp", 2)),
    "turns under dcp": ("deepseek_v32", ("-tp", 4, "-dcp", 2)),
    "pipeline": ("glm_moe_dsa", ("-pp", 2)),
    "sequence-parallel-moe": ("glm_moe_dsa", ("-tp", 2, "-dp", 2, "-ep")),
}
# The second stage then starts on the layer that shares the first one's indexer.
STAGES = {"VLLM_PP_LAYER_PARTITION": "1,2"}


@pytest.mark.parametrize(
    ("case", "path"),
    [*((case, "torch") for case in CASES), ("alone, with YaRN", "triton"), ("dcp", "triton")],
)
def test_parity(start_engine, tiny_model, case, path):
    name, flags = CASES[case]
    settings = {"HWPLUGIN_MLA_BACKEND": path, **(STAGES if "-pp" in flags else {})}
    model = tiny_model(name, **{} if flags else {"rope_parameters": DEEPSEEK_YARN})
    with start_engine(model, *FLAGS, *flags, **settings) as engine:
        assert all(x["attention"] == [PATHS[path]] for x in engine.ask_workers("describe"))
        assert all(x == ["SparseAttention"] for x in engine.ask_workers("attention_classes"))
        layouts.assert_parity(engine, model, new_tokens=6)
        if "-dp" not in flags:
            assert_scoring_is_shared(engine, model, flags)

        engine.ask_workers("attend_densely")
        unseen = parity.random_prompts([130], 500, seed=1)
        dense = parity.errors(parity.load_reference(model), engine.greedy(unseen, 2)).max()
        assert dense > 10 * parity.FLOAT32_TOLERANCE


def test_padded_steps_under_dcp_gather_rows_of_one_shape_whatever_their_size(
    start_engine, tiny_model
):
    """vLLM's gather through symmetric memory keeps a buffer for each shape of a row."""
    model = tiny_model("glm_moe_dsa")
    worker = ("--worker-cls", "tests.e2e.nvidia_model.PaddingWorker")
    with start_engine(model, *FLAGS, *CASES["dcp"][1], *worker) as engine:
        engine.ask_workers("watch_gathers")
        layouts.assert_parity(engine, model, new_tokens=6)
        assert all(len(paddings) > 2 for paddings in engine.ask_workers("paddings_seen"))
        for shapes in engine.ask_workers("gathered_row_shapes"):
            # Flat parcels of queries with candidates, and queries alone.
            assert [len(shape) for shape in shapes] == [0, 2], shapes
