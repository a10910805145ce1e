"""SmolLM2 with default settings, in bf16: it answers, and no request stops it."""

import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus

import psutil
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.e2e import parity
from tests.e2e.engine import SMOLLM2

BF16_MEAN_TOLERANCE = 0.12
VOCAB_SIZE = 49152
END = 2
ONE = 33
THE = 1195
INT64_MAX = 2**63 - 1
CONSTRAINTS = {"allowed_token_ids", "bad_words", "min_tokens", "structured_outputs"}
COMPLETIONS = "/v1/completions"
QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def engine(start_engine, target):
    settings = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn", "HWPLUGIN_MLA_BAKEND": "torch"}
    flags = ("--max-num-seqs", 8) if target.is_emulated else ()  # or it records graphs for minutes
    with start_engine(SMOLLM2, *flags, **settings) as engine:
        yield engine


def status_of(engine, **options):
    body = json.dumps({"prompt": "Hello there", "max_tokens": 3, **options}).encode()
    status, reply = engine.server.request(COMPLETIONS, body)
    assert engine.server.is_healthy(), reply
    return status


def assert_still_serves(engine):
    assert "Paris" in engine.chat(QUESTION, max_tokens=12, temperature=0)


def test_it_runs_on_our_classes(engine, target):
    assert_still_serves(engine)
    [worker] = engine.ask_workers("describe")
    assert (worker["worker"], worker["runner"]) == target.classes
    assert worker["patches_in_wrong_state"] == []


@pytest.mark.host_only
def test_host_packs_its_weights_and_takes_a_modest_cache(engine):
    [worker] = engine.ask_workers("describe")
    assert worker["attention"] == ["HWPLUGIN_HOST_ATTN"]
    assert worker["packed_weights"] == (30 * 4 + 1) * torch.ops.mkldnn._is_mkldnn_bf16_supported()
    assert 0 < worker["cache_bytes"] <= 4 << 30


@pytest.mark.host_only
def test_an_idle_host_worker_gives_freed_memory_back(engine):
    assert_still_serves(engine)  # so that no earlier pause ends between the next two lines
    [answer] = engine.ask_workers("fragment_heap")
    worker = psutil.Process(answer["pid"])
    before = worker.memory_info().rss
    assert_still_serves(engine)
    deadline = time.monotonic() + 30
    while worker.memory_info().rss > before - (64 << 20):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_the_log_gives_each_choice_and_warning_once(engine, target):
    assert engine.log.count(f"hwplugin uses its {target.backend} backend: HWPLUGIN_BACKEND=") == 1
    chip = "_310P" if target.chip == "310P" else ""
    ours = f"hwplugin uses HWPLUGIN_{target.backend.upper()}{chip}_ATTN"
    assert engine.log.count(ours) == (0 if target.backend == "cuda" else 1)
    assert engine.log.count("Did you mean HWPLUGIN_MLA_BACKEND?") == 1


def test_bfloat16_is_close_to_float32(engine):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    texts = (QUESTION, "Once upon a time, in a village by the sea,", "def fibonacci(n):")
    prompts = [tokenizer.encode(text) for text in texts]
    reference = parity.load_reference(SMOLLM2)
    parity.assert_close_on_average(engine, reference, prompts, 32, BF16_MEAN_TOLERANCE)


@pytest.mark.parametrize(
    "options",
    [
        {"allowed_token_ids": list(range(1025))},
        {"logit_bias": dict.fromkeys(range(1025), 1)},
        {"min_tokens": 1, "stop_token_ids": list(range(1000, 1128))},
        {"allowed_token_ids": [VOCAB_SIZE]},
        {"allowed_token_ids": []},
        {"logit_bias": {-1: 1}},
        {"stop_token_ids": [VOCAB_SIZE], "min_tokens": 1},
        {"prompt": [VOCAB_SIZE]},
        {"prompt": [-1]},
        {"prompt": []},
        {"prompt": [5] * 9000},
        {"prompt": None},
        {"temperature": -1},
        {"temperature": "hot"},
        {"top_p": 0},
        {"max_tokens": 10**9},
        {"n": 0},
        {"logprobs": 10**6},
        {"top_k": 2**70},
        {"repetition_detection": {"max_pattern_size": 2**70, "min_count": 2}},
        {"stop": ["\ud800"]},
        {"seed": INT64_MAX + 1},
        {"seed": INT64_MAX, "n": 2, "temperature": 1},
        {"bad_words": [""]},
        {"structured_outputs": {"regex": "("}},
        {"structured_outputs": {"json": "{"}},
        {"structured_outputs": {"grammar": "root ::= missing"}},
    ],
    ids=lambda options: str(options)[:40],
)
def test_a_bad_option_is_refused(engine, options):
    assert status_of(engine, **options) == HTTPStatus.BAD_REQUEST


