"""What the default and the nightly tests of parallel layouts both check."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

from hwplugin.harness.server import POLL_SECONDS
from tests.e2e import parity, tiny_models
from tests.e2e.hosts import wait_until

FLAGS = (*tiny_models.FLAGS, "--dtype", "float32")
PROMPTS = parity.random_prompts(tiny_models.PROMPT_LENGTHS, tiny_models.VOCAB_SIZE)
MASTER_PORT = 29600
FAILURE_SECONDS = 60
DRAFT_TOKENS = 3


def assert_parity(engine, model, new_tokens=12):
    reference = parity.load_reference(model)
    parity.assert_parity(reference, engine.greedy(PROMPTS, new_tokens))
    hits = engine.metric("prefix_cache_hits_total")
    sharing_a_prefix = [PROMPTS[-1][:100] + prompt for prompt in PROMPTS[:3]]
    parity.assert_parity(reference, engine.greedy(sharing_a_prefix, 3))
    assert engine.metric("prefix_cache_hits_total") > hits


def watched_matmuls(engine, prompts=PROMPTS, new_tokens=6):
    """Every rank's query-side and value-side matmuls, in steps of one token and of several."""
    engine.ask_workers("watch_matmuls")
    engine.choices(list(prompts), temperature=0, ignore_eos=True, max_tokens=new_tokens)
    seen = [x for rank in engine.ask_workers("watched_matmuls") for x in rank]
    assert {matmul["side"] for matmul in seen if matmul["tokens"] > 1} == {"query", "value"}
    return seen


def assert_matmuls_get_the_merged_heads_apart(engine):
    seen = watched_matmuls(engine)
    assert all(matmul["apart"] for matmul in seen)
    assert all(matmul["uncopied"] for matmul in seen if matmul["side"] == "value")


def assert_multi_token_decode(engine, model):
    """Prompts that end a few tokens past a cached prefix look just like drafts to verify."""
    engine.ask_workers("decode_short_queries", str(DRAFT_TOKENS + 1))
    engine.complete(PROMPTS[-1], max_tokens=1)
    answers = []
    for extra in range(2, DRAFT_TOKENS + 2):
        answers += engine.greedy([PROMPTS[-1][:64] + PROMPTS[1][:extra]], 2)
        answers += engine.greedy([PROMPTS[2][:extra]], 2)
    assert min(map(int, engine.ask_workers("multi_token_steps"))) >= len(answers)
    parity.assert_parity(parity.load_reference(model), answers)


def across_nodes(head, rank):
    flags = ("--nnodes", 2, "--node-rank", rank, "--master-addr", head.address)
    return (*flags, "--master-port", MASTER_PORT, *(["--headless"] if rank else []))


def assert_a_fault_ends_everything(engine, hosts, cause_fault):
    """The fault comes once a long answer has begun."""
    before = engine.metric("generation_tokens_total")
    request = {"prompt": PROMPTS[1], "max_tokens": 480, "ignore_eos": True, "n": 8}
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(engine.server.request, "/v1/completions", json.dumps(request).encode())
        while engine.metric("generation_tokens_total") == before:
            time.sleep(POLL_SECONDS)
        cause_fault()
        start = time.monotonic()
        try:
            status, body = reply.result(FAILURE_SECONDS)
        except TimeoutError:
            for host in hosts:  # or else the pool would wait for the request
                host.kill_all()
            raise
    answered = time.monotonic() - start
    assert status == 500
    assert "error" in json.loads(body)

    def leftovers():
        return [item for host in hosts for item in (*host.processes(), *host.shared_files())]

    wait_until(lambda: not leftovers(), FAILURE_SECONDS)
    print(f"error after {answered:.1f} s, all gone after {time.monotonic() - start:.1f} s")
    assert leftovers() == []
