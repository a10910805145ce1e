"""A real `vllm serve`, and what the tests ask of it."""

import contextlib
import re
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from hwplugin.harness.server import VLLM_COMMAND, running_server
from tests.environment import REPOSITORY, child_environment

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A mirror of the Hub may resolve a bare name to a commit whose files it cannot list. vLLM then
# finds no tokenizer. On the Hub itself this is the default.
MAIN_BRANCH = ("--revision", "main")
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

    def greedy(self, prompts, new_tokens, **options):
        """Sent all at once, so that prefills and decodes share steps."""
        options |= {"temperature": 0, "ignore_eos": True, "logprobs": TOP_LOGPROBS}
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(
                pool.map(lambda ids: self.complete(ids, max_tokens=new_tokens, **options), prompts)
            )

    def chat(self, question, **options):
        messages = [{"role": "user", "content": question}]
        reply = self.server.post("/v1/chat/completions", messages=messages, **options)
        return reply["choices"][0]["message"]["content"]

    def metric_by_engine(self, name):
        text = self.server.request("/metrics")[1].decode()
        sums = Counter()
        for engine, value in re.findall(rf'(?m)^vllm:{name}\{{.*engine="(\d+)".*\}} (\S+)$', text):
            sums[engine] += float(value)
        assert sums, f"no metric {name}"
        return sums

    def metric(self, name):
        return self.metric_by_engine(name).total()

    def ask_workers(self, method, *arguments):
        """Call a method of `probe.Probe` in every worker."""
        return self.server.post("/collective_rpc", method=method, args=arguments)["results"]

    @contextlib.contextmanager
    def planted_fault(self):
        self.ask_workers("plant_attention_fault")
        self.server.request("/reset_prefix_cache", b"")
        try:
            yield
        finally:
            self.ask_workers("remove_attention_fault")
            self.server.request("/reset_prefix_cache", b"")


def engine_environment(host=None, on_hardware=False, **settings):
    # Forking saves each process its imports. Tests of spawn ask for it. vLLM forks only if
    # nothing has asked the CUDA runtime for devices, which torch does unless they are all hidden.
    forked = {"VLLM_WORKER_MULTIPROC_METHOD": "fork", "CUDA_VISIBLE_DEVICES": "-1"}
    settings = {**({} if on_hardware else forked), **(host.settings if host else {}), **settings}
    return child_environment(
        VLLM_SERVER_DEV_MODE="1", **{"PYTHONPATH": str(REPOSITORY), **settings}
    )


def _with_probe(flags):
    return [*map(str, flags), "--worker-extension-cls", "tests.e2e.probe.Probe"]


@contextlib.contextmanager
def serve(model, *flags, log, host=None, **settings):
    """On this machine's loopback, or on that of one of `hosts`."""
    environment = engine_environment(host, **settings)
    command = host.vllm_command if host else VLLM_COMMAND
    if model == SMOLLM2:
        flags = (*MAIN_BRANCH, *flags)
    with (
        host.entered() if host else contextlib.nullcontext(),
        running_server(str(model), _with_probe(flags), log, environment, command) as server,
    ):
        yield Engine(server)


class Node:
    """A `vllm serve` that nobody waits for. It ends with its host at the latest."""

    def __init__(self, model, *flags, log, host, **settings):
        self._log = log
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                [*host.vllm_command, "serve", model, *_with_probe(flags)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=engine_environment(host, **settings),
            )

    @property
    def log(self):
        return self._log.read_text()
