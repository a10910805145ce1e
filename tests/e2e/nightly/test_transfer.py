"""Prefill on one engine and decode on another, with real NIXL over loopback."""

import contextlib
import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus

import psutil
import pytest

from hwplugin.harness.server import LOOPBACK
from hwplugin.topology.serving.roles import Role
from hwplugin.topology.serving.transfer import transfer_arguments
from tests.e2e import npu_checks, parity, speculation
from tests.e2e.npu_checks import DEEPSEEK, FLAGS, SMALL_CACHE
from tests.e2e.tiny_models import VOCAB_SIZE
from tests.e2e.transfer import (
    NEW_TOKENS,
    Pair,
    fetched_tokens,
    hand_over,
    nixl_flags,
    red_and_blue,
    side_channel,
)

pytestmark = pytest.mark.host_only

GQA = {"name": "qwen3"}
# With every expert chosen, no rounding changes a token's choice.
MLA = DEEPSEEK | {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 16}
# Around the ends of a block of 128 tokens, and of a chunk of 96.
LENGTHS = (1, 15, 128, 129, 300)
EXACT = (*FLAGS, *SMALL_CACHE, "--dtype", "float32")
HALF = (*FLAGS, *SMALL_CACHE, "--dtype", "float16")
PREFILL, DECODE = (transfer_arguments(role, "host", "host") for role in Role)
UNRELATED = 0.1  # the least mean gap from the answer to another prompt
FAILURE_SECONDS = 15  # a handshake that nobody answers takes 5, and a heartbeat's may come first


def prompts(seed, lengths=LENGTHS):
    return parity.random_prompts(lengths, VOCAB_SIZE, seed)


@contextlib.contextmanager
def together(*starts):
    """Engines that load at the same time."""
    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor(len(starts)) as pool:
            engines = list(pool.map(stack.enter_context, starts))
        yield engines


def processes_of(engine):
    """The front end, and then its descendants."""
    [front_end] = (
        child for child in psutil.Process().children() if str(engine.server.port) in child.cmdline()
    )
    return [front_end, *front_end.children(recursive=True)]


def ask(engine, prompt, params):
    body = {"prompt": prompt, "max_tokens": 2, "kv_transfer_params": params}
    status, reply = engine.server.request("/v1/completions", json.dumps(body).encode())
    return status, reply.decode()


def assert_exact_transfer(pair, reference, seed):
    before = fetched_tokens(pair.decode)
    parity.assert_parity(reference, pair.answers(prompts(seed)))
    assert fetched_tokens(pair.decode) - before == sum(LENGTHS) - 1  # none for a lone token
    from_red, from_blue = red_and_blue(pair, reference, seed + 1000)
    print(f"gap from red: {from_red.max():.1e}, mean from blue: {from_blue.mean():.2f}")
    assert from_red.max() <= parity.FLOAT32_TOLERANCE
    assert from_blue.mean() > UNRELATED


