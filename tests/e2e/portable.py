"""One test for host and for an NPU: exact in float32, and on average in float16."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass

from tests.e2e import npu_checks, parity
from tests.e2e.targets import Target


@dataclass(frozen=True)
class Portable:
    launch: Callable
    target: Target

    @property
    def is_exact(self):
        return self.target.finest_dtype == "float32"

    @property
    def tolerance(self):
        return parity.FLOAT32_TOLERANCE if self.is_exact else npu_checks.TOLERANCES["float16"]

    @property
    def smooth_routing(self):
        """Changes to a tiny model of 8 experts, so that no rounding changes a token's choice.

        Such changes alone move transformers' own float16 results by a mean of up to 0.08.
        """
        return {} if self.is_exact else {"num_experts_per_tok": 8}

    def start(self, model, *flags, **settings):
        dtype = ("--dtype", self.target.finest_dtype)
        return self.launch(model, *dtype, *npu_checks.SMALL_CACHE, *flags, **settings)

    def gap(self, errors):
        gap = (errors.max() if self.is_exact else errors.mean()).nan_to_num(float("inf")).item()
        print(f"gap: {gap:.1e} ({os.environ['PYTEST_CURRENT_TEST']})")
        return gap

    def gap_on(self, engine, reference, prompts=npu_checks.PROMPTS, new_tokens=8, **options):
        return self.gap(parity.errors(reference, engine.greedy(prompts, new_tokens, **options)))

    @contextlib.contextmanager
    def expecting(self, engine, operators):
        """On an NPU, exactly these fused operators run."""
        if self.is_exact:
            yield
            return
        engine.ask_workers("watch_operators")
        yield
        assert set().union(*engine.ask_workers("fused_operators")) == operators

    def assert_steady_decode(self, engine, **options):
        if self.target.is_emulated:
            two, sixteen = (
                npu_checks.operators_in_a_steady_step(engine, batch, **options) for batch in (2, 16)
            )
            print(f"operators in a step of 2 and 16 requests: {two}, {sixteen}")
            assert all(max(many) <= max(few) for few, many in zip(two, sixteen, strict=True))

    def plant(self, engine, fault):
        engine.ask_workers(fault)
        engine.server.request("/reset_prefix_cache", b"")
