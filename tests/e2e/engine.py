"""A real `vllm serve`, and what the tests ask of it."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor

from hwplugin.bench.server import running_server
from tests.environment import REPOSITORY, child_environment

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOP_LOGPROBS = 5


class Engine:
    def __init__(self, server):
        self.server = server

    @property
    def log(self):
        return self.server.log.read_text()

    def choices(self, prompt, **options):
        options = {"return_token_ids": True, "return_tokens_as_token_ids": True, **options}
        return self.server.post("/v1/completions", prompt=prompt, **options)["choices"]

    def complete(self, prompt, **options):
        return self.choices(prompt, **options)[0]

    def greedy(self, prompts, new_tokens):
        """Sent all at once, so that prefills and decodes share steps."""
        options = {"temperature": 0, "ignore_eos": True, "logprobs": TOP_LOGPROBS}
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(
                pool.map(lambda ids: self.complete(ids, max_tokens=new_tokens, **options), prompts)
            )

    def chat(self, question, **options):
        messages = [{"role": "user", "content": question}]
        reply = self.server.post("/v1/chat/completions", messages=messages, **options)
        return reply["choices"][0]["message"]["content"]

    def metric(self, name):
        text = self.server.request("/metrics")[1].decode()
        values = re.findall(rf"^vllm:{name}\{{.*\}} (\S+)$", text, re.MULTILINE)
        assert values, f"no metric {name}"
        return sum(map(float, values))

    def ask_workers(self, method):
        """Call a method of `probe.Probe` in every worker."""
        return self.server.post("/collective_rpc", method=method)["results"]

    @contextlib.contextmanager
    def planted_fault(self):
        self.ask_workers("plant_attention_fault")
        self.server.request("/reset_prefix_cache", b"")
        try:
            yield
        finally:
            self.ask_workers("remove_attention_fault")
            self.server.request("/reset_prefix_cache", b"")


@contextlib.contextmanager
def serve(model, *flags, log, **settings):
    flags = [*map(str, flags), "--worker-extension-cls", "tests.e2e.probe.Probe"]
    # Forking saves each process its imports. Tests of spawn ask for it.
    settings = {"VLLM_WORKER_MULTIPROC_METHOD": "fork", **settings}
    environment = child_environment(
        VLLM_SERVER_DEV_MODE="1", PYTHONPATH=str(REPOSITORY), **settings
    )
    with running_server(str(model), flags, log, environment) as server:
        yield Engine(server)
