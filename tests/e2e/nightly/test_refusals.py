"""`hwplugin check` and the engine's start-up give the same answer, for each feature."""

import json
import shlex
import subprocess
import sys
from dataclasses import dataclass, field, replace

import pytest
from typer.testing import CliRunner

from hwplugin.cli import build_app
from hwplugin.errors import BadInputError
from hwplugin.hardware import ascend
from hwplugin.hardware.catalogue import record_of
from hwplugin.topology import support
from tests import stub_driver
from tests.e2e.targets import TARGETS
from tests.environment import HAS_NVIDIA_GPU, REPOSITORY, child_environment
from tests.ut.topology import configs
from tests.ut.topology.configs import MLA, MOE, quantised

pytestmark = pytest.mark.host_only

DEVICES = {"host": "host", "ascend-emulated": "ascend-910b"}
ANY_NPU = {"backend": "ascend", "memory_gib": 64, "memory_gb_per_s": 1000, "tflops": 100}
# transformers is stricter about these two than the planner is.
DENSE = configs.DENSE | {"num_attention_heads": 16}
SPARSE = {key: value for key, value in configs.SPARSE.items() if value is not None}
LONG = {"max_position_embeddings": 1 << 20}
NGRAM = '--speculative-config \'{"method": "ngram", "num_speculative_tokens": 2}\''
NO_MEDIA = '--limit-mm-per-prompt \'{"image": 0, "video": 0}\''
MTP = "-sc.method deepseek_mtp -sc.num_speculative_tokens 2"
CONNECTOR = {"kv_connector": "NixlConnector", "kv_role": "kv_producer"}
NIXL = f"--kv-transfer-config '{json.dumps(CONNECTOR)}'"
SEVERAL_CONNECTORS = json.dumps(
    CONNECTOR
    | {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": [CONNECTOR]}}
)
TWO_MODULES = {"num_nextn_predict_layers": 2}
QWEN3_5 = configs.HYBRID | {
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "model_type": "qwen3_5_moe_text",
    "full_attention_interval": 4,
}
GEMMA_3 = {
    "architectures": ["Gemma3ForConditionalGeneration"],
    "model_type": "gemma3",
    "text_config": configs.INVENTED["sliding"],
    "vision_config": {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12},
}
KIMI_LINEAR = {
    "architectures": ["KimiLinearForCausalLM"],
    "model_type": "kimi_linear",
    "num_hidden_layers": 2,
    "linear_attn_config": {
        "kda_layers": [1],
        "full_attn_layers": [2],
        "num_heads": 16,
        "head_dim": 128,
        "short_conv_kernel_size": 4,
    },
}
BLOOM = DENSE | {"architectures": ["BloomForCausalLM"], "model_type": "bloom"}
FALCON = {key: value for key, value in DENSE.items() if key != "head_dim"} | {
    "architectures": ["FalconForCausalLM"],
    "model_type": "falcon",
}
OF_MLA = (
    *(support.MLA, support.OTHER_SPARSE_MLA, support.QUANTISED_MLA_CACHE, support.TRITON_MLA),
    *(support.DCP, support.VLLM_ALL_TO_ALL_MERGE),
)
BALANCED = "-tp 2 -ep --enable-eplb"
GRAPHS = {"HWPLUGIN_ASCEND_GRAPHS": "1"}
POOLING_MODULES = [{"path": "pool", "type": "sentence_transformers.models.Pooling"}]
EMBEDDING_FILES = {"modules.json": POOLING_MODULES, "pool/config.json": {"pooling_mode": "mean"}}


@dataclass(frozen=True)
class Line:
    """A command line, and the feature for which a backend that lacks it must refuse the line."""

    feature: support.Feature | None
    flags: str = ""
    layout: str = ""
    config: dict = field(default_factory=MLA.copy)
    settings: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)

    def words(self, model):
        return [word.replace("{model}", model) for word in shlex.split(self.flags)]

    def write_model(self, folder):
        for name, content in {"config.json": self.config, **self.files}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(json.dumps(content))
        return str(folder)


