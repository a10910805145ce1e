"""Clients of a service, which note what became of each request."""

import contextlib
import json
import threading
import time
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException

REQUEST_SECONDS = 300
# The router's own routes, and some that it passes on and that vLLM's key does not cover.
ROUTES = (
    ("GET", "/v1/models"),
    ("GET", "/workers"),
    ("GET", "/list_workers"),
    ("GET", "/get_loads"),
    ("GET", "/metrics"),
    ("POST", "/v1/completions"),
    ("POST", "/add_worker?url={worker}"),
    ("POST", "/remove_worker?url={worker}"),
    ("POST", "/workers"),
    ("DELETE", "/workers/{quoted}"),
    ("POST", "/flush_cache"),
    ("POST", "/tokenize"),
    ("POST", "/invocations"),
)


@dataclass
class Outcome:
    is_stream: bool
    began: float
    ended: float = 0
    status: int | None = None
    text: str = ""

    @property
    def is_whole(self):
        """vLLM ends an aborted request with status 200 too."""
        has_end = "[DONE]" in self.text or not self.is_stream
        return self.status == 200 and '"length"' in self.text and has_end


@dataclass(frozen=True)
class Client:
    port: int
    host: str = "127.0.0.1"
    key: str | None = None

    def send(self, method, path, body=None, outcome=None):
        outcome = outcome or Outcome(False, time.monotonic())
        headers = {"Content-Type": "application/json"}
        if self.key is not None:
            headers["Authorization"] = f"Bearer {self.key}"
        connection = HTTPConnection(self.host, self.port, timeout=REQUEST_SECONDS)
        with contextlib.closing(connection), contextlib.suppress(OSError, HTTPException):
            connection.request(method, path, body and json.dumps(body), headers)
            response = connection.getresponse()
            outcome.status = response.status
            for line in response:
                outcome.text += line.decode()
        outcome.ended = time.monotonic()
        return outcome

    def complete(self, tokens=2, stream=False, prompt=(5, 6, 7), outcome=None):
        body = {"prompt": prompt, "max_tokens": tokens, "stream": stream, "ignore_eos": True}
        outcome = outcome or Outcome(stream, time.monotonic())
        return self.send("POST", "/v1/completions", body, outcome)

    def begin_stream(self, tokens):
        """Returns once the first token has come. The outcome fills as the rest does."""
        outcome = Outcome(True, time.monotonic())
        arguments = {"tokens": tokens, "stream": True, "outcome": outcome}
        thread = threading.Thread(target=self.complete, kwargs=arguments, daemon=True)
        thread.start()
        while thread.is_alive() and not outcome.text:
            time.sleep(0.01)
        return outcome, thread

    def statuses_on_every_route(self, worker):
        quoted = worker.replace("/", "%2F")
        body = {"prompt": "a", "max_tokens": 1, "url": worker}
        return {
            (method, path): self.send(
                method,
                path.format(worker=worker, quoted=quoted),
                body if method == "POST" else None,
            ).status
            for method, path in ROUTES
        }


@contextlib.contextmanager
def steady_load(client, clients=4, tokens=8, pause=0.05, prompt=lambda: (5, 6, 7)):
    """Half of the clients stream. The list fills as requests end."""
    outcomes, is_over = [], threading.Event()

    def keep_asking(stream):
        while not is_over.wait(pause):
            outcomes.append(client.complete(tokens, stream, prompt()))

    threads = [threading.Thread(target=keep_asking, args=(n % 2 == 0,)) for n in range(clients)]
    for thread in threads:
        thread.start()
    try:
        yield outcomes
    finally:
        is_over.set()
        for thread in threads:
            thread.join()


def lost(outcomes):
    return [outcome for outcome in outcomes if not outcome.is_whole]


def assert_only_begun_streams_were_lost(outcomes, most):
    failed = lost(outcomes)
    assert all(one.is_stream and one.status == 200 for one in failed), failed
    assert len(failed) <= most, failed
    assert len(outcomes) > 2 * most
