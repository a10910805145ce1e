"""The options of `vllm serve`, beside the layout, that change what works or fits."""

import argparse
import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NoReturn

from hwplugin import envs
from hwplugin.errors import BadInputError
from hwplugin.topology.serving.layout import MAX_DEVICES
from hwplugin.topology.serving.spelling import JsonObject, respell, size_of, with_plain_sizes
from hwplugin.topology.usage import DEFAULT_ALL_TO_ALL

LONGEST_THAT_FITS = -1  # vLLM's `--max-model-len auto`
FP8_CACHES = ("fp8", "fp8_e4m3", "fp8_e5m2", "fp8_ds_mla")
PLAIN_CACHES = ("auto", "float16", "bfloat16")
# What vLLM's sparse backend for that card takes, and stores as the last of them.
PACKED_ON_SM120 = ("auto", "fp8", "fp8_e4m3", "fp8_ds_mla")
SPARSE_NVFP4_CACHE = "nvfp4_ds_mla"
# Counted at a byte a value.
ROUGH_CACHES = (
    *("fp8_inc", "nvfp4", "nvfp4_4over6", "mxfp4_mla", "ultraquant_4bit"),
    *(f"{kind}_per_token_head" for kind in ("int4", "int8", "fp8")),
    *(f"turboquant_{kind}" for kind in ("k8v4", "4bit_nc", "k3v4_nc", "3bit_nc")),
    *(f"octave_{kind}" for kind in ("k3v4", "k3v3", "k3v3_compact")),
)
MAX_AMOUNT = 1_000_000
# The keys of --speculative-config on how drafts are sampled and verified, with vLLM's defaults.
DEFAULT_DRAFT_SAMPLING = MappingProxyType(
    {
        "rejection_sample_method": "standard",
        "draft_sample_method": "greedy",
        "enable_adaptive_verification": False,
    }
)
_SWITCHES = (
    "--language-model-only",
    "--enforce-eager",
    "--enable-chunked-prefill",
    "--enable-lora",
    "--enable-sleep-mode",
    "--enable-batch-sharded-sampling",
    "--enable-dbo",
    "--enable-trace-replay",
    "--use-fp64-gumbel",
    "--use-replayssm",
)
_SIZES = (
    "--max-num-batched-tokens",
    "--max-num-seqs",
    "--block-size",
    "--kv-cache-memory-bytes",
    "--max-num-active-seqs",
)
_AMOUNTS = ("--cpu-offload-gb", "--kv-offloading-size", "--offload-group-size", "--ubatch-size")
_NAMES = (
    "--revision",
    "--load-format",
    "--attention-backend",
    "--all2all-backend",
    "--dcp-comm-backend",
    "--spec-method",
    "--spec-model",
    "--optimization-level",
    "--performance-mode",
)
_CONFIGS = ("--kv-transfer-config", "--watermark-config")
_DRAFT_SHORTHANDS = MappingProxyType(
    {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}
)
_NO_GRAPHS = ("NONE", "0")  # the mode by its name, and by its value
_DTYPES = ("auto", "half", "float16", "bfloat16", "float", "float32")
# Each changes how memory is used, in a way that the planner does not follow.
_UNCOUNTED_FLAGS = (
    *("--num-gpu-blocks-override", "--kv-cache-dtype-skip-layers", "--disable-sliding-window"),
    *("--disable-hybrid-kv-cache-manager", "--mamba-cache-dtype", "--mamba-ssm-cache-dtype"),
    *("--quantization-config", "--offload-group-size", "--mm-encoder-only", "--hf-config-path"),
)


