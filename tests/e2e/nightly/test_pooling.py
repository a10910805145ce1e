"""Embeddings, reranking and classification against transformers, on host and on an NPU."""

from functools import partial

import pytest
import torch
import transformers
from torch.nn import functional

from tests.e2e import npu_checks, tiny_models

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUESTION = "At what temperature does water boil?"
TEXTS = ("Tides.", "def fibonacci(n):", "Water boils at 100 degrees.", "The sea is cold. " * 30)
# Of the largest difference in a unit vector's value or a probability, and in a reranker's logit.
TOLERANCES = {"float32": (1e-5, 1e-3), "float16": (2e-3, 0.05)}


@pytest.fixture(params=["host", "npu"])
def backend(request):
    """A launcher, and the type that it serves in."""
    if request.param == "npu":
        launch, dtype = request.getfixturevalue("start_npu_engine"), "float16"
    elif request.config.getoption("--backend") == "host":
        launch, dtype = request.getfixturevalue("start_engine"), "float32"
    else:
        pytest.skip("tests the host backend")

    def start(model, *flags):
        return launch(model, "--dtype", dtype, *npu_checks.SMALL_CACHE, *flags)

    return start, dtype


def assert_matches(engine, ask, expected, tolerance):
    gap = (torch.tensor(ask()) - expected).abs().max().item()
    with engine.planted_fault():
        faulty = (torch.tensor(ask()) - expected).abs().max().item()
    print(f"largest gap: {gap:.1e}, with a planted fault: {faulty:.1e}")
    assert gap <= tolerance < faulty


def values(engine, path, key, **body):
    return [row[key] for row in engine.server.post(path, **body)["data"]]


@torch.inference_mode()
def test_embeddings_of_a_bert_model_over_two_ranks(backend):
    start, dtype = backend
    tokenizer = transformers.AutoTokenizer.from_pretrained(EMBEDDER)
    model = transformers.AutoModel.from_pretrained(EMBEDDER)
    states = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state for text in TEXTS]
    expected = functional.normalize(torch.cat([x.mean(1) for x in states]))
    with start(EMBEDDER, "-tp", 2) as engine:
        assert "hwplugin uses HWPLUGIN_TORCH_ENCODER" in engine.log
        ask = partial(values, engine, "/v1/embeddings", "embedding", input=TEXTS)
        assert_matches(engine, ask, expected, TOLERANCES[dtype][0])


@torch.inference_mode()
def test_reranking_with_a_bert_model(backend):
    start, dtype = backend
    tokenizer = transformers.AutoTokenizer.from_pretrained(RERANKER)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(RERANKER)
    pairs = tokenizer([QUESTION] * len(TEXTS), list(TEXTS), padding=True, return_tensors="pt")
    with start(RERANKER) as engine:
        ask = partial(values, engine, "/score", "score", text_1=QUESTION, text_2=TEXTS)
        assert_matches(engine, ask, model(**pairs).logits.flatten(), TOLERANCES[dtype][1])
        best = engine.server.post("/rerank", query=QUESTION, documents=TEXTS)["results"][0]
        assert "boils" in best["document"]["text"]


@torch.inference_mode()
def test_classifying_with_a_decoder_across_chunks(backend, tmp_path):
    start, dtype = backend
    torch.manual_seed(0)
    config = transformers.Qwen3Config(**tiny_models.settings_of("qwen3") | {"num_labels": 3})
    model = transformers.Qwen3ForSequenceClassification(config)
    model.save_pretrained(tmp_path)
    prompts = npu_checks.PROMPTS
    expected = torch.cat([model(torch.tensor([ids])).logits for ids in prompts]).softmax(1)
    with start(tmp_path, *npu_checks.FLAGS) as engine:
        ask = partial(values, engine, "/classify", "probs", input=prompts)
        assert_matches(engine, ask, expected, TOLERANCES[dtype][0])
