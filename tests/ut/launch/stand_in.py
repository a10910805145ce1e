"""Stands in for `vllm` or `ray`. STAND_IN says what it does after recording its call."""

import json
import os
import signal
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

LIFE_SECONDS = 120


class Health(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(503 if (program.parent / "loading").exists() else 200)
        self.end_headers()


def record_signal(number, _):
    program.with_name(f"signal-{os.getpid()}").write_text(signal.Signals(number).name)
    if role != "stubborn":
        sys.exit(0)


program, arguments, role = Path(sys.argv[0]), sys.argv[1:], os.environ.get("STAND_IN")
call = {"arguments": arguments, "environment": dict(os.environ), "pids": [os.getpid()]}
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, record_signal)
if role in ("with a worker", "stubborn"):  # one that its parent does not take along
    call["pids"].append(subprocess.Popen(["sleep", str(LIFE_SECONDS)]).pid)
draft = program.with_name(f"{program.name}-{os.getpid()}")
draft.write_text(json.dumps(call))
draft.rename(draft.with_suffix(".json"))
if role and role != "loading" and "--port" in arguments:
    server = HTTPServer(("127.0.0.1", int(arguments[arguments.index("--port") + 1])), Health)
    signal.alarm(LIFE_SECONDS)
    server.serve_forever()
elif role:
    time.sleep(LIFE_SECONDS)