@pytest.mark.parametrize(
    "options",
    [
        {"allowed_token_ids": list(range(1024))},
        {"logit_bias": dict.fromkeys(range(1024), -100)},
        {"min_tokens": 2, "stop_token_ids": list(range(1000, 1112))},
        {"stop_token_ids": list(range(1000, 1128))},
        {"seed": INT64_MAX - 1, "n": 2, "temperature": 1},
        {"seed": -INT64_MAX - 1, "temperature": 1},
        {"top_k": 2**40, "temperature": 1},
        {"temperature": 1e-30},
        {"top_p": 1e-30, "min_p": 1, "temperature": 2},
        {"repetition_penalty": 1e-300, "temperature": 1},
        {"repetition_penalty": 1e300, "temperature": 1},
        {"allowed_token_ids": [END, THE], "min_tokens": 3, "temperature": 1},
        {"allowed_token_ids": [THE, THE + 1], "bad_words": ["the"]},
        {"allowed_token_ids": [THE], "bad_words": ["thethe"], "max_tokens": 1},
        {"structured_outputs": {"choice": ["1"]}, "allowed_token_ids": [ONE, END], "min_tokens": 3},
        {"prompt": [0], "prompt_logprobs": 20, "logprobs": 20, "echo": True},
        {"max_tokens": 0, "echo": True, "logprobs": 0},
        {"use_beam_search": True, "n": 2},
    ],
    ids=lambda options: str(options)[:40],
)
def test_an_extreme_option_is_served(engine, options):
    assert status_of(engine, **options) == HTTPStatus.OK


@pytest.mark.parametrize(
    "options",
    [
        {"bad_words": ["the"], "allowed_token_ids": [THE]},
        {"max_tokens": 1, "bad_words": ["the"], "allowed_token_ids": [THE]},
        {"n": 2, "temperature": 1, "logprobs": 1, "bad_words": ["the"], "allowed_token_ids": [THE]},
        {"bad_words": ["thethe"], "allowed_token_ids": [THE]},
        {"min_tokens": 3, "allowed_token_ids": [END], "temperature": 1},
        {"structured_outputs": {"grammar": "root ::= root"}},
        {"structured_outputs": {"regex": r"a[^\s\S]"}},
        {"structured_outputs": {"regex": "[0-9]+"}, "allowed_token_ids": [THE]},
        {"structured_outputs": {"choice": ["1"]}, "bad_words": ["1"]},
    ],
    ids=lambda options: str(options)[:40],
)
def test_options_that_leave_no_token_end_the_request(engine, options):
    body = {"prompt": "Hello there", "max_tokens": 3, **options}
    status, reply = engine.server.request(COMPLETIONS, json.dumps(body).encode())
    assert status == HTTPStatus.BAD_REQUEST, reply
    message = json.loads(reply)["error"]["message"]
    assert message.startswith("No token can come next")
    assert all(option in message for option in options.keys() & CONSTRAINTS)
    _, events = engine.server.request(COMPLETIONS, json.dumps(body | {"stream": True}).encode())
    assert message in events.decode()
    wait_for_running_requests(engine, 0)


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff\xfe\x00", b'{"prompt": {"a": 1}}'])
def test_a_malformed_body_is_refused(engine, body):
    assert engine.server.request(COMPLETIONS, body)[0] == HTTPStatus.BAD_REQUEST
    assert engine.server.is_healthy()


token_ids = st.integers(0, VOCAB_SIZE - 1)
option_mixes = st.fixed_dictionaries(
    {"prompt": st.lists(token_ids, min_size=1, max_size=20)},
    optional={
        "temperature": st.floats(0, 2),
        "top_k": st.integers(-1, 2 * VOCAB_SIZE),
        "top_p": st.floats(0, 1, exclude_min=True),
        "min_p": st.floats(0, 1),
        "seed": st.integers(-INT64_MAX, INT64_MAX),
        "n": st.integers(1, 3),
        "presence_penalty": st.floats(-2, 2),
        "frequency_penalty": st.floats(-2, 2),
        "repetition_penalty": st.floats(0, exclude_min=True),
        "logit_bias": st.dictionaries(token_ids, st.floats(), max_size=3),
        "allowed_token_ids": st.lists(token_ids, min_size=1, max_size=3),
        "stop_token_ids": st.lists(token_ids, max_size=3),
        "bad_words": st.lists(st.sampled_from(["the", "a cat", "\n"]), max_size=2),
        "min_tokens": st.integers(0, 3),
        "logprobs": st.integers(0, 20),
        "prompt_logprobs": st.integers(0, 20),
        "structured_outputs": st.sampled_from([{"regex": "[a-z]+"}, {"choice": ["yes", "no"]}]),
    },
)


def made_acceptable(options):
    """Up to half of the mixes are refused. Which ones come depends on the project's constants."""
    often_refused = ("n", "repetition_penalty", "logit_bias", "top_p", "min_tokens", "bad_words")
    return {name: value for name, value in options.items() if name not in often_refused}


def assert_no_mix_of_options_stops(engine, batches):
    statuses = []

    @settings(max_examples=batches, derandomize=True, deadline=None, database=None)
    @given(st.tuples(*[option_mixes] * 6, *[option_mixes.map(made_acceptable)] * 3))
    def send_together(requests):
        with ThreadPoolExecutor(len(requests)) as pool:
            statuses.extend(pool.map(lambda options: status_of(engine, **options), requests))

    send_together()
    assert statuses.count(HTTPStatus.OK) > len(statuses) / 2
    assert_still_serves(engine)


def test_no_mix_of_options_stops_the_engine(engine):
    """nightly/test_serving.py sends more."""
    assert_no_mix_of_options_stops(engine, batches=6)


def wait_for_running_requests(engine, count):
    deadline = time.monotonic() + 60
    while engine.metric("num_requests_running") != count:
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_its_request(engine, stream):
    body = {"prompt": "Count:", "max_tokens": 8000, "ignore_eos": True, "stream": stream}
    with contextlib.closing(engine.server.connect()) as connection:
        connection.request(
            "POST", COMPLETIONS, json.dumps(body), {"Content-Type": "application/json"}
        )
        wait_for_running_requests(engine, 1)
    assert_still_serves(engine)
    wait_for_running_requests(engine, 0)
