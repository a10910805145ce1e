"""Helpers of the DCP tests: ranks as processes, and inputs in the layouts that backends give."""

import faulthandler
import multiprocessing
import multiprocessing.connection
import resource
import traceback
from dataclasses import replace

import torch

from hwplugin.kernels import head_major

SILENCE_SECONDS = 120
SPARE_TOKENS = 3


def capacity_strided(tensor):
    """[tokens, heads, ...] as the first tokens of a larger head-major buffer, NaN in the rest."""
    tokens, heads, *rest = tensor.shape
    buffer = tensor.new_full((heads, tokens + SPARE_TOKENS, *rest), torch.nan)
    return buffer[:, :tokens].transpose(0, 1).copy_(tensor)


def as_capacity_strided(partials):
    return replace(
        partials, values=capacity_strided(partials.values), lse=capacity_strided(partials.lse)
    )


def output_for(partials, world):
    tokens, heads, dim = partials.values.shape
    return head_major.empty(tokens, heads // world, dim, partials.values).fill_(torch.nan)


def start_child(function, *arguments, method="fork"):
    process = multiprocessing.get_context(method).Process(
        target=_as_child, args=(function, *arguments), daemon=True
    )
    process.start()
    return process


def _as_child(function, *arguments):
    # OpenMP's threads do not survive a fork, and some children are meant to crash.
    torch.set_num_threads(1)
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    function(*arguments)


def run_ranks(world, function, *arguments, method="fork"):
    """What `function(rank, gather, *arguments)` returns in each of `world` processes.

    `gather(x)` returns every rank's `x`. It uses pipes, which put nothing in /dev/shm.
    """
    ours, theirs = zip(*(multiprocessing.Pipe() for _ in range(world)), strict=True)
    processes = [
        start_child(_run_rank, pipe, function, rank, arguments, method=method)
        for rank, pipe in enumerate(theirs)
    ]
    try:
        while True:
            kinds, payloads = zip(*map(_receive, ours, processes), strict=True)
            if set(kinds) == {"result"}:
                return list(payloads)
            assert set(kinds) == {"gather"}, kinds
            for pipe in ours:
                pipe.send(payloads)
    finally:
        for process in processes:
            process.kill()
            process.join()


def _receive(pipe, process):
    multiprocessing.connection.wait([pipe, process.sentinel], SILENCE_SECONDS)
    assert pipe.poll(), f"a rank is silent, with exit code {process.exitcode}"
    kind, payload = pipe.recv()
    assert kind != "error", payload
    return kind, payload


def _run_rank(pipe, function, rank, arguments):
    def gather(value):
        pipe.send(("gather", value))
        return pipe.recv()

    try:
        pipe.send(("result", function(rank, gather, *arguments)))
    except BaseException:
        pipe.send(("error", traceback.format_exc()))
