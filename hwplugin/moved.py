"""Keeps the import paths of earlier releases working. Our own code uses only today's paths."""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from operator import attrgetter
from types import MappingProxyType, ModuleType

# Each released module or `module:name` that has moved, and where it is now, under `hwplugin`.
MOVED = MappingProxyType(
    {
        "backends.ascend.attention": "backends.ascend.attn.gqa",
        "backends.ascend.contracts": "backends.ascend.operators.contracts",
        "backends.ascend.fallback": "backends.ascend.operators.fallback",
        "backends.ascend.gating": "backends.ascend.fused.gating",
        "backends.ascend.layers": "backends.ascend.fused.layers",
        "backends.ascend.moe": "backends.ascend.fused.moe",
        "backends.ascend.ops": "backends.ascend.operators.ops",
        "backends.ascend.paging": "backends.ascend.attn.paging",
        "backends.ascend.sampler": "backends.ascend.fused.sampler",
        "backends.ascend.sparse_mla": "backends.ascend.attn.sparse_mla",
        "backends.ascend.w8a8": "backends.ascend.fused.w8a8",
        "bench.mla_compile": "bench.kernel.compile",
        "bench.mla_grid": "bench.kernel.grid",
        "bench.mla_offline": "bench.kernel.offline",
        "bench.mla_problem": "bench.kernel.problem",
        "bench.mla_rivals": "bench.kernel.rivals",
        "bench.mla_timing": "bench.kernel.timing",
        "bench.ranks": "harness.ranks",
        "bench.server": "harness.server",
        "bench.sparse_problem": "bench.kernel.sparse_problem",
        "common.agreement": "common.ranks.agreement",
        "common.attention": "common.attn.base",
        "common.communicator": "common.parallel.communicator",
        "common.dcp": "common.parallel.dcp",
        "common.dcp_merges": "common.parallel.dcp_merges",
        "common.forking": "common.ranks.forking",
        "common.guarded_weight": "common.parallel.guarded_weight",
        "common.indexer": "common.attn.indexer",
        "common.layout_check": "common.checks.layout_check",
        "common.mla": "common.attn.mla",
        "common.mla_torch": "common.attn.mla_torch",
        "common.mla_triton": "common.attn.mla_triton",
        "common.preflight": "common.checks.preflight",
        "common.rank_watch": "common.ranks.rank_watch",
        "common.rendezvous": "common.ranks.rendezvous",
        "common.requests": "common.checks.requests",
        "common.roll_call": "common.ranks.roll_call",
        "common.selection": "common.attn.selection",
        "common.sparse_mla": "common.attn.sparse_mla",
        "common.sparse_mla_triton": "common.attn.sparse_mla_triton",
        "common.step_padding": "common.parallel.step_padding",
        "diagnostics.devices": "diagnostics.installation.devices",
        "diagnostics.doctor": "diagnostics.installation.doctor",
        "diagnostics.isolation": "harness.isolation",
        "diagnostics.machine": "diagnostics.installation.machine",
        "diagnostics.meta_build": "diagnostics.meta_device.meta_build",
        "diagnostics.probes": "diagnostics.installation.probes",
        "diagnostics.stand_ins": "diagnostics.meta_device.stand_ins",
        "diagnostics.verify": "diagnostics.meta_device.verify",
        "diagnostics.versions": "diagnostics.installation.versions",
        "kernels.dcp_cases": "kernels.dcp.cases",
        "kernels.dcp_partials": "kernels.dcp.partials",
        "kernels.dcp_torch": "kernels.dcp.torch_ops",
        "kernels.dcp_triton": "kernels.dcp.triton_ops",
        "kernels.dcp_wire": "kernels.dcp.wire",
        "kernels.mla_attention": "kernels.mla.attention",
        "kernels.mla_cases": "kernels.mla.cases",
        "kernels.mla_check": "kernels.mla.check",
        "kernels.mla_decode": "kernels.mla.decode",
        "kernels.mla_merge": "kernels.mla.merge",
        "kernels.mla_reference": "kernels.mla.reference",
        "kernels.mla_schedule": "kernels.mla.schedule",
        "kernels.mla_shapes": "kernels.mla.shapes",
        "kernels.mla_softmax": "kernels.mla.softmax",
        "kernels.mla_tiling": "kernels.mla.tiling",
        "kernels.peer": "kernels.dcp.peer",
        "kernels.sparse_attention": "kernels.sparse.attention",
        "kernels.sparse_cases": "kernels.sparse.cases",
        "kernels.sparse_check": "kernels.sparse.check",
        "kernels.sparse_index": "kernels.sparse.index",
        "kernels.sparse_select": "kernels.sparse.select",
        "kernels.sparse_shapes": "kernels.sparse.shapes",
        "kernels.sparse_torch": "kernels.sparse.torch_ops",
        "kernels.sparse_triton": "kernels.sparse.triton_ops",
        "launch.arguments": "topology.serving.arguments",
        "patch.worker.ascend": "backends.ascend.patches",
        "patch.worker.cuda": "backends.cuda.patches",
        "patch.worker.host_streams": "backends.host.patches",
        "portable.attention": "portable.attn.gqa",
        "portable.dcp_ops": "portable.attn.dcp_ops",
        "portable.mla_ops": "portable.attn.mla_ops",
        "portable.mla_prefill": "portable.attn.mla_prefill",
        "portable.runner_kernels.constraints": "portable.runner_kernels.sampling.constraints",
        "portable.runner_kernels.drafting": "portable.runner_kernels.speculation.drafting",
        "portable.runner_kernels.forcing": "portable.runner_kernels.sampling.forcing",
        "portable.runner_kernels.gumbel": "portable.runner_kernels.sampling.gumbel",
        "portable.runner_kernels.history": "portable.runner_kernels.sampling.history",
        "portable.runner_kernels.logprobs": "portable.runner_kernels.sampling.logprobs",
        "portable.runner_kernels.noise": "portable.runner_kernels.sampling.noise",
        "portable.runner_kernels.penalties": "portable.runner_kernels.sampling.penalties",
        "portable.runner_kernels.sampler": "portable.runner_kernels.sampling.sampler",
        "portable.runner_kernels.truncation": "portable.runner_kernels.sampling.truncation",
        "portable.runner_kernels.verifying": "portable.runner_kernels.speculation.verifying",
        "portable.sparse_model": "portable.attn.sparse_model",
        "topology.cache": "topology.estimates.cache",
        "topology.cluster": "topology.machines.cluster",
        "topology.config": "topology.models.config",
        "topology.cost": "topology.estimates.cost",
        "topology.devices": "topology.machines.devices",
        "topology.fabric": "topology.machines.fabric",
        "topology.families": "topology.models.families",
        "topology.feed_forward": "topology.models.feed_forward",
        "topology.layout": "topology.serving.layout",
        "topology.memory": "topology.estimates.memory",
        "topology.mixers": "topology.models.mixers",
        "topology.model": "topology.models.model",
        "topology.options": "topology.serving.options",
        "topology.placement": "topology.serving.placement",
        "topology.quantisation": "topology.models.quantisation",
        "topology.reader": "topology.models.reader",
        "topology.rules": "topology.checks.rules",
        "topology.shard_rules": "topology.checks.shard_rules",
        "topology.smi": "topology.machines.smi",
        "topology.smi_tables": "topology.machines.smi_tables",
        "topology.weights": "topology.estimates.weights",
        "backends.ascend.worker:A2_SOC_VERSIONS": "hardware.ascend:A2_SOC_VERSIONS",
        "backends.ascend.worker:A3_SOC_VERSIONS": "hardware.ascend:A3_SOC_VERSIONS",
        "detect:CANN_LIBRARY": "hardware.ascend_probe:CANN_LIBRARY",
        "detect:CUDA_DRIVER_LIBRARY": "hardware.cuda_probe:CUDA_DRIVER_LIBRARY",
        "detect:find_cann_fault": "hardware.ascend_probe:find_cann_fault",
        "patch.platform:ASCEND_ATTENTION": "backends.ascend.patches:ASCEND_ATTENTION",
        "patch.platform:ASCEND_MLA": "backends.ascend.patches:ASCEND_MLA",
        "patch.platform:ASCEND_SPARSE_MLA": "backends.ascend.patches:ASCEND_SPARSE_MLA",
        "patch.platform:ATTENTION_BACKENDS": "patch.catalogue:ATTENTION_BACKENDS",
        "patch.platform:HOST_ATTENTION": "backends.host.patches:HOST_ATTENTION",
        "patch.worker:LAYERS": "patch.catalogue:LAYERS",
        "patch.worker:LINEAR_KERNELS": "patch.catalogue:LINEAR_KERNELS",
        "patch.worker:PATCHES": "patch.catalogue:WORKER_PATCHES",
        "topology.estimates.memory:ACTIVATIONS_AT_TOKENS": (
            "topology.estimates.overhead:ACTIVATIONS_AT_TOKENS"
        ),
        "topology.estimates.memory:ACTIVATIONS_GIB": "topology.estimates.overhead:ACTIVATIONS_GIB",
        "topology.estimates.memory:COLLECTIVES_GIB": "hardware.cuda:COLLECTIVES_GIB",
        "topology.estimates.cost:ACROSS_NUMA_SHARE_OF_PCIE": (
            "topology.estimates.links:ACROSS_NUMA_SHARE_OF_PCIE"
        ),
        "topology.estimates.cost:COLLECTIVE_SECONDS": "topology.estimates.links:COLLECTIVE_SECONDS",
        "topology.estimates.cost:PIPELINE_BUSY": "topology.estimates.queueing:PIPELINE_BUSY",
        "topology.estimates.memory:CUDA_RESERVE_GIB": "hardware.cuda:CUDA_RESERVE_GIB",
        "topology.estimates.memory:EXPERT_WORKSPACE_GIB": (
            "topology.estimates.overhead:EXPERT_WORKSPACE_GIB"
        ),
        "topology.estimates.memory:GATHERED_COPIES": "topology.estimates.overhead:GATHERED_COPIES",
        "topology.estimates.memory:HOST_PROCESS_GIB": "hardware.host:HOST_PROCESS_GIB",
        "topology.estimates.memory:PROFILED_UTILIZATION": "hardware.ascend:PROFILED_UTILIZATION",
        "topology.estimates.memory:RUNTIME_GIB": "hardware.cuda:RUNTIME_GIB",
        "topology.support:ASCEND": "hardware.records:Backend.ASCEND",
        "topology.support:ASCEND_BLOCK_SIZE": "hardware.ascend:BLOCK_SIZE",
        "topology.support:ASCEND_MAX_CACHE_ELEMENTS": "hardware.ascend:MAX_CACHE_ELEMENTS",
        "topology.support:ASCEND_MAX_CONTEXT": "hardware.ascend:MAX_CONTEXT",
        "topology.support:ASCEND_MAX_REQUESTS": "hardware.ascend:MAX_REQUESTS",
        "topology.support:CUDA": "hardware.records:Backend.CUDA",
        "topology.support:HOST": "hardware.records:Backend.HOST",
        "topology.support:HOST_CACHE_SHARE_OF_FREE_MEMORY": (
            "hardware.host:HOST_CACHE_SHARE_OF_FREE_MEMORY"
        ),
        "topology.support:HOST_MAX_CACHE_BYTES": "hardware.host:HOST_MAX_CACHE_BYTES",
    }
)
_PACKAGE = "hwplugin."


class OldPathImporter:
    """Gives the module itself under its old name, so that its classes and state exist once."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname.startswith(_PACKAGE) and fullname.removeprefix(_PACKAGE) in MOVED:
            return ModuleSpec(fullname, self)  # type: ignore[arg-type]  # importlib.abc is slow
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes an empty one, which `exec_module` replaces."""

    def exec_module(self, module: ModuleType) -> None:
        new_path = _PACKAGE + MOVED[module.__name__.removeprefix(_PACKAGE)]
        sys.modules[module.__name__] = import_module(new_path)


def old_names(module: str) -> Callable[[str], object]:
    """A `__getattr__` for a module that is still there, but has given up some of its names."""

    def find(name: str) -> object:
        new_place = MOVED.get(f"{module.removeprefix(_PACKAGE)}:{name}")
        if new_place is None:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        path, _, new_name = new_place.partition(":")
        return attrgetter(new_name)(import_module(_PACKAGE + path))

    return find
