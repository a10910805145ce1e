"""Images, against transformers and through a real model, on host and on an NPU."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from PIL import Image, ImageDraw

from hwplugin.errors import HwpluginError
from tests.e2e import vision

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# A step is shorter than the larger image's tokens.
FLAGS = ("--max-num-batched-tokens", 128, "--max-num-seqs", 16, "--max-model-len", 512)
QUESTIONS = ([vision.noise(84, 168, 0)], [vision.noise(56, 56, 1), vision.noise(252, 224, 2)]) * 2
MODELS = {
    "Qwen3-VL": partial(vision.save_qwen, model_type="qwen3_vl", text_model="qwen3"),
    "Qwen3-VL-MoE": partial(vision.save_qwen, model_type="qwen3_vl_moe", text_model="qwen3_moe"),
    "Qwen3.5": partial(vision.save_qwen, model_type="qwen3_5_moe", text_model="qwen3_5_moe_text"),
    "Kimi-K2.5": partial(vision.save_kimi, text_model="deepseek_v3"),
}
TWO_RANKS = ("-tp", 2, "-ep")


@pytest.mark.parametrize(
    ("name", "layout"),
    [("Qwen3-VL", ()), ("Qwen3-VL-MoE", TWO_RANKS), ("Qwen3.5", ()), ("Kimi-K2.5", TWO_RANKS)],
    ids=str,
)
def test_parity(portable, tmp_path, name, layout):
    model = MODELS[name](tmp_path, **({} if name == "Kimi-K2.5" else portable.smooth_routing))
    reference = vision.Reference.load(model)
    with portable.start(model, *FLAGS, *layout) as engine, ThreadPoolExecutor(4) as pool:
        assert ("will refuse a request with video" in engine.log) == name.startswith("Qwen")
        expected = "MMEncoderAttention" if portable.is_exact else "AscendVisionAttention"
        assert expected in engine.ask_workers("classes_of", "Attention")[0]
        assert "runs a vision tower's attention in plain torch" not in engine.log

        answers = list(pool.map(partial(vision.ask, engine), QUESTIONS))
        errors = torch.cat(list(map(reference.errors, QUESTIONS, answers)))
        assert portable.gap(errors) <= portable.tolerance
        wrong = reference.errors([vision.noise(84, 168, 3)], answers[0])
        assert portable.gap(wrong) > portable.tolerance
        portable.assert_steady_decode(engine)


def test_a_real_model_names_what_it_sees(portable):
    flags = ("--max-model-len", 512, "--mm-processor-kwargs", '{"do_image_splitting": false}')
    with portable.start(SMOLVLM, *flags, "--skip-mm-profiling", "--max-num-seqs", 2) as engine:
        for colour in ("red", "blue"):
            image = Image.new("RGB", (256, 256), "white")
            ImageDraw.Draw(image).ellipse((48, 48, 208, 208), fill=colour)
            question = {"type": "text", "text": "What colour is the circle? Answer in one word."}
            answer = engine.chat([vision.as_part(image), question], temperature=0, max_tokens=8)
            assert colour in answer.lower()


@pytest.mark.host_only
def test_a_tower_that_cannot_run_is_named_at_start_up(start_engine, tmp_path):
    model = vision.save_qwen(tmp_path, "qwen3_vl", "qwen3")
    flags = (*FLAGS, "--worker-cls", "tests.e2e.probe.WorkerWhoseTowerNeedsCuda")
    complaint = "cannot run this model's vision tower.*--language-model-only"
    with pytest.raises(HwpluginError, match=f"(?s){complaint}"), start_engine(model, *flags):
        pass
