"""2,000 mixed requests, 32 at a time, with cancellations and preemption. Memory must stay flat."""

import contextlib
import json
import random
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus

import psutil
import pytest

from tests.e2e import parity
from tests.e2e.tiny_models import VOCAB_SIZE
from tests.environment import child_environment

pytestmark = pytest.mark.host_only

MIB = 2**20
SEED, CONCURRENCY = 0, 32
ROUNDS, WARM_UP_ROUNDS, ROUND_REQUESTS = 8, 2, 250
# For each process, over the 1,500 requests after warm-up. It allows for the heap's high-water mark,
# which creeps up as rarer batches come.
MAX_GROWTH_MIB = 32
# The cache holds 2,048 tokens, and a full batch wants more.
FLAGS = (
    *("--skip-tokenizer-init", "--dtype", "float32", "--block-size", 16),
    *("--num-gpu-blocks-override", 128, "--kv-cache-memory-bytes", "16M"),
    *("--max-num-seqs", CONCURRENCY, "--max-num-batched-tokens", 256),
)
PREFIXES = parity.random_prompts((0, 0, 0, 16, 50, 128), VOCAB_SIZE, seed=1)
OWN_LENGTHS = (1, 2, 15, 16, 17, 40, 40, 90, 200)
NEW_TOKENS = (1, 4, 12, 24, 48)
CANCELLED_SHARE, TOKENS_IF_CANCELLED = 0.1, 180
SAMPLING = (
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "seed": 7},
    {"temperature": 1.2, "min_p": 0.05},
    {"temperature": 0.8, "repetition_penalty": 1.2, "frequency_penalty": 0.5},
    {"temperature": 1, "allowed_token_ids": list(range(100, 140)), "logit_bias": {101: 3}},
    {"temperature": 1, "stop_token_ids": list(range(10, 50)), "min_tokens": 1},
)
DRAIN_SECONDS = 120
# In a new process, since the caches read their size once. Unlimited, it grows by over 300 MiB.
GROWTH_WITH_NEW_BATCH_SIZES = """
import psutil, torch
from hwplugin.backends.host import resources

resources.limit_cached_kernels()
torch.set_num_threads(1)
weight = torch.ops.mkldnn._reorder_linear_weight(torch.ones(384, 128), 32)
for batch_sizes in (range(1, 200), range(200, 700)):
    resources.release_freed_memory()
    before = psutil.Process().memory_info().rss
    for rows in batch_sizes:
        torch.ops.mkldnn._linear_pointwise(torch.ones(rows, 128), weight, None, "none", [], "")
resources.release_freed_memory()
print((psutil.Process().memory_info().rss - before) >> 20)
"""


@dataclass(frozen=True)
class Request:
    body: dict
    events_before_hanging_up: int | None

    @property
    def is_greedy(self):
        return self.body["temperature"] == 0


def make_request(rng):
    body = {
        "prompt": rng.choice(PREFIXES) + rng.choices(range(VOCAB_SIZE), k=rng.choice(OWN_LENGTHS)),
        "max_tokens": rng.choice(NEW_TOKENS),
        "stream": rng.random() < 0.5,
        "logprobs": rng.choice((None, None, 1, 5)),
        "ignore_eos": True,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
        **rng.choice(SAMPLING),
    }
    body["n"] = rng.choice((1, 1, 1, 2, 3)) if body["temperature"] else 1
    if not body["stream"] and rng.random() < 0.1:
        body["prompt_logprobs"] = 1
    if rng.random() >= CANCELLED_SHARE:
        return Request(body, None)
    # Too long to end by itself first. With no event read, it is still queued or in prefill.
    body |= {"max_tokens": TOKENS_IF_CANCELLED, "stop_token_ids": []}
    return Request(body, rng.choice((0, 1, 5)) if body["stream"] else 0)


def send(server, request):
    """Its choices, each checked, or none if it hangs up."""
    with contextlib.closing(server.connect()) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", json.dumps(request.body), headers)
        if request.events_before_hanging_up == 0 and not request.body["stream"]:
            return []
        with connection.getresponse() as response:
            assert response.status == HTTPStatus.OK, response.read()
            if request.events_before_hanging_up is not None:
                for _ in range(request.events_before_hanging_up):
                    assert next(events(response))["choices"]
                return []
            replies = list(events(response)) if request.body["stream"] else [json.load(response)]
    parts = [part for reply in replies for part in reply["choices"]]
    return [
        checked(request.body, [part for part in parts if part["index"] == index])
        for index in range(request.body["n"])
    ]