@dataclass(frozen=True)
class Options:
    dtype: str = "auto"
    kv_cache_dtype: str = "auto"
    max_model_len: int | None = None
    gpu_memory_utilization: float | None = None
    cpu_offload_gb: float = 0
    language_model_only: bool = False
    mm_encoder_tp_mode: str = "weights"
    max_num_batched_tokens: int | None = None
    block_size: int | None = None
    kv_cache_memory_bytes: int | None = None
    speculative_config: str = ""  # the method, such as mtp
    eplb_config: int = 0  # the redundant experts
    quantization: str = ""
    revision: str | None = None
    hf_overrides: Mapping[str, Any] = field(default_factory=dict)
    flags: frozenset[str] = frozenset()  # the names of all that were given; kept for callers
    runner: str = "auto"
    convert: str = "auto"
    max_num_seqs: int | None = None
    enforce_eager: bool = False
    enable_lora: bool = False
    enable_sleep_mode: bool = False
    enable_batch_sharded_sampling: bool = False
    enable_dbo: bool = False
    enable_trace_replay: bool = False
    use_fp64_gumbel: bool = False
    offload_group_size: float = 0
    ubatch_size: float = 0
    kv_offloading_size: float = 0
    kv_transfer_config: Mapping[str, object] | None = None
    watermark_config: Mapping[str, object] | None = None
    attention_backend: str = "auto"
    all2all_backend: str = DEFAULT_ALL_TO_ALL
    dcp_comm_backend: str | None = None
    eplb_communicator: str | None = None
    draft_options: Mapping[str, object] = field(default_factory=dict)  # all of its JSON
    load_format: str = "auto"
    use_replayssm: bool = False
    cudagraph_mode: str = ""  # of --compilation-config
    optimization_level: str = ""
    max_num_active_seqs: int | None = None
    enable_chunked_prefill: bool = True
    performance_mode: str = "balanced"
    refused_media: frozenset[str] = frozenset()  # those that --limit-mm-per-prompt sets to 0
    # The variables that a pasted line sets. They stand over those of this process.
    environment: Mapping[str, str] = field(default_factory=dict, repr=False)

    @property
    def has_drafts(self) -> bool:
        return "mtp" in self.speculative_config

    @property
    def draft_tokens(self) -> int:
        count = self.draft_options.get("num_speculative_tokens")
        return count if type(count) is int and count > 0 else int(bool(self.speculative_config))

    @property
    def has_micro_batches(self) -> bool:
        return self.enable_dbo or self.ubatch_size > 1

    @property
    def default_batch_factor(self) -> int:
        """On vLLM's defaults for the tokens and the requests of a step."""
        return 2 if self.performance_mode == "throughput" else 1

    @property
    def declines_graphs(self) -> bool:
        return self.enforce_eager or self.cudagraph_mode in _NO_GRAPHS

    @property
    def replays_vllms_graphs(self) -> bool:
        """-O0 only changes vLLM's default, which a backend with graphs of its own replaces."""
        is_off_by_default = self.optimization_level == "0" and not self.cudagraph_mode
        return not (self.declines_graphs or is_off_by_default)

    @property
    def disables_mla(self) -> bool:
        return envs.VLLM_MLA_DISABLE.under(self.environment).get() not in ("", "0")

    def doubts(self) -> list[str]:
        """What the figures leave out."""
        doubts = []
        if self.speculative_config and not (self.has_drafts or "gram" in self.speculative_config):
            doubts.append("The planner does not count a draft model")
        if self.kv_cache_dtype in ROUGH_CACHES:
            doubts.append(f"The planner counts a byte for each value of {self.kv_cache_dtype}")
        if self.enable_lora:
            doubts.append("The planner does not count LoRA adapters")
        if not (self.enable_chunked_prefill or self.max_num_batched_tokens):
            doubts.append("The planner does not count the larger steps of unchunked prompts")
        if uncounted := [flag for flag in _UNCOUNTED_FLAGS if flag in self.flags]:
            doubts.append(f"The planner does not count {' or '.join(uncounted)}")
        return doubts


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInputError(f"Bad {message}.", "Correct it, or leave it out.")