LINES = {
    "dense": Line(support.DENSE, config=DENSE),
    "mla": Line(support.MLA),
    "sparse": Line(support.SPARSE_MLA, config=SPARSE),
    "other sparse": Line(
        support.OTHER_SPARSE_MLA,
        config=MLA | {"index_topk": 2048, "index_head_dim": 128, "index_n_heads": 32},
    ),
    "uneven heads": Line(support.UNEVEN_HEADS, config=DENSE | {"v_head_dim": 32}),
    "bloom": Line(support.ALIBI, config=BLOOM),
    "bare bloom": Line(support.ALIBI, config=BLOOM | {"architectures": ["BloomModel"]}),
    "falcon with alibi": Line(support.ALIBI, config=FALCON | {"alibi": True}),
    "falcon with rope": Line(None, config=FALCON | {"alibi": False}),
    "images": Line(support.IMAGES, config=configs.VISION),
    "no images": Line(None, "--language-model-only", config=configs.VISION),
    "no media": Line(None, NO_MEDIA, config=configs.VISION),
    "videos alone": Line(support.IMAGES, "--limit-mm-per-prompt.image 0", config=configs.VISION),
    "inner text model": Line(None, config=DENSE | {"vision_config": GEMMA_3["vision_config"]}),
    "two-way images": Line(support.TWO_WAY_IMAGES, config=GEMMA_3),
    "text alone": Line(None, "--language-model-only", config=GEMMA_3),
    "no two-way images": Line(None, "--limit-mm-per-prompt.image 0", config=GEMMA_3),
    "delta net": Line(support.DELTA_NET, config=configs.HYBRID),
    "hybrid": Line(support.HYBRID, config=MLA | KIMI_LINEAR),
    "replayed states": Line(support.REPLAYED_STATES, "--use-replayssm", config=QWEN3_5),
    "encoder-decoder": Line(support.ENCODER_DECODER, config=DENSE | {"is_encoder_decoder": True}),
    "runner": Line(support.POOLING, "--runner pooling", config=DENSE),
    "convert": Line(support.POOLING, "--convert embed", config=DENSE),
    "embedding name": Line(support.POOLING, config=DENSE | {"architectures": ["LlamaModel"]}),
    "embedding files": Line(support.POOLING, config=DENSE, files=EMBEDDING_FILES),
    "generate anyway": Line(None, "--runner generate", config=DENSE, files=EMBEDDING_FILES),
    "wide range": Line(support.WIDE_RANGE, config=configs.INVENTED["sliding"]),
    "float32": Line(support.FLOAT32, "--dtyp float32"),
    "float16": Line(support.FLOAT16, "--dtype half"),
    "bfloat16": Line(support.BFLOAT16, "--dtype bfloat16"),
    "w8a8": Line(support.W8A8, config=quantised(MLA, configs.W8A8)),
    "modelslim": Line(support.MODELSLIM, files={"quant_model_description.json": {}}),
    "dummy modelslim": Line(
        None, "--load-format dummy", files={"quant_model_description.json": {}}
    ),
    "fp8": Line(support.FP8, config=quantised(MLA, configs.BLOCK_FP8)),
    "int4": Line(support.INT4, config=quantised(MLA, configs.INT4)),
    "awq": Line(support.INT4, "--quantization awq_marlin", config=quantised(DENSE, configs.AWQ)),
    "int8 gptq": Line(support.OTHER_QUANTISATION, config=quantised(DENSE, configs.GPTQ, bits=8)),
    "mla cache": Line(support.QUANTISED_MLA_CACHE, "--kv_cache_dtype=fp8"),
    "int8 cache": Line(
        support.INT8_SPARSE_CACHE, "--kv-cache-dtype int8_per_token_head", config=SPARSE
    ),
    "cache": Line(support.QUANTISED_CACHE, "--kv-cache-dtype fp8", config=DENSE),
    "ngram": Line(support.DRAFTS, NGRAM),
    "mtp": Line(support.DRAFTS, MTP),
    "block drafts": Line(
        support.OTHER_DRAFTS,
        "--spec-method ngram --spec-tokens 2 -sc.rejection_sample_method block",
    ),
    "several modules": Line(support.OTHER_DRAFTS, MTP, config=MLA | TWO_MODULES),
    "shared index": Line(
        None, MTP, config=MLA | TWO_MODULES | {"index_share_for_mtp_iteration": True}
    ),
    "eagle3": Line(
        support.EAGLE3,
        "-sc.method eagle3 -sc.num_speculative_tokens 2 -sc.model {model}/draft",
        config=DENSE,
        files={"draft/config.json": DENSE | {"architectures": ["LlamaForCausalLMEagle3"]}},
    ),
    "lora": Line(support.LORA, "--enable-lora", config=DENSE),
    "lora, experts": Line(support.LORA_WITH_EXPERTS, "--enable-lora", config=MOE),
    "no lora": Line(None, "--enable-lora --no-enable-lora"),
    "sleep": Line(support.SLEEP, "--enable-sleep-mode"),
    "offload": Line(support.WEIGHT_OFFLOAD, "--cpu-offload-gb 1"),
    "offload groups": Line(support.WEIGHT_OFFLOAD, "--offload-group-size 4"),
    "nixl": Line(support.BLOCK_TRANSFER, NIXL),
    "nixl, linear layers": Line(support.OTHER_BLOCK_TRANSFER, NIXL, config=configs.HYBRID),
    "nixl, offload": Line(support.KV_TRANSFER, f"{NIXL} --kv-offloading-size 1"),
    "nixl among others": Line(support.KV_TRANSFER, f"--kv-transfer-config '{SEVERAL_CONNECTORS}'"),
    "cache offload": Line(support.KV_TRANSFER, "--kv-offloading-size 1"),
    "watermark": Line(support.WATERMARKS, "--watermark-config.key 1"),
    "sharded sampling": Line(support.SHARDED_SAMPLING, "--enable-batch-sharded-sampling", "-tp 2"),
    "float64": Line(support.FLOAT64_NOISE, "--use-fp64-gumbel"),
    "graphs": Line(support.GRAPHS, settings=GRAPHS),
    "graphs, drafts": Line(support.GRAPHS_WITH_DRAFTS, NGRAM, settings=GRAPHS),
    "eager drafts": Line(None, f"{NGRAM} --enforce-eager", settings=GRAPHS),
    "launch mode": Line(
        support.GRAPHS_WITH_LAUNCH_MODES, settings=GRAPHS | {"TASK_QUEUE_ENABLE": "2"}
    ),
    "launch mode alone": Line(None, settings={"TASK_QUEUE_ENABLE": "2"}),
    "stages": Line(support.STAGES_AND_ENGINES, layout="-pp 2"),
    "dcp": Line(support.DCP, layout="-tp 2 -dcp 2"),
    "dense dcp": Line(
        support.DCP_WITHOUT_MLA, layout="-tp 2 -dcp 2", config=DENSE | {"num_key_value_heads": 1}
    ),
    "vllm's merge": Line(
        support.VLLM_ALL_TO_ALL_MERGE,
        "--dcp-comm-backend a2a",
        "-tp 2 -dcp 2",
        settings={"HWPLUGIN_DCP_MERGE": "vllm"},
    ),
    "glm's merge": Line(
        support.VLLM_ALL_TO_ALL_MERGE,
        layout="-tp 2 -dcp 2",
        config=SPARSE,
        settings={"HWPLUGIN_DCP_MERGE": "vllm"},
    ),
    "pcp": Line(support.PCP, "-pcp 2"),
    "eplb": Line(support.EPLB, layout=BALANCED),
    "eplb, w8a8": Line(support.EPLB, layout=BALANCED, config=quantised(MOE, configs.W8A8)),
    "eplb, int4": Line(support.EPLB, layout=BALANCED, config=quantised(MOE, configs.INT4)),
    "round robin": Line(None, "--expert-placement-strategy round_robin", "-tp 2 -ep"),
    "deepep": Line(
        support.GPU_EXPERT_TRANSPORTS, "--all2all-backend deepep_low_latency", config=MOE
    ),
    "auto transport": Line(None, "--all2all-backend auto", config=MOE),
    "removed transport": Line(None, "--all2all-backend naive", config=MOE),
    "micro-batches": Line(support.ELASTIC_EP, "--ubatch-size 2"),
    "no micro-batches": Line(None, "--ubatch-size 0"),
    "triton": Line(support.TRITON_MLA, settings={"HWPLUGIN_MLA_BACKEND": "triton"}),
    "attention": Line(support.VLLM_ATTENTION, '--attention-config \'{"backend":"FLASH_ATTN"}\''),
    "auto attention": Line(None, "--attention-backend auto"),
    "block size": Line(support.OTHER_BLOCK_SIZE, "--block-size 16"),
    "requests": Line(support.MANY_REQUESTS, "--max-num-seqs 8192 --max-num-batched-tokens 8192"),
    "context": Line(support.LONG_CONTEXT, "--max-model-l 999999", config=MLA | LONG),
    "auto context": Line(support.LONG_CONTEXT, "--max-model-len auto", config=MLA | LONG),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        name: line.write_model(tmp_path_factory.mktemp("model")) for name, line in LINES.items()
    }


