"""Checkpoints that msmodelslim wrote, on host and on an NPU, and GLM-5's with its MTP layer."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from hwplugin.errors import HwpluginError
from tests.e2e import layouts, npu_checks, parity, speculation
from tests.e2e.npu_checks import DENSE_OPERATORS, INT8_OPERATORS, MOE_OPERATORS, TOLERANCES
from tests.e2e.quantised import checks, decoded, msmodelslim, written
from tests.e2e.quantised.recipes import RECIPES

NPU_FLAGS = (*npu_checks.FLAGS, *npu_checks.SMALL_CACHE, "--dtype", "float16")
W8A8_EXPERTS = MOE_OPERATORS - {"npu_swiglu"} | {"npu_grouped_matmul_swiglu_quant_v2"}
WEIGHT_ONLY_OPERATORS = MOE_OPERATORS | {"npu_weight_quant_batchmatmul"}
# Of the mean gap between a decoded model and the one that the tool was given.
ROUNDING = {"rotated experts": 0.05, "shifted norms": 0.05, "w8a16": 0.05, "w4a8": 0.15}


def flags_of(layout):
    return ("-tp", layout.get("tp", 1), *["-ep"] * layout.get("ep", False))


@pytest.mark.parametrize("name", RECIPES)
def test_the_reference_reads_the_format_as_the_tool_meant_it(name, tmp_path):
    folder, prompt = RECIPES[name](), layouts.PROMPTS[-1]
    models = (
        decoded.reference(folder, tmp_path),
        parity.load_reference(folder.with_name("source")),
    )
    ours, source = (parity.reference_logprobs(model, prompt) for model in models)
    print(f"mean gap from the source: {(ours - source).abs().mean():.3f}")
    assert 0 < (ours - source).abs().mean() < ROUNDING[name]


@pytest.mark.host_only
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("rotated experts", ("-tp", 2, "-ep", "--quantization", "ascend")),
        ("shifted norms", ("-tp", 2)),
        ("w8a16", ("-pp", 2)),
        ("w4a8", ()),
    ],
    ids=str,
)
def test_on_host(start_engine, tmp_path, name, flags):
    folder = RECIPES[name]()
    with start_engine(folder, *layouts.FLAGS, *flags) as engine:
        checks.assert_parity_on_host(engine, decoded.reference(folder, tmp_path))


def assert_on_an_npu(engine, npu, reference, operators, precision, fault):
    assert checks.matrices_read(engine)[1] == 0
    engine.ask_workers("watch_operators")
    assert npu_checks.mean_gap(engine, reference) <= TOLERANCES[precision]
    assert set().union(*engine.ask_workers("fused_operators")) == operators
    if npu.is_emulated:
        two, sixteen = (npu_checks.operators_in_a_steady_step(engine, batch) for batch in (2, 16))
        assert two == sixteen
    engine.ask_workers(fault)
    engine.server.request("/reset_prefix_cache", b"")
    assert npu_checks.mean_gap(engine, reference, npu_checks.PROMPTS[1:3]) > TOLERANCES[precision]


@pytest.mark.parametrize(
    ("name", "layout", "operators", "fault"),
    [
        ("rotated experts", {"tp": 2, "ep": True}, W8A8_EXPERTS, "reverse_weight_scales"),
        ("shifted norms", {}, DENSE_OPERATORS, "drop_norm_biases"),
        ("w4a8", {"tp": 2}, MOE_OPERATORS, "swap_nibbles"),
    ],
    ids=lambda value: None if isinstance(value, set) else str(value),
)
def test_on_an_npu(start_npu_engine, npu, tmp_path, name, layout, operators, fault):
    folder = RECIPES[name]()
    reference = decoded.reference(folder, tmp_path)
    with start_npu_engine(folder, *NPU_FLAGS, *flags_of(layout)) as engine:
        checks.assert_the_planner_sizes_it(engine, folder, **layout)
        assert_on_an_npu(engine, npu, reference, operators | INT8_OPERATORS, "int8", fault)


def test_redundant_experts_on_an_npu(start_npu_engine, tmp_path):
    folder = RECIPES["rotated experts"]()
    reference = decoded.reference(folder, tmp_path)
    with start_npu_engine(folder, *NPU_FLAGS, *npu_checks.EPLB_FLAGS) as engine:
        assert checks.matrices_read(engine)[1] == 0
        before = engine.ask_workers("local_experts")
        assert npu_checks.mean_gap(engine, reference, new_tokens=16) <= TOLERANCES["int8"]
        assert engine.ask_workers("local_experts") != before


def test_w8a16_with_offsets_on_an_npu(start_npu_engine, npu, tiny_model, tmp_path):
    """vLLM's name for MiniMax's experts is not the checkpoint's."""

    def kind_of(module):
        return "W8A16" if module.endswith(("_proj", "w1", "w2", "w3")) else "FLOAT"

    folder = written.write(tiny_model("minimax_m2"), tmp_path / "model", kind_of)
    reference = decoded.reference(folder, tmp_path)
    with start_npu_engine(folder, *NPU_FLAGS) as engine:
        checks.assert_the_planner_sizes_it(engine, folder)
        assert_on_an_npu(
            engine, npu, reference, WEIGHT_ONLY_OPERATORS, "float16", "negate_weight_offsets"
        )