def build_parser() -> argparse.ArgumentParser:
    """Like vLLM's, it takes any beginning of a flag that no other flag shares."""
    parser = _Parser(add_help=False, argument_default=argparse.SUPPRESS)
    parser.add_argument("--dtype", choices=_DTYPES)
    parser.add_argument(
        "--kv-cache-dtype", choices=(*PLAIN_CACHES, *FP8_CACHES, SPARSE_NVFP4_CACHE, *ROUGH_CACHES)
    )
    parser.add_argument("--max-model-len", type=_context)
    parser.add_argument("--gpu-memory-utilization", "--device-memory-utilization", type=_share)
    parser.add_argument("--mm-encoder-tp-mode", choices=("weights", "data"))
    parser.add_argument("--runner", choices=("auto", "generate", "pooling", "draft"))
    parser.add_argument("--convert", choices=("auto", "none", "embed", "classify"))
    parser.add_argument("--quantization", "-q")
    parser.add_argument("--hf-overrides", type=_json_object)
    parser.add_argument("--spec-tokens", type=_size)
    parser.add_argument("--speculative-config", "-sc", type=_settings)
    parser.add_argument("--attention-config", "-ac", type=_settings)
    parser.add_argument("--compilation-config", "-cc", type=_settings_if_any)
    parser.add_argument("--limit-mm-per-prompt", dest="refused_media", type=_refused_media)
    parser.add_argument("--eplb-config", type=_eplb_settings)
    # It is a flag of its own, and must not pass for the beginning of --watermark-config.
    parser.add_argument("--watermark")
    for flag in _SWITCHES:
        switch = parser.add_argument(flag, action=argparse.BooleanOptionalAction)
        if flag.startswith("--enable-"):
            opposite = flag.replace("enable", "disable", 1)
            parser.add_argument(opposite, dest=switch.dest, action="store_false")
    for flags, kind in (
        (_SIZES, _size),
        (_AMOUNTS, _amount),
        (_NAMES, str),
        (_CONFIGS, _config),
    ):
        for flag in flags:
            parser.add_argument(flag, type=kind)
    return parser


def read_options(words: Sequence[str]) -> Options:
    """Words that the planner has no use for are left to vLLM."""
    words = respell(words)
    flags = frozenset(word.partition("=")[0] for word in words if word.startswith("--"))
    given = vars(build_parser().parse_known_args(words)[0])
    given.pop("watermark", None)

    drafts = given.pop("speculative_config", {})
    drafts |= {key: given.pop(flag) for flag, key in _DRAFT_SHORTHANDS.items() if flag in given}
    eplb = given.pop("eplb_config", {})
    if backend := given.pop("attention_config", {}).get("backend"):
        given.setdefault("attention_backend", str(backend))
    if (mode := given.pop("compilation_config", {}).get("cudagraph_mode")) is not None:
        given["cudagraph_mode"] = str(mode).upper()
    return Options(
        **given,
        flags=flags,
        speculative_config=_draft_method(drafts),
        draft_options=drafts,
        eplb_config=eplb.get("num_redundant_experts") or 0,
        eplb_communicator=eplb.get("communicator"),
    )


def _draft_method(drafts: JsonObject) -> str:
    if not drafts:
        return ""
    by_model = "ngram" if drafts.get("model") in ("ngram", "[ngram]") else "draft_model"
    return str(drafts.get("method") or by_model)


def _size(text: str) -> int:
    if size := size_of(text):
        return size
    raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 4096, 32k or 32K")


def _context(text: str) -> int:
    return LONGEST_THAT_FITS if text.lower() in ("auto", "-1") else _size(text)


def _amount(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= MAX_AMOUNT:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to {MAX_AMOUNT}")


def _share(text: str) -> float:
    if not 0 < _amount(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not above 0 and at most 1")
    return float(text)


def _json_object(text: str) -> JsonObject:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(content := json.loads(text), dict):
            return content
    raise argparse.ArgumentTypeError("it is not a JSON object")


def _config(text: str) -> JsonObject:
    return _json_object(with_plain_sizes(text))


def _settings(text: str) -> JsonObject:
    return {key.replace("-", "_"): value for key, value in _config(text).items()}


def _settings_if_any(text: str) -> JsonObject:
    """For a flag that seldom matters to the planner, so that it may be an unset $NAME."""
    with contextlib.suppress(argparse.ArgumentTypeError):
        return _settings(text)
    return {}


def _refused_media(text: str) -> frozenset[str]:
    return frozenset(
        medium
        for medium, limit in _settings_if_any(text).items()
        if (limit.get("count") if isinstance(limit, dict) else limit) == 0
    )


def _eplb_settings(text: str) -> JsonObject:
    settings = _settings(text)
    count = settings.get("num_redundant_experts") or 0
    if type(count) is not int or not 0 <= count <= MAX_DEVICES:
        raise argparse.ArgumentTypeError("its num_redundant_experts is not a count")
    return settings
