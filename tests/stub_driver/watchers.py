"""What a boot observes of the MLA layers. None of it changes what they do."""

import contextlib
import dataclasses
import functools
from collections import defaultdict
from unittest import mock

from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context
from vllm.v1.worker.gpu.spec_decode.autoregressive.speculator import AutoRegressiveSpeculator
from vllm.v1.worker.utils import AttentionGroup

from hwplugin.common.attn.mla_triton import TritonMLAImpl
from hwplugin.common.attn.sparse_mla import SparseMLAImpl
from hwplugin.common.parallel.dcp import MATMUL_WEIGHTS
from hwplugin.common.parallel.dcp_merges import MERGES
from hwplugin.kernels import head_major
from tests.stub_driver.ledger import is_meta


def mla_layers(config):
    layers = config.compilation_config.static_forward_context.values()
    return [layer for layer in layers if hasattr(layer, "kv_b_proj")]


def observing(owner, name, observer):
    """`observer(result, *arguments)` follows each call of the method."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def observed(*args, **kwargs):
        result = method(*args, **kwargs)
        observer(result, *args)
        return result

    return mock.patch.object(owner, name, observed)


def tensors_in(value, path):
    if is_meta(value):
        yield path, value
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from tensors_in(getattr(value, field.name), f"{path}.{field.name}")


@contextlib.contextmanager
def graph_metadata(ledger, config):
    """A replay reads the addresses of its capture, whatever the step's own metadata holds.

    Yields the names of the tensors that were compared.
    """
    compared, latest, captured = set(), {}, defaultdict(dict)
    memory = ledger.memory

    def places(metadata):
        return {
            path: (memory.start_of(x.untyped_storage()), memory.address_of(x), x.stride())
            for path, x in tensors_in(metadata, type(metadata).__name__)
        }

    def note_build(metadata, group, *arguments):
        if not ledger.is_capturing:
            latest.update(dict.fromkeys(group.layer_names, places(metadata)))

    def note_attention(result, impl, query, cache, metadata, layer):
        if not ledger.is_capturing:
            return
        # The sparse kernels' grids follow it. The dense kernel's does not.
        if impl.is_sparse and metadata.max_seq_len < config.model_config.max_model_len:
            ledger.faults.add("a graph is captured for less than the longest context")
        names = [layer.layer_name]
        if indexer := getattr(layer, "indexer", None):
            names.append(indexer.k_cache.prefix)
        captured[ledger.capture].update({name: latest[name] for name in names})

    def note_draft_loop(*call):
        """Its graph advances the metadata itself, so no build precedes a replay."""
        captured.pop(ledger.capture, None)

    def compare(capture):
        for name, expected in captured[capture].items():
            for path, place in expected.items():
                if place[0] in capture.storages:
                    compared.add(path)
                    if latest[name].get(path) != place:
                        ledger.faults.add(f"{path} is not where a graph reads it")

    ledger.on_replay.append(compare)
    with (
        observing(AttentionGroup, "build_metadata", note_build),
        observing(AttentionGroup, "build_metadata_for_cudagraph_capture", note_build),
        observing(AutoRegressiveSpeculator, "_fused_multi_step_decode", note_draft_loop),
        observing(TritonMLAImpl, "forward_mqa", note_attention),
        observing(SparseMLAImpl, "forward_mqa", note_attention),
    ):
        yield compared


def matmul_operands(ledger, config):
    """For each of the MLA layers' weights, whether its operands' heads lay apart."""
    seen = defaultdict(set)

    def note(kind, name, arguments):
        if name != "bmm":
            return
        operand, weight = arguments[0]
        for layer in mla_layers(config):
            for known in MATMUL_WEIGHTS:
                own = getattr(layer, known, None)
                if own is not None and ledger.memory.address_of(own) == ledger.memory.address_of(
                    weight
                ):
                    seen[known].add(head_major.are_disjoint(operand))

    ledger.on_launch.append(note)
    return seen


@contextlib.contextmanager
def our_merges():
    """Yields the names of those that are called."""
    called, names = set(), {merge: name for name, merge in MERGES.items()}

    def note(result, merge, *arguments):
        called.add(names[type(merge)])

    with contextlib.ExitStack() as stack:
        for merge in names:
            stack.enter_context(observing(merge, "_merge", note))
        yield called


def layer_launches(ledger, layer):
    """The launches of the layer's forward pass in each full graph, by its number of tokens."""
    by_tokens, launches = {}, []

    def begin(module, args):
        launches.clear()

    def end(module, args, output):
        is_piecewise = get_forward_context().cudagraph_runtime_mode == CUDAGraphMode.PIECEWISE
        if ledger.is_capturing and not is_piecewise:
            by_tokens[len(output)] = list(launches)

    ledger.on_launch.append(lambda kind, name, arguments: launches.append(f"{kind} {name}"))
    layer.register_forward_pre_hook(begin)
    layer.register_forward_hook(end)
    return by_tokens