def test_linear_attention(portable, tiny_model, tmp_path):
    def kind_of(module):
        is_quantised = module.endswith(("_proj", "in_proj_qkv", "in_proj_z"))
        return "W8A8_DYNAMIC" if is_quantised else "FLOAT"

    # With the usual, larger weights, int8 activations move transformers' own results by 0.053.
    source = tiny_model("qwen3_5_moe_text", initializer_range=0.04, **portable.smooth_routing)
    folder = written.write(source, tmp_path / "model", kind_of)
    reference = decoded.reference(folder, tmp_path)
    tolerance = portable.tolerance if portable.is_exact else TOLERANCES["int8"]
    with portable.start(folder, *npu_checks.FLAGS, "-tp", 2, "-ep") as engine:
        integers, floats = checks.matrices_read(engine)
        assert (integers > 0, floats > 0) == (not portable.is_exact, portable.is_exact)
        assert portable.gap_on(engine, reference) <= tolerance
        portable.plant(engine, "keep_stale_linear_states")
        assert portable.gap_on(engine, reference, npu_checks.PROMPTS[:2] * 8, 1) > tolerance


def test_glm_with_a_quantised_draft_and_its_rotation(start_npu_engine, tiny_model, tmp_path):
    source = speculation.with_mtp(tiny_model(**npu_checks.GLM_SPARSE))
    folder = written.write(source, tmp_path / "model")
    reference = decoded.reference(folder, tmp_path)
    hidden = json.loads((folder / "config.json").read_text())["hidden_size"]
    rotation = torch.eye(hidden).roll(1, 0)
    save_file({"rot.weight": rotation}, folder / "rot.safetensors")
    stored = {name: x.clone() for name, x in decoded.stored_tensors(folder).items()}
    stored["model.layers.3.shared_head.head.weight"] *= 2  # as if a norm were folded into it
    save_file(stored, folder / written.WEIGHTS)
    with start_npu_engine(folder, *NPU_FLAGS, *speculation.flags("mtp")) as engine:
        assert engine.log.count("matrices stay integers, 0 were decoded") == 2
        short = npu_checks.PROMPTS[:2]
        assert npu_checks.mean_gap(engine, reference, short, 40) <= TOLERANCES["int8"]
        speculation.assert_some_drafts_stood_and_some_fell(engine)
        [places] = engine.ask_workers("where_the_drafts_norm_puts_the_first_value")
        assert places == [1]
        assert engine.ask_workers("draft_has_a_head_of_its_own") == [[True]]


@pytest.mark.host_only
def test_eagle3_sees_a_rotated_target_as_it_was_trained_on(start_engine, tmp_path):
    folder = msmodelslim.quantise(
        "qwen3", [msmodelslim.QUAROT, msmodelslim.linear("W8A16", "*_proj")], num_hidden_layers=8
    )
    source = shutil.copytree(folder.with_name("source"), tmp_path / "source")
    _, draft = speculation.with_eagle3(source)
    tokens = layouts.PROMPTS[2]
    # The three layers' states that the draft reads, and the embeddings, in each model.
    states, rotated = (
        model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
        for model in (parity.load_reference(source), decoded.reference(folder, tmp_path))
    )
    original = load_file(draft / "model.safetensors")["fc.weight"].float()
    flags = speculation.flags("eagle3", model=str(draft))
    with start_engine(folder, *layouts.FLAGS, *flags) as engine:
        [held] = engine.ask_workers("drafts_mixer_and_embeddings")
    mixer, embeddings = (torch.tensor(held[part]) for part in ("mixer", "embeddings"))

    def error(weight):
        wanted = torch.cat(states[2:5], dim=2) @ original.T
        return ((torch.cat(rotated[2:5], dim=2) @ weight.T - wanted).norm() / wanted.norm()).item()

    print(f"error of the mixed states: {error(mixer):.3f}, unfitted: {error(original):.3f}")
    assert error(mixer) < 0.2 < 1 < error(original)
    torch.testing.assert_close(embeddings[tokens], states[0][0], atol=2e-3, rtol=0)


@pytest.mark.host_only
def test_a_matrix_that_is_too_narrow_stops_the_load(start_engine, tiny_model, tmp_path):
    folder = written.write(tiny_model("deepseek_v3"), tmp_path / "model")
    stored = {name: x.clone() for name, x in decoded.stored_tensors(folder).items()}
    name = "model.layers.1.mlp.experts.5.up_proj.weight"
    save_file(stored | {name: stored[name][:, :-8].contiguous()}, folder / written.WEIGHTS)
    complaint = rf"{name} has the shape \(32, 120\), and its layer takes \(32, 128\)"
    with pytest.raises(HwpluginError, match=complaint), start_engine(folder, *layouts.FLAGS):
        pass
