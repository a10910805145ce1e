"""A draft model gets the DCP merge too."""

import contextlib

import pytest

from hwplugin.harness.ranks import RankPool

pytestmark = pytest.mark.host_only


@contextlib.contextmanager
def loaded_worker(rank, world, rendezvous, model):
    from vllm import EngineArgs
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    config = EngineArgs(
        model,
        load_format="dummy",
        skip_tokenizer_init=True,
        tensor_parallel_size=world,
        decode_context_parallel_size=world,
        speculative_config={"method": "mtp", "num_speculative_tokens": 1},
    ).create_engine_config()
    wrapper = WorkerWrapperBase(rpc_rank=rank)
    place = {"rank": rank, "local_rank": rank, "distributed_init_method": rendezvous}
    wrapper.init_worker([{"vllm_config": config, **place}] * world)
    wrapper.init_device()
    wrapper.load_model()
    yield wrapper.worker


def merges_by_layer(worker):
    layers = worker.vllm_config.compilation_config.static_forward_context
    return {
        name: (type(layer.dcp_manager.combine.__self__.merge).__name__, type(layer.W_UV).__name__)
        for name, layer in layers.items()
        if hasattr(layer, "dcp_manager")
    }


def test_target_and_draft_layers_all_have_it(tiny_model, monkeypatch):
    monkeypatch.setenv("HWPLUGIN_BACKEND", "host")
    model = tiny_model("deepseek_v3", num_nextn_predict_layers=1)
    with RankPool(2, f"{__name__}:loaded_worker", model=str(model)) as pool:
        for layers in pool.run(f"{__name__}:merges_by_layer"):
            assert list(layers.values()) == [("PeerMerge", "GuardedWeight")] * (3 + 1), layers