def front_end_errors(models, folder, settings, lines=LINES):
    """For each line, its engine's error or None."""
    report = folder / "errors.json"
    cases = {
        name: ([models[name], *line.layout.split(), *line.words(models[name])], line.settings)
        for name, line in lines.items()
    }
    command = [sys.executable, "-m", "tests.e2e.front_end", report, json.dumps(cases)]
    environment = child_environment(**settings)
    subprocess.run(command, cwd=REPOSITORY, env=environment, stdout=subprocess.DEVNULL, check=True)
    return json.loads(report.read_text())


@pytest.fixture(scope="module", params=DEVICES)
def engine_errors(request, models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    return request.param, front_end_errors(models, folder, TARGETS[request.param].settings())


def planners_refusals(line, model, device):
    """Memory is left aside, since the engine learns of that only from its workers."""
    words = ["check", model, "--device", device, "--json", *line.layout.split()]
    result = CliRunner().invoke(
        build_app("check"), [*words, "--", *line.words(model)], env=line.settings
    )
    if isinstance(result.exception, BadInputError):
        return [result.exception.cause]
    problems = json.loads(result.stdout)["problems"]
    return [problem["message"] for problem in problems if problem["rule"] != "memory"]


def test_every_feature_that_a_deployment_can_ask_for_has_a_line():
    covered = {line.feature for line in LINES.values()} - {None}
    assert covered == {feature for feature in support.FEATURES if feature.is_used}


@pytest.mark.parametrize("name", LINES)
def test_the_planner_and_the_engine_agree(engine_errors, models, name):
    target, errors = engine_errors
    line = LINES[name]
    backend = TARGETS[target].backend
    planned = planners_refusals(line, models[name], DEVICES[target])
    if line.feature is None or not line.feature.is_refused_by(record_of(backend).chip()):
        assert (planned, errors[name]) == ([], None)
        return
    refusal = f"{line.feature.refusal(backend)} {line.feature.remedy}"
    assert refusal in (errors[name] or "")
    # The planner lays out no prefill context parallelism on any device, and says so.
    assert planned == ["A plan cannot pass -pcp on to `vllm serve`." if name == "pcp" else refusal]


def without_mla(line):
    """So that a chip which lacks MLA gets as far as the line's own feature."""
    changes = {key: value for key, value in line.config.items() if MLA.get(key) != value}
    needs_mla = line.feature in OF_MLA or MTP in line.flags or "architectures" in changes
    return line if needs_mla else replace(line, config=MOE | changes)


@pytest.mark.parametrize("chip", [ascend.ATLAS_310P, ascend.ASCEND_950], ids=lambda chip: chip.name)
def test_they_agree_on_a_chip_that_serves_less(tmp_path, chip):
    """A line may ask for several features that it lacks, and the engine names only the first."""
    lines = LINES
    if support.MLA.is_refused_by(chip):
        lines = {name: without_mla(line) for name, line in LINES.items()}
    lines = {
        name: replace(line, settings=line.settings | {"HWPLUGIN_ASCEND_950": "1"})
        for name, line in lines.items()
        if name != "pcp"
    }
    models = {
        name: line.write_model(tmp_path / str(n)) for n, (name, line) in enumerate(lines.items())
    }
    device = tmp_path / "device.json"
    device.write_text(json.dumps(ANY_NPU | {"chip": chip.name}))
    settings = TARGETS["ascend-emulated"].on_chip(chip.name).settings()
    errors = front_end_errors(models, tmp_path, settings, lines)

    planned = {name: planners_refusals(lines[name], models[name], str(device)) for name in lines}
    assert {name for name in lines if planned[name]} == {name for name in lines if errors[name]}
    for name, line in lines.items():
        assert not errors[name] or any(refusal in errors[name] for refusal in planned[name]), name
        if line.feature and line.feature.is_refused_by(chip):
            refusal = f"{line.feature.refusal('ascend', chip)} {line.feature.remedy}"
            own_limit = str(chip.limits.most_requests)
            assert refusal.replace(str(ascend.MAX_REQUESTS), own_limit) in planned[name]
    assert any(f"on the {chip.name}" in (error or "") for error in errors.values())


@pytest.mark.skipif(HAS_NVIDIA_GPU, reason="the stub would meet a real driver")
def test_they_agree_on_a_simulated_nvidia_card(models, tmp_path):
    """Most refusals there are vLLM's own, so the words differ."""
    settings = {
        "LD_LIBRARY_PATH": stub_driver.build(tmp_path),
        "STUB_CAPABILITY": "90",
        "STUB_GPU_COUNT": "4",
        "CUDA_VISIBLE_DEVICES": "0,1,2,3",
    }
    errors = front_end_errors(models, tmp_path, settings)
    by_engine = {name for name, error in errors.items() if error}
    by_planner = {name for name in LINES if planners_refusals(LINES[name], models[name], "h200")}
    assert by_engine == {"modelslim", "micro-batches", "int8 cache"}
    # A worker refuses float32 when it finds no MLA kernel, and EPLB when it has chosen the experts'
    # kernels. No plan can hold -pcp.
    assert by_planner == by_engine | {"float32", "eplb, w8a8", "eplb, int4", "pcp"}
