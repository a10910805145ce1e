"""vLLM's engine starts and serves on a simulated node of eight cards. No kernel is executed."""

import itertools
from dataclasses import replace

import pytest

from tests.environment import HAS_NVIDIA_GPU
from tests.stub_driver.boots import NIXL, SMALL, Boot, BootError, shortcomings
from tests.stub_driver.machines import CARDS
from tests.stub_driver.rules.direct_dcp import PACKED_HEADS

pytestmark = [
    pytest.mark.first_boot,
    pytest.mark.host_only,
    pytest.mark.skipif(HAS_NVIDIA_GPU, reason="the stub would meet a real driver"),
]

V3, V32, GLM, KIMI = MODELS = ("deepseek-v3", "deepseek-v3.2", "glm-fp8", "kimi-k3")
DENSE, SPARSE = "HWPLUGIN_TRITON_MLA", "HWPLUGIN_TRITON_SPARSE_MLA"
SWITCHES = ("mtp", "fp8", "nixl", "peer")
# Each model boots at least once with no limit on its context, batches or graphs.
UNLIMITED = {}
# GLM-5's default, under which vLLM builds its direct merge.
ALL_TO_ALL = SMALL | {"dcp_comm_backend": "a2a"}
# vLLM asks for this when NIXL has to carry the state of linear attention.
STATE_FOR_NIXL = {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"}
DIRECT_MERGE = "_C::direct_dcp_a2a_lse_reduce"
MOST_LAUNCHES = 20
# At GLM-5's context of a million tokens, the scores of a larger step are made in pieces.
MOST_TOKENS_IN_ONE_PIECE = 80

DENSE_DRAFTS_UNDER_DCP = Boot(V3, 80, dcp=2, mtp=True, fp8=True, flags=ALL_TO_ALL)
DENSE_WITH_NIXL = Boot(V3, 89, nixl=True, peer=False, flags=UNLIMITED)
DENSE_ON_SM120 = Boot(V3, 120, mtp=True, peer=False)
SPARSE_WITH_NIXL = Boot(V32, 80, fp8=True, nixl=True, peer=False, flags=UNLIMITED)
STOCK_WITH_NIXL = Boot(V32, 90, mtp=True, nixl=True, peer=False)
DCP_ON_SM120 = Boot(V32, 120, dcp=8, fp8=True, nixl=True, flags=ALL_TO_ALL)
GLM_WITH_PEERS = Boot(GLM, 80, dcp=2, mtp=True, flags=UNLIMITED)
GLM_WITHOUT_PEERS = Boot(GLM, 89, dcp=2, fp8=True, peer=False, flags=UNLIMITED)
KIMI_ON_SM120 = Boot(KIMI, 120, flags=UNLIMITED)
# Each boot, and the backend that all its MLA layers must get.
BACKENDS = [
    (DENSE_DRAFTS_UNDER_DCP, DENSE),
    (DENSE_WITH_NIXL, DENSE),
    (Boot(V3, 90, dcp=2, fp8=True), "FLASHMLA"),
    (DENSE_ON_SM120, DENSE),
    (SPARSE_WITH_NIXL, SPARSE),
    (Boot(V32, 89, dcp=2, mtp=True), SPARSE),
    (STOCK_WITH_NIXL, "FLASH_ATTN_MLA_SPARSE"),
    (DCP_ON_SM120, SPARSE),
    (GLM_WITH_PEERS, SPARSE),
    (GLM_WITHOUT_PEERS, SPARSE),
    (Boot(GLM, 90, dcp=8, mtp=True, fp8=True, nixl=True), SPARSE),
    (Boot(GLM, 120, peer=False), "FLASHINFER_MLA_SPARSE_SM120"),
    (Boot(KIMI, 80, dcp=8, mtp=True, nixl=True, settings=STATE_FOR_NIXL), DENSE),
    (Boot(KIMI, 89, mtp=True), DENSE),
    (Boot(KIMI, 90, dcp=2, peer=False), "FLASH_ATTN_MLA"),
    (KIMI_ON_SM120, DENSE),
]
# What vLLM itself refuses, in its words.
REFUSALS = [
    # Only sm100 has fp8 prefill, so the flag that the message names does not help.
    (
        Boot(
            KIMI,
            120,
            fp8=True,
            flags=SMALL | {"attention_config": {"use_prefill_query_quantization": True}},
        ),
        "Kimi-K3 fp8 KV cache requires an fp8 prefill query",
    ),
    (Boot(GLM, 80, dcp=2, nixl=True), "must be 1 or equal to the NIXL transfer parallel size"),
    (
        Boot(V3, 90, dcp=8, mtp=True, fp8=True, nixl=True),
        "MTP with cp_kv_cache_interleave_size > 1 is not supported in FlashMLAImpl",
    ),
    # Under DCP, FlashMLA decodes one token a request. vLLM still captures the drafts' graphs.
    (Boot(V3, 90, dcp=2, mtp=True, fp8=True), "assert m.max_query_len <= self.reorder_batch"),
]
OUR_KERNELS = {
    DENSE: {"mla_attention_kernel"},
    SPARSE: {
        "prepare_keys_kernel",
        "rotate_queries_kernel",
        "index_scores_kernel",
        "sparse_attention_kernel",
    },
}


@pytest.fixture(scope="module")
def report_of(tmp_path_factory):
    """Each boot runs once, however many tests read its report."""
    outcomes = {}

    def report_of(boot):
        if repr(boot) not in outcomes:
            try:
                outcomes[repr(boot)] = boot.run(tmp_path_factory.mktemp("boot"))
            except BootError as error:
                outcomes[repr(boot)] = error
        if isinstance(outcomes[repr(boot)], BootError):
            raise outcomes[repr(boot)]
        return outcomes[repr(boot)]

    return report_of


def with_fault(boot, name):
    return replace(boot, planted=(name,))


def pairs_in(cases):
    found = set()
    for boot, _ in cases:
        values = {name: getattr(boot, name) for name in ("model", "card", *SWITCHES)}
        found.update(
            map(frozenset, itertools.combinations([*values.items(), ("dcp", boot.dcp > 1)], 2))
        )
    return found


def test_every_pair_of_values_occurs():
    factors = {"model": MODELS, "card": CARDS} | dict.fromkeys(("dcp", *SWITCHES), (False, True))
    every_pair = {
        frozenset({(first, a), (second, b)})
        for first, second in itertools.combinations(factors, 2)
        for a, b in itertools.product(factors[first], factors[second])
    }
    only_refused = {frozenset({("model", KIMI), ("fp8", True)})}
    assert every_pair - pairs_in(BACKENDS) == only_refused
    assert only_refused <= pairs_in(REFUSALS)


@pytest.mark.parametrize(("boot", "backend"), BACKENDS, ids=str)
def test_the_engine_starts_and_serves(report_of, boot, backend):
    report = report_of(boot)
    assert shortcomings(boot, report) == []
    assert {layer.split(" on ")[1] for layer in report["layers"]} == {backend}
    ours = set().union(*OUR_KERNELS.values())
    assert ours.intersection(report["kernels"]) == OUR_KERNELS.get(backend, set())
    assert (report["nixl_bytes"] > 0) == boot.nixl
    # vLLM turns it off for NIXL on one node.
    assert (report["mapped_bytes"] > 0) != boot.nixl, "the extensible KV cache"
    assert report["replays"] > 0


@pytest.mark.parametrize(("boot", "words"), REFUSALS, ids=[str(boot) for boot, _ in REFUSALS])
def test_what_vllm_refuses(report_of, boot, words):
    with pytest.raises(BootError, match=words):
        report_of(boot)


@pytest.mark.parametrize("boot", [GLM_WITH_PEERS, DENSE_DRAFTS_UNDER_DCP], ids=str)
def test_vllms_direct_merge_takes_our_partials(report_of, boot):
    assert DIRECT_MERGE in report_of(boot)["operators"]


def test_head_major_partials_would_crash_the_direct_merge(report_of):
    with pytest.raises(BootError, match=f"{DIRECT_MERGE}: partial_output {PACKED_HEADS}"):
        report_of(with_fault(GLM_WITH_PEERS, "head_major_partials"))


def test_one_backend_for_both_caches_would_crash_nixl(report_of):
    with pytest.raises(BootError, match=r"(?s)in _compat_backend_name.*IndexError"):
        report_of(with_fault(SPARSE_WITH_NIXL, "one_backend_for_both_caches"))


@pytest.mark.parametrize(
    ("boot", "merge"),
    [(GLM_WITH_PEERS, DIRECT_MERGE), (GLM_WITHOUT_PEERS, "c10d::alltoall_base_")],
    ids=["direct", "all-to-all"],
)
def test_a_decode_layer_with_an_indexer_makes_few_launches(report_of, capsys, boot, merge):
    by_tokens = {int(n): found for n, found in report_of(boot)["layer_launches"].items()}
    small = [found for n, found in by_tokens.items() if n <= MOST_TOKENS_IN_ONE_PIECE]
    with capsys.disabled():
        print(
            f"\n{boot}: {max(map(len, small))} launches up to {MOST_TOKENS_IN_ONE_PIECE} tokens, "
            f"{max(map(len, by_tokens.values()))} up to {max(by_tokens)}"
        )
    for launches in small:
        assert {"index_scores_kernel", merge} <= {launch.split()[1] for launch in launches}
        assert len(launches) <= MOST_LAUNCHES, launches


def test_a_card_whose_peer_is_another_vendors_registers_buffers_in_ram(report_of):
    """It has no peer here, so no block is copied."""
    connector = NIXL | {"kv_connector_extra_config": {"hwplugin_block_format": 1}}
    flags = SMALL | {"kv_transfer_config": connector, "num_gpu_blocks_override": 300}
    boot = Boot(V3, 89, peer=False, flags=flags)
    report = report_of(boot)
    assert shortcomings(boot, report) == []
    assert "use_host_buffer: True" in report["log"]
    assert report["nixl_bytes"] == len(report["layers"]) * 300 * 128 * 576 * 2


def test_a_nixl_user_is_told_which_peers_will_pair(report_of):
    def warnings(boot):
        return [line for line in report_of(boot)["log"].splitlines() if "handshake hashes" in line]

    [dense], [sparse] = warnings(DENSE_WITH_NIXL), warnings(SPARSE_WITH_NIXL)
    assert f"which is {DENSE} here" in dense
    assert "set HWPLUGIN_MLA_BACKEND=vllm here" in dense
    assert f"which is {SPARSE} here" in sparse
    assert warnings(STOCK_WITH_NIXL) == warnings(DENSE_ON_SM120) == []


@pytest.mark.parametrize("boot", [GLM_WITHOUT_PEERS, DCP_ON_SM120], ids=str)
def test_no_direct_workspace_is_built_where_it_would_fail_or_lie_idle(report_of, boot):
    report = report_of(boot)
    assert (report["direct_workspace"], report["merges"]) == (False, ["a2a"])
    assert "hwplugin sets VLLM_USE_DIRECT_DCP_A2A=0" in report["log"]


def test_vllms_split_of_sparse_prefill_is_turned_off_only_without_peer_access(report_of):
    words = "hwplugin turns off vLLM's sparse_mla_shard_q"
    assert words in report_of(STOCK_WITH_NIXL)["log"]
    assert words not in report_of(GLM_WITH_PEERS)["log"]


@pytest.mark.parametrize(
    ("boot", "fault"),
    [
        (GLM_WITHOUT_PEERS, "direct_merge_left_to_vllm"),
        (STOCK_WITH_NIXL, "prefill_split_left_to_vllm"),
    ],
    ids=str,
)
def test_vllm_would_allocate_symmetric_memory_without_peer_access(report_of, boot, fault):
    with pytest.raises(BootError, match="cannot be mapped without peer access"):
        report_of(with_fault(boot, fault))


@pytest.mark.parametrize(
    ("boot", "tensors"),
    [
        (DENSE_DRAFTS_UNDER_DCP, {"row_lens", "decode.block_table", "decode.seq_lens"}),
        (GLM_WITH_PEERS, {"rows.requests", "rows.keys", "rows.block_table", "slot_mapping"}),
    ],
    ids=["dense", "sparse"],
)
def test_each_build_puts_the_metadata_where_the_graphs_read_it(report_of, boot, tensors):
    report = report_of(boot)
    assert tensors <= {path.partition(".")[2] for path in report["compared_metadata"]}
    assert report["faults"] == []


def test_metadata_that_moves_would_be_noticed(report_of):
    report = report_of(with_fault(DENSE_DRAFTS_UNDER_DCP, "fresh_row_lens"))
    assert "PluginMLAMetadata.row_lens is not where a graph reads it" in report["faults"]


@pytest.mark.parametrize("boot", [DENSE_ON_SM120, KIMI_ON_SM120], ids=str)
def test_on_sm120_no_matmul_gets_interleaved_heads_without_dcp(report_of, boot):
    assert report_of(boot)["disjoint_operands"] == {"W_UK_T": True, "W_UV": True}


def test_without_the_guard_it_would(report_of):
    report = report_of(with_fault(KIMI_ON_SM120, "unguarded_matmuls"))
    assert report["disjoint_operands"] == {"W_UK_T": False, "W_UV": False}
