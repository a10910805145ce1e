"""A prefill engine and a decode engine, and a request through both as a router would send it."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from hwplugin.harness.server import LOOPBACK
from tests.e2e import parity
from tests.e2e.engine import Engine
from tests.e2e.tiny_models import VOCAB_SIZE

NEW_TOKENS = 8
# What vllm-router sends to the prefill engine.
TO_PREFILL = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    **dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")),
}


def nixl_flags(role):
    return "--kv-transfer-config", json.dumps({"kv_connector": "NixlConnector", "kv_role": role})


def side_channel():
    """The settings of one engine's, on a port that is free."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    return {"VLLM_NIXL_SIDE_CHANNEL_HOST": LOOPBACK, "VLLM_NIXL_SIDE_CHANNEL_PORT": str(port)}


def fetched_tokens(engine):
    """The prompt tokens whose cache this engine has had from another."""
    text = engine.server.request("/metrics")[1].decode()
    counter = r'(?m)^vllm:prompt_tokens_by_source_total\{.*"external_kv_transfer".*\} (\S+)$'
    return sum(map(float, re.findall(counter, text)))


def hand_over(prefill, prompt):
    """The kv_transfer_params with which a decode engine can fetch this prompt's blocks."""
    request = {"prompt": prompt, "max_tokens": 1, "kv_transfer_params": TO_PREFILL}
    return prefill.server.post("/v1/completions", **request)["kv_transfer_params"]


@dataclass(frozen=True)
class Pair:
    prefill: Engine
    decode: Engine

    def answer(self, prompt, told_to_decode=None):
        """Greedy, and reported as an answer to `prompt` whatever the decode engine was told."""
        params = hand_over(self.prefill, prompt)
        told = [told_to_decode or prompt]
        [choice] = self.decode.greedy(told, NEW_TOKENS, kv_transfer_params=params)
        return choice | {"prompt_token_ids": prompt}

    def answers(self, prompts):
        """Sent all at once, so that the prompts' chunks end in the middle of blocks."""
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(self.answer, prompts))


def red_and_blue(pair, reference, seed, length=300):
    """Prefill reads a red prompt, and decode is told a blue one. The gaps from red, then blue.

    Only a transfer can make the first small. Each call needs a seed of its own, since decode
    keeps the red blocks in its prefix cache under the blue tokens.
    """
    red, blue = parity.random_prompts((length, length), VOCAB_SIZE, seed)
    blue[-1] = red[-1]  # decode computes the last token itself
    before = fetched_tokens(pair.decode)
    choice = pair.answer(red, told_to_decode=blue)
    assert fetched_tokens(pair.decode) - before == length
    return [parity.errors(reference, [choice | {"prompt_token_ids": one}]) for one in (red, blue)]
