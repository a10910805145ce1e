"""The nixl package, as far as an instance without a peer uses it. It opens no socket."""

import contextlib
import sys
from enum import Enum
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

from tests.stub_driver.rules.checks import require

ON_THE_CARD = "VRAM"


def agent_class(ledger, registered):
    class Agent:
        def __init__(self, name, config):
            self.name = name

        def create_backend(self, name, options):
            pass

        def get_reg_descs(self, ranges, memory_type):
            return [(start, size, memory_type) for start, size, _device, _label in ranges]

        def register_memory(self, descriptors, backends):
            for start, size, memory_type in descriptors:
                is_on_the_card = ledger.memory.holds(start, size)
                if memory_type == ON_THE_CARD:
                    require(is_on_the_card, "NIXL cannot pin unmapped memory")
                else:
                    require(not is_on_the_card, f"the cache is registered as {memory_type}")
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
        nixl_thread_sync_t=Enum("nixl_thread_sync_t", ["NIXL_THREAD_SYNC_RW"]),
    )
    bindings = module(
        "nixl._bindings",
        nixlAgent=lambda name, config: None,
        nixlAgentConfig=SimpleNamespace,
        nixlRemoteDisconnectError=ConnectionError,
        nixlXferTelemetry=SimpleNamespace,
    )
    package = module("nixl", _api=api, _bindings=bindings)
    modules = {made.__name__: made for made in (package, api, bindings)}
    modules["nixl_ep"] = None  # the real one comes with nixl, and needs more of the driver
    sys.modules.update(modules)
    try:
        yield registered
    finally:
        for name in modules:
            del sys.modules[name]
