"""The launcher's own HTTP requests, to replicas and to the router."""

import contextlib
import json
import ssl
from collections.abc import Mapping
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from hwplugin import envs

ANSWER_SECONDS = 5


@dataclass(frozen=True)
class Answer:
    status: int | None  # None where none came
    text: str

    @property
    def is_ok(self) -> bool:
        return self.status == HTTPStatus.OK


def ask(
    url: str,
    body: Mapping[str, object] | None = None,
    seconds: float = ANSWER_SECONDS,
    headers: Mapping[str, str] | None = None,
) -> Answer:
    """GET without a body, POST with one. It never goes through a proxy."""
    parts = urlsplit(url)
    target = url.removeprefix(f"{parts.scheme}://{parts.netloc}")
    sent = {"Content-Type": "application/json"}
    if (key := envs.VLLM_API_KEY.get()) and fits_a_header(key):
        sent["Authorization"] = f"Bearer {key}"
    method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
    try:
        with contextlib.closing(_connection(parts.scheme, parts.netloc, seconds)) as connection:
            connection.request(method, target, content, sent | dict(headers or {}))
            response = connection.getresponse()
            return Answer(response.status, response.read().decode(errors="replace"))
    except (OSError, HTTPException) as error:
        return Answer(None, str(error))


def fits_a_header(key: str) -> bool:
    return key.isascii() and key.isprintable()


def metrics(url: str, *names: str) -> list[Sample]:
    """The samples whose names begin so. None at all, if the replica does not answer."""
    answer = ask(f"{url}/metrics")
    lines = [line for line in answer.text.splitlines() if answer.is_ok and line.startswith(names)]
    families = text_string_to_metric_families("\n".join(lines))
    return [sample for family in families for sample in family.samples]


def _connection(scheme: str, address: str, seconds: float) -> HTTPConnection:
    if scheme == "http":
        return HTTPConnection(address, timeout=seconds)
    # Only this node's own child is asked so, and its certificate is for another name.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return HTTPSConnection(address, timeout=seconds, context=context)
