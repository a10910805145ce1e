"""The nixl package, as far as an instance without a peer uses it. It opens no socket."""

import contextlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from unittest import mock

from tests.stub_driver.rules.checks import require

ON_THE_CARD = "VRAM"


def agent_class(ledger, registered):
    class Agent:
        def __init__(self, name, config):
            self.name = name

        def get_reg_descs(self, ranges, memory_type):
            return [(start, size, memory_type) for start, size, _device, _label in ranges]

        def register_memory(self, descriptors, backends):
            for start, size, memory_type in descriptors:
                require(memory_type == ON_THE_CARD, f"the cache is registered as {memory_type}")
                require(ledger.memory.holds(start, size), "NIXL cannot pin unmapped memory")
                registered.append(range(start, start + size))

        def deregister_memory(self, descriptors):
            for start, size, _ in descriptors:
                registered.remove(range(start, start + size))

        def prep_xfer_dlist(self, agent, runs, mem_type):
            for start, size, _device, stride, count in runs.tolist():
                last = start + (count - 1) * stride + size - 1
                is_inside = any(start in region and last in region for region in registered)
                require(is_inside, "a NIXL descriptor leaves the registered memory")
            return id(runs)

        def release_dlist_handle(self, handle):
            pass

        def get_agent_metadata(self):
            return self.name.encode()

        def get_new_notifs(self):
            return {}

    return Agent


def module(name, **members):
    made = ModuleType(name)
    vars(made).update(members, __spec__=ModuleSpec(name, None))
    return made


@contextlib.contextmanager
def nixl_library(ledger):
    """Yields the ranges of addresses that are registered."""
    registered = []
    api = module(
        "nixl._api",
        nixl_agent=agent_class(ledger, registered),
        nixl_agent_config=SimpleNamespace,
        nixl_thread_sync_t=mock.sentinel,
    )
    bindings = module(
        "nixl._bindings",
        nixlRemoteDisconnectError=ConnectionError,
        nixlXferTelemetry=SimpleNamespace,
    )
    modules = {made.__name__: made for made in (module("nixl"), api, bindings)}
    sys.modules.update(modules)
    try:
        yield registered
    finally:
        for name in modules:
            del sys.modules[name]
