"""`hwplugin check`: the verdict on one layout."""

from typing import Annotated

import typer

from hwplugin.api.answers import judge_layout
from hwplugin.api.results import gib
from hwplugin.api.traffic import Traffic
from hwplugin.cli import traffic as load
from hwplugin.cli import verdicts
from hwplugin.cli.output import EXIT_FAILED, JsonFlag, print_json
from hwplugin.cli.question import Question, asks_a_question
from hwplugin.diagnostics.meta_device.verify import Verification
from hwplugin.topology.estimates.memory import Memory
from hwplugin.topology.judge import Judge, Verdict
from hwplugin.topology.serving.layout import Layout

BAR_WIDTH = 40


@asks_a_question
def check(
    question: Question,
    ask_vllm: Annotated[
        bool, typer.Option("--verify", help="Also build vLLM's own model, without weights.")
    ] = False,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Let --verify run the model's own code.")
    ] = False,
    as_json: JsonFlag = False,
    *,
    input_len: load.InputLen = None,
    output_len: load.OutputLen = None,
    max_concurrency: load.MaxConcurrency = None,
    request_rate: load.RequestRate = None,
    calibrate: load.Calibrate = None,
) -> None:
    """Judge one layout. Without --nodes, there are as many nodes as it needs."""
    traffic = Traffic(
        input_len=input_len,
        output_len=output_len,
        max_concurrency=max_concurrency,
        request_rate=request_rate,
        calibrate=calibrate,
    )
    answer = judge_layout(question, ask_vllm, trust_remote_code, traffic)
    verdict = answer.verdict
    verification = answer.verification
    if as_json:
        print_json(answer.result().to_dict())
    else:
        _print(answer.judge, verdict, answer.nearest, answer.smallest)
        if verification:
            _print_verification(verification, verdict)
    if not verdict.works or (verification and not verification.valid):
        raise typer.Exit(EXIT_FAILED)


def _print(judge: Judge, verdict: Verdict, nearest: list[Layout], smallest: Verdict | None) -> None:
    layout = verdict.layout
    outcome = "works" if verdict.works else "does not fit" if verdict.is_valid else "is not valid"
    print(f"{layout} on {layout.devices} x {judge.cluster.device.name} {outcome}.")
    verdicts.print_problems(verdict)
    if nearest:
        print(f"The nearest layouts that work: {', '.join(map(str, nearest))}.")
    if verdict.memory:
        _print_memory(verdict.memory)
    if verdict.works:
        _print_speed(verdict)
        verdicts.print_rank_map(verdict.placement)
    verdicts.print_smallest(smallest)
    verdicts.print_notes(judge, verdict)


def _print_speed(verdict: Verdict) -> None:
    if latency := verdict.latency:
        print(f"Estimated speed of one replica, with {latency.load}:")
        print(f"  {latency.ttft_seconds * 1000:,.0f} ms to the first token (TTFT)")
        print(f"  {latency.tpot_seconds * 1000:,.1f} ms for each further one (TPOT)")
        print(f"  {latency.output_tokens_per_s:,.0f} output tokens/s")
    elif speed := verdict.speed:
        replicas = verdict.placement.replicas
        print(f"Estimated speed, with {verdicts.USUAL_LOAD}:")
        print(f"  {speed.one_request:,.0f} output tokens/s for one request alone")
        print(f"  {speed.cluster / replicas:,.0f} for one replica when it is full")
        if replicas > 1:
            print(f"  {speed.cluster:,.0f} for the {replicas} replicas that these nodes hold")


def _print_memory(memory: Memory) -> None:
    least, most = map(gib, memory.overhead_range)
    offloaded = f", of which {gib(memory.offloaded):.1f} offloaded" if memory.offloaded else ""
    print(f"Each device's {gib(memory.total):.1f} GiB: {verdicts.memory_bar(memory, BAR_WIDTH)}")
    print(f"  # weights   {gib(memory.weights):.1f} GiB{offloaded}")
    print(f"  + overhead  {least:.1f} to {most:.1f} GiB, taken as {gib(memory.overhead):.1f}")
    print(f"  = cache     {gib(memory.cache):.1f} GiB, at {memory.token_bytes:,} bytes a token")
    print(
        f"One engine caches {memory.tokens:,} tokens: {memory.requests:.1f} requests of "
        f"{memory.context:,} at once. The longest context is {memory.longest_context:,}."
    )


def _print_verification(theirs: Verification, verdict: Verdict) -> None:
    print(f"vLLM's own model {'builds' if theirs.valid else f'fails: {theirs.error}'}")
    if theirs.valid != verdict.is_valid:
        print("  That differs from our verdict. A build sees only what fails before weights load.")
    if theirs.valid and (ours := verdict.memory):
        print(f"  weights        {theirs.weights_gib} GiB, and ours {gib(ours.weights)}")
        print(f"  bytes a token  {theirs.kv_bytes_per_token}, and ours {ours.token_bytes}")
    print(f"  {theirs.note}")