class TestHostToHost:
    @pytest.fixture(scope="class")
    @staticmethod
    def reference(tiny_model):
        return parity.load_reference(tiny_model(**GQA))

    @pytest.fixture(scope="class")
    @staticmethod
    def start_prefill(start_engine, tiny_model):
        model = tiny_model(**GQA)
        return lambda *flags, **settings: start_engine(model, *EXACT, *PREFILL, *flags, **settings)

    @pytest.fixture(scope="class")
    @staticmethod
    def pair(start_engine, start_prefill, tiny_model):
        decode = start_engine(tiny_model(**GQA), *EXACT, *DECODE, "-tp", 2, **side_channel())
        with together(start_prefill(**side_channel()), decode) as engines:
            yield Pair(*engines)

    def test_a_wrong_size_in_the_first_request_harms_neither_engine(self, pair, reference):
        [prompt] = prompts(1, [200])
        params = hand_over(pair.prefill, prompt)
        # The first asks for ranks that are not there, and the second gets as far as a plan.
        for tp_size in (4, 2):
            status, _ = ask(pair.decode, prompt, params | {"tp_size": tp_size})
            assert status == HTTPStatus.INTERNAL_SERVER_ERROR
        parity.assert_parity(reference, [pair.answer(prompt)])

    def test_parity_and_red_and_blue(self, pair, reference):
        assert_exact_transfer(pair, reference, seed=2)

    def test_a_prefix_that_either_side_has_cached(self, pair, reference):
        on_prefill, on_decode = prompts(3, [300, 300])
        pair.prefill.complete(on_prefill[:270], max_tokens=1)  # this fills no buffer
        pair.decode.complete(on_decode[:270], max_tokens=1)
        parity.assert_parity(reference, pair.answers([on_prefill, on_decode]))

    def test_bad_parameters_fail_only_their_request(self, pair, reference):
        refused = (
            {"remote_block_ids": None},
            {"remote_block_ids": [[-1, 2, 3]]},
            {"remote_block_ids": [1, 2, 3]},
            {"remote_engine_id": ["x"]},
            {"remote_port": "x"},
            {"remote_blocks_expiry_time": "x"},
            {"remote_num_tokens": 301},
            {"do_remote_decode": True},
        )
        failed = (
            {"remote_block_ids": [[1]]},
            {"remote_block_ids": [[1, 2, 3], [4]]},
            {"remote_block_ids": [[1, 2, 10**6]]},
            {"remote_engine_id": "another"},
            {"remote_blocks_expiry_time": 0},
        )
        for seed, change in enumerate((*refused, *failed), start=100):
            [prompt] = prompts(seed, [300])
            status, reply = ask(pair.decode, prompt, hand_over(pair.prefill, prompt) | change)
            assert status == (400 if change in refused else 500), (change, reply)
        assert ask(pair.decode, prompt, {"do_remote_prefill": True})[0] == HTTPStatus.BAD_REQUEST
        own_blocks = hand_over(pair.prefill, prompt)
        assert ask(pair.prefill, prompt, own_blocks)[0] == HTTPStatus.INTERNAL_SERVER_ERROR
        assert_exact_transfer(pair, reference, seed=4)

    def test_an_idle_engine_sleeps_and_listens_only_on_its_address(self, pair):
        family = processes_of(pair.decode)
        sockets = [one for process in family for one in process.net_connections("tcp")]
        assert {one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN} == {LOOPBACK}

        def cpu_seconds():
            return sum(sum(process.cpu_times()[:2]) for process in family)

        time.sleep(3)  # vLLM's own queues spin for a while after a step
        before = cpu_seconds()
        time.sleep(5)
        cores = (cpu_seconds() - before) / 5
        print(f"idle: {cores:.3f} cores")
        assert cores < 0.15

    def test_prefill_is_killed_comes_back_and_drains(self, pair, start_prefill, reference):
        channel, decode = side_channel(), pair.decode
        with start_prefill(**channel) as prefill:
            known, lost, unknown = prompts(5, [300] * 3)
            parity.assert_parity(reference, [Pair(prefill, decode).answer(known)])
            held = [(prompt, hand_over(prefill, prompt)) for prompt in (lost, unknown)]
            for process in processes_of(prefill):
                process.kill()
            # The first meets a broken connection, and the second a handshake with nobody.
            for prompt, params in held:
                start = time.monotonic()
                assert ask(decode, prompt, params)[0] == HTTPStatus.INTERNAL_SERVER_ERROR
                print(f"an error after {time.monotonic() - start:.1f} s")
                assert time.monotonic() - start < FAILURE_SECONDS
        parity.assert_parity(reference, decode.greedy([lost], NEW_TOKENS))

        with start_prefill("--shutdown-timeout", 60, **channel) as prefill:
            assert ask(decode, *held[1])[0] == HTTPStatus.INTERNAL_SERVER_ERROR
            assert_exact_transfer(Pair(prefill, decode), reference, seed=6)

            [prompt] = prompts(7, [300])
            params, front_end = hand_over(prefill, prompt), processes_of(prefill)[0]
            front_end.send_signal(signal.SIGTERM)
            time.sleep(8)
            answers = decode.greedy([prompt], NEW_TOKENS, kv_transfer_params=params)
            parity.assert_parity(reference, answers)
            start = time.monotonic()
            assert front_end.wait(FAILURE_SECONDS) == 0
            print(f"prefill left {time.monotonic() - start:.1f} s after the fetch")


