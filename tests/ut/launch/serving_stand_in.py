"""Stands in for `vllm serve` where a test sends requests. Files beside it say how it misbehaves.

It loads the middleware that its command names, as vLLM does.
"""

import asyncio
import json
import os
import pkgutil
import sys
import time
from pathlib import Path

import uvicorn

TOKEN_SECONDS = 0.05
program, arguments = Path(sys.argv[0]), sys.argv[1:]
counts = {"tokens": 0, "running": 0, "taken": 0}


def value(flag):
    return arguments[arguments.index(flag) + 1]


def is_told(what):
    return program.with_name(what).exists() or program.with_name(f"{what}-{os.getpid()}").exists()


def metrics():
    by_source = 'vllm:prompt_tokens_by_source_total{source="external_kv_transfer"}'
    lines = {
        'vllm:generation_tokens_total{engine="0"}': counts["tokens"],
        'vllm:num_requests_running{engine="0"}': 0 if is_told("frozen") else counts["running"],
        by_source: counts["taken"],
    }
    return "".join(f"{name} {count}\n" for name, count in lines.items())


async def tokens(count):
    counts["running"] += 1
    try:
        for _ in range(count):
            await asyncio.sleep(TOKEN_SECONDS)
            while is_told("frozen"):
                await asyncio.sleep(TOKEN_SECONDS)
            counts["tokens"] += 1
            yield
    finally:
        counts["running"] -= 1


async def complete(request, start, write):
    where = request.get("kv_transfer_params") or {}
    if where.get("do_remote_prefill"):
        if is_told("mismatched"):
            await start(500)
            return await write("the hashes differ")
        counts["taken"] += not is_told("recomputing")
    answer = {"choices": [{"index": 0, "text": value("--port"), "finish_reason": "length"}]}
    if request.get("stream"):
        await start(200, "text/event-stream")
        async for _ in tokens(request["max_tokens"]):
            await write(f"data: {json.dumps(answer)}\n\n", more=True)
        return await write("data: [DONE]\n\n")
    async for _ in tokens(request["max_tokens"]):
        pass
    if where.get("do_remote_decode"):
        answer["kv_transfer_params"] = {"do_remote_prefill": True}
    await start(200)
    return await write(json.dumps(answer))


async def application(scope, receive, send):
    async def start(status, kind="application/json"):
        headers = [(b"content-type", kind.encode())]
        await send({"type": "http.response.start", "status": status, "headers": headers})

    async def write(text, more=False):
        await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

    key, path = os.environ.get("VLLM_API_KEY"), scope["path"]
    given = dict(scope["headers"]).get(b"authorization")
    if key and path.startswith("/v1") and given != f"Bearer {key}".encode():
        await start(401)
        await write("{}")
    elif path == "/v1/completions":
        await complete(json.loads((await receive())["body"]), start, write)
    else:
        await start(200)
        await write(metrics() if path == "/metrics" else "{}")


call = {"arguments": arguments, "environment": dict(os.environ), "pids": [os.getpid()]}
draft = program.with_name(f"vllm-{os.getpid()}")
draft.write_text(json.dumps(call))
draft.rename(draft.with_suffix(".json"))
print("INFO [selection.py:44] hwplugin uses STAND_IN for attention: it is a test.", flush=True)
if is_told("broken"):
    sys.exit("The weights are missing.")
if "--headless" in arguments:
    time.sleep(120)
    sys.exit()
gate = pkgutil.resolve_name(value("--middleware"))(application)
uvicorn.run(
    gate,
    host=os.environ.get("STAND_IN_HOST", "127.0.0.1"),
    port=int(value("--port")),
    lifespan="off",
    log_level="warning",
    timeout_graceful_shutdown=0,
)
