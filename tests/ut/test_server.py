"""The server that benchmarks and tests start leaves nothing behind."""

import sys

import psutil

from hwplugin.harness.server import running_server

FRONT_END = """
import http.server, os, subprocess, sys
worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
print(os.getpid(), worker.pid, flush=True)

class Health(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()

http.server.HTTPServer(("127.0.0.1", int(sys.argv[-1])), Health).serve_forever()
"""


def has_ended(process):
    try:
        process.wait(2)
    except psutil.TimeoutExpired:
        return process.status() == psutil.STATUS_ZOMBIE  # where nothing reaps orphans
    return True


def test_workers_are_stopped_even_if_the_front_end_has_died(tmp_path):
    log = tmp_path / "log"
    with running_server("model", [], log, vllm_command=[sys.executable, "-c", FRONT_END]):
        front_end, worker = (psutil.Process(int(pid)) for pid in log.read_text().split()[:2])
        front_end.kill()
        assert has_ended(front_end)
    assert has_ended(worker)