def events(response):
    for line in response:
        if line.strip() == b"data: [DONE]":
            return
        if line.strip():
            yield json.loads(line.removeprefix(b"data: "))
    raise AssertionError("the stream was cut short")


def checked(body, parts):
    tokens = [token for part in parts for token in part["token_ids"]]
    stops = body.get("stop_token_ids", ())
    if parts[-1]["finish_reason"] == "stop":
        assert tokens[-1] in stops
    else:
        assert (parts[-1]["finish_reason"], len(tokens)) == ("length", body["max_tokens"])
    assert not set(tokens[:-1]) & set(stops)
    assert set(tokens) <= set(body.get("allowed_token_ids", range(VOCAB_SIZE)))
    tops = [top for part in parts if part["logprobs"] for top in part["logprobs"]["top_logprobs"]]
    assert len(tops) == (len(tokens) if body["logprobs"] else 0)
    return {
        "prompt_token_ids": body["prompt"],
        "token_ids": tokens,
        "logprobs": {"top_logprobs": tops},
    }


def wait_until_idle(engine):
    """A request that was cancelled and not freed would keep its blocks."""
    deadline = time.monotonic() + DRAIN_SECONDS
    gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    while any(busy := [engine.metric(name) for name in gauges]):
        assert time.monotonic() < deadline, dict(zip(gauges, busy, strict=True))
        time.sleep(0.1)


def resident_mib(server):
    [front] = [p for p in psutil.Process().children() if str(server.port) in p.cmdline()]
    family = [front, *front.children(recursive=True)]
    return {f"{p.name()} {p.pid}": p.memory_info().rss / MIB for p in family}


def soak(engine, model):
    rng, totals, greedy, memory = random.Random(SEED), Counter(), [], []
    start_up_log = engine.log
    for _ in range(ROUNDS):
        requests = [make_request(rng) for _ in range(ROUND_REQUESTS)]
        with ThreadPoolExecutor(CONCURRENCY) as pool:
            answers = list(pool.map(partial(send, engine.server), requests))
        for request, choices in zip(requests, answers, strict=True):
            totals["finished" if choices else "cancelled"] += request.body["n"]
            totals["cancelled requests"] += not choices
            totals["tokens"] += sum(len(choice["token_ids"]) for choice in choices)
            greedy += choices if request.is_greedy and request.body["logprobs"] else []
        wait_until_idle(engine)
        memory.append(resident_mib(engine.server))

    counted = ("request_success", "generation_tokens", "num_preemptions", "prefix_cache_hits")
    metrics = {name: engine.metric(f"{name}_total") for name in counted}
    print(f"\nclients: {dict(totals)}\nengine: {metrics}")
    for process in memory[0]:
        print(f"{process}, MiB:", *(f"{sample[process]:.1f}" for sample in memory))
    # vLLM has no count of cancellations. They show as work that was begun and never finished.
    assert metrics["request_success"] == totals["finished"]
    abandoned_tokens = metrics["generation_tokens"] - totals["tokens"]
    assert 0 < abandoned_tokens < totals["cancelled"] * TOKENS_IF_CANCELLED / 2
    assert metrics["num_preemptions"] > 0
    assert metrics["prefix_cache_hits"] > 0
    assert "Traceback" not in engine.log.removeprefix(start_up_log)
    print(f"greedy answers compared with transformers: {len(greedy)}")
    parity.assert_parity(parity.load_reference(model), greedy)

    warm = memory[WARM_UP_ROUNDS - 1]
    assert memory[-1].keys() == warm.keys()
    growth = {name: max(x[name] for x in memory[WARM_UP_ROUNDS:]) - warm[name] for name in warm}
    assert max(growth.values()) <= MAX_GROWTH_MIB, growth


def test_soak(start_engine, tiny_model):
    model = tiny_model("deepseek_v3")
    # A tiny model gains nothing from more threads, and the clients and the front end need cores.
    with start_engine(model, *FLAGS, HWPLUGIN_HOST_THREADS="1") as engine:
        soak(engine, model)


def test_memory_does_not_grow_with_each_new_batch_size():
    command = [sys.executable, "-c", GROWTH_WITH_NEW_BATCH_SIZES]
    assert int(subprocess.check_output(command, env=child_environment()).split()[-1]) < 64