@pytest.mark.parametrize(
    ("model", "dcp"), [(GQA, 1), (MLA, 1), (MLA, 2)], ids=["gqa", "mla", "dcp"]
)
def test_between_host_and_an_npu_with_unequal_tp(
    start_engine, start_npu_engine, tiny_model, model, dcp
):
    """Each engine has both roles, and only the flags that a user of vLLM would write."""
    folder, flags = tiny_model(**model), (*HALF, *nixl_flags("kv_both"))
    reference, tolerance = parity.load_reference(folder), npu_checks.TOLERANCES["float16"]
    starts = (
        start_engine(folder, *flags, **side_channel()),
        start_npu_engine(folder, *flags, "-tp", 2, "-dcp", dcp, **side_channel()),
    )
    with together(*starts) as (host, npu):
        alone = [
            parity.errors(reference, one.greedy(prompts(9), NEW_TOKENS)) for one in (host, npu)
        ]
        print("mean gaps with no transfer:", *(f"{gaps.mean():.4f}" for gaps in alone))
        for seed, pair in ((10, Pair(host, npu)), (20, Pair(npu, host))):
            gap = parity.errors(reference, pair.answers(prompts(seed))).mean()
            red, blue = (gaps.mean() for gaps in red_and_blue(pair, reference, seed + 1))
            npu.ask_workers("plant_plain_block_copy")
            faulty = red_and_blue(pair, reference, seed + 2)[0].mean()
            npu.ask_workers("remove_plain_block_copy")
            print(f"mean gap {gap:.4f}, red {red:.4f}, blue {blue:.2f}, plain copy {faulty:.2f}")
            assert max(gap, red) <= tolerance
            assert blue > UNRELATED
            assert not faulty <= UNRELATED  # it may be NaN


@pytest.mark.parametrize(
    ("model", "prefill_flags", "decode_flags"),
    [
        pytest.param(MLA, ("-tp", 2, "-dcp", 2), ("-tp", 2, "-dcp", 2), id="dcp"),
        pytest.param({"name": "deepseek_v32"}, ("-pp", 2), (), id="sparse-from-a-pipeline"),
        pytest.param({"name": "gemma2"}, ("-tp", 2), (), id="sliding-window"),
    ],
)
def test_other_models_and_layouts(start_engine, tiny_model, model, prefill_flags, decode_flags):
    folder = tiny_model(**model)
    starts = (
        start_engine(folder, *EXACT, *PREFILL, *prefill_flags, **side_channel()),
        start_engine(folder, *EXACT, *DECODE, *decode_flags, **side_channel()),
    )
    with together(*starts) as engines:
        assert_exact_transfer(Pair(*engines), parity.load_reference(folder), seed=30)


def test_sparse_mla_with_drafts_between_npus(start_npu_engine, tiny_model):
    folder = speculation.with_mtp(tiny_model(**npu_checks.DEEPSEEK_SPARSE))
    flags = (*HALF, "-sc.method", "mtp", "-sc.num_speculative_tokens", 2)
    starts = (
        start_npu_engine(
            folder, *flags, *transfer_arguments(role, "ascend", "ascend"), **side_channel()
        )
        for role in Role
    )
    with together(*starts) as engines:
        pair = Pair(*engines)
        reference = parity.load_reference(folder)
        red, blue = (gaps.mean() for gaps in red_and_blue(pair, reference, seed=40))
        # Rounding swaps the tokens that the index chooses, with no transfer too.
        alone = parity.errors(reference, pair.prefill.greedy(prompts(40, [300]), NEW_TOKENS)).mean()
        print(f"mean gap from red {red:.4f}, from blue {blue:.2f}, with no transfer {alone:.4f}")
        assert red <= 1.5 * alone <= npu_checks.SWAPPED_TOKENS_TOLERANCE < blue
        assert pair.decode.metric("spec_decode_num_draft_tokens_total") > 0
