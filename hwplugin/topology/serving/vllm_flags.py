"""The name of every flag of `vllm serve` 0.35.0. A test keeps them equal to its parser's."""

from types import MappingProxyType


def _flags(names: str) -> tuple[str, ...]:
    return tuple(f"--{name}" for name in names.split())


# Each takes one value.
SINGLES = _flags("""
    additional-config all2all-backend allowed-headers allowed-local-media-path allowed-methods
    allowed-origins anthropic-disabled-thinking-effort api-server-count async-scheduling-depth
    attention-backend attention-config aux-output-config block-size
    cache-aware-admission-threshold cache-aware-admission-window chat-template
    chat-template-content-format code-revision cohere-format compilation-config config
    config-format convert cp-kv-cache-interleave-size cpu-distributed-timeout-seconds
    cpu-offload-gb custom-histogram-buckets data-parallel-address data-parallel-backend
    data-parallel-coordinator-startup-timeout-seconds data-parallel-rank data-parallel-rpc-port
    data-parallel-size data-parallel-size-local data-parallel-start-rank
    data-parallel-supervisor-port dbo-decode-token-threshold dbo-prefill-token-threshold
    dbo-schedule dcp-comm-backend dcp-kv-cache-interleave-size decode-context-parallel-size
    default-chat-template-kwargs default-mm-loras device-ids diffusion-config
    disable-access-log-for-endpoints distributed-executor-backend distributed-timeout-seconds
    download-dir dp-supervisor-probe-failure-threshold dp-supervisor-probe-interval-s
    dp-supervisor-probe-timeout-s dp-sync-interval dtype ec-events-config ec-manager-config
    ec-transfer-config elastic-ep-max-dp-size encoder-cache-size engram-config eplb-config
    expert-placement-strategy fault-tolerance-config fingerprint-mode fingerprint-value
    gdn-prefill-backend generation-config gpu-memory-utilization grpc-port h11-max-header-count
    h11-max-incomplete-event-size headless-client-handshake-address hf-config-path hf-overrides
    host io-processor-plugin ir-op-priority jit-monitor-mode kda-decode-backend
    kda-prefill-backend kernel-config kv-cache-dtype kv-cache-memory-bytes
    kv-cache-metrics-sample kv-events-config kv-offloading-backend kv-offloading-size
    kv-transfer-config limit-mm-per-prompt linear-backend load-format log-level logging-config
    logprobs-mode long-prefill-token-threshold lora-dtype lora-split-k-reduction mamba-backend
    mamba-block-size mamba-cache-dtype mamba-cache-philox-rounds mamba-prefill-backend
    mamba-ssm-cache-dtype mamba-ssu-algorithm master-addr master-port
    max-async-kv-loads-per-step max-cpu-loras max-cudagraph-capture-size max-expert-lora-rank
    max-log-len max-logprobs max-lora-cls-labels max-lora-rank max-loras max-model-len
    max-num-active-seqs max-num-batched-tokens max-num-inflight-kv-loads max-num-queued-reqs
    max-num-queued-tokens max-num-scheduled-tokens max-num-seqs max-parallel-loading-workers
    max-tokenize-tokens media-io-kwargs middleware mm-encoder-attn-backend mm-encoder-attn-dtype
    mm-encoder-fp8-scale-path mm-encoder-fp8-scale-save-margin mm-encoder-fp8-scale-save-path
    mm-encoder-tp-mode mm-hasher-algorithm mm-ipc-gpu-memory-gb mm-processor-cache-gb
    mm-processor-cache-type mm-processor-device mm-processor-kwargs mm-shm-cache-buffer-name
    mm-shm-cache-max-object-size-mb mm-tensor-ipc mm-tensor-refs-config model
    model-class-overrides model-impl model-loader-extra-config moe-backend nnodes node-rank
    num-gpu-blocks-override offload-backend offload-group-size offload-num-in-group
    offload-prefetch-step optimization-level otlp-traces-endpoint override-generation-config
    per-request-spec-decode-metrics performance-mode pipeline-parallel-size pooler-config port
    pp-microbatch-min-tokens prefill-context-parallel-size prefill-schedule-interval
    prefix-cache-retention-interval prefix-caching-hash-algo prefix-match-unit profiler-config
    pt-load-map-location quantization quantization-config reasoning-config reasoning-effort-map
    reasoning-parser reasoning-parser-plugin renderer-num-workers replayssm-buffer-len
    response-role revision root-path runner safetensors-load-strategy
    safetensors-prefetch-block-size safetensors-prefetch-num-threads scheduler-cls
    scheduling-policy seed show-hidden-metrics-for-version shutdown-timeout sleep-mode-backend
    sparse-indexer-topk-backend spec-method spec-model spec-tokens speculative-config
    sse-keep-alive-interval ssl-ca-certs ssl-cert-reqs ssl-certfile ssl-ciphers ssl-keyfile
    stream-interval structured-outputs-config tensor-parallel-size tokenizer tokenizer-mode
    tokenizer-revision tool-call-parser tool-parser-plugin tool-server tool-strict-level
    ubatch-size uds uvicorn-log-level video-pruning-method video-pruning-rate watchdog-config
    watermark watermark-config weight-transfer-config worker-cls worker-extension-cls
""")
# Each takes one value or more.
LISTS = _flags("""
    allowed-media-domains api-key collect-detailed-traces cpu-offload-params
    cudagraph-capture-sizes ignore-patterns kv-cache-dtype-skip-layers logits-processors
    lora-modules lora-target-modules masked-token-ids numa-bind-cpus numa-bind-nodes
    offload-params served-model-name sleep-preserve-parameter-names
""")
# Each takes one value or none.
OPTIONALS = _flags("""
    hf-token
""")
# Each takes no value, and has opposites.
SWITCHES = _flags("""
    allow-credentials allow-deprecated-quantization async-scheduling
    checkpoint-prepare-on-startup cohere-is-reasoning-model cudagraph-metrics
    data-parallel-external-lb data-parallel-hybrid-lb dcp-q-replicate disable-chunked-mm-input
    disable-custom-all-reduce disable-fastapi-docs disable-hybrid-kv-cache-manager
    disable-nccl-for-dp-synchronization disable-sliding-window disable-uvicorn-access-log
    enable-auto-tool-choice enable-batch-sharded-sampling enable-chunked-prefill
    enable-cumem-allocator enable-dbo enable-elastic-ep enable-ep-weight-filter enable-eplb
    enable-expert-parallel enable-extensible-kv-cache enable-fault-tolerance
    enable-flash-late-interaction enable-flashinfer-autotune enable-force-include-usage
    enable-hc-sp enable-layerwise-nvtx-tracing enable-log-deltas enable-log-outputs
    enable-log-requests enable-logging-iteration-details enable-lora
    enable-lora-embedding-modules enable-mamba-cache-stochastic-rounding
    enable-mamba-shared-prefix-checkpoint enable-mfu-metrics enable-mixed-moe-lora-format
    enable-mm-embeds enable-moe-shared-loras enable-nccl-comm-suspend enable-offline-docs
    enable-per-request-metrics enable-prefix-caching enable-prompt-embeds
    enable-prompt-tokens-details enable-request-id-headers enable-return-routed-experts
    enable-scale-out enable-server-load-tracking enable-shm-tensor-arena enable-sleep-mode
    enable-ssl-refresh enable-tokenizer-info-endpoint enable-tower-connector-lora
    enable-trace-replay enforce-eager exclude-tools-when-tool-choice-none
    fail-on-environ-validation fully-sharded-loras interleave-mm-strings jit-monitor-verbose
    kv-cache-metrics kv-sharing-fast-prefill language-model-only log-error-stack
    long-prefill-token-threshold-adaptive mm-device-do-normalize mm-encoder-only monokernel
    numa-bind ray-workers-use-nsight return-sampling-mask return-tokens-as-token-ids
    scheduler-reserve-full-isl shuffle-safetensors-files skip-mm-profiling skip-tokenizer-init
    sleep-mode-offload-cudagraph specialize-active-lora swa-bounded-replay tokens-only
    trust-remote-code trust-request-chat-template trust-request-mm-kwargs use-fp64-gumbel
    use-replayssm use-tqdm-on-load
""")
# Each takes no value, and has no opposite.
ONE_WAY_SWITCHES = _flags("""
    aggregate-engine-logging data-parallel-multi-port-external-lb disable-log-stats grpc
    headless
""")
ALIASES = MappingProxyType(
    {
        "-asc": "--api-server-count",
        "-q": "--quantization",
        "-pp": "--pipeline-parallel-size",
        "-n": "--nnodes",
        "-r": "--node-rank",
        "-tp": "--tensor-parallel-size",
        "-dcp": "--decode-context-parallel-size",
        "-pcp": "--prefill-context-parallel-size",
        "-dp": "--data-parallel-size",
        "-dpn": "--data-parallel-rank",
        "-dpr": "--data-parallel-start-rank",
        "-dpl": "--data-parallel-size-local",
        "-dpa": "--data-parallel-address",
        "-dpp": "--data-parallel-rpc-port",
        "-dpb": "--data-parallel-backend",
        "-dph": "--data-parallel-hybrid-lb",
        "-dpe": "--data-parallel-external-lb",
        "-dpm": "--data-parallel-multi-port-external-lb",
        "-ep": "--enable-expert-parallel",
        "--device-memory-utilization": "--gpu-memory-utilization",
        "-sc": "--speculative-config",
        "-dc": "--diffusion-config",
        "-cc": "--compilation-config",
        "-ac": "--attention-config",
    }
)
# Flags of earlier releases that published command lines still have, and what to do instead.
RETIRED = MappingProxyType(
    {
        "--task": "Use --runner and --convert.",
        "--rope-scaling": "Give rope_parameters in --hf-overrides.",
        "--rope-theta": "Give rope_parameters in --hf-overrides.",
        "--guided-decoding-backend": "Use --structured-outputs-config.backend.",
        "--speculative-model": "Use --speculative-config.",
        "--num-speculative-tokens": "Use --speculative-config.",
        "--enable-reasoning": "--reasoning-parser is enough.",
        "--swap-space": "Leave it out.",
        "--num-scheduler-steps": "Leave it out.",
        "--max-seq-len-to-capture": "Leave it out.",
    }
)


def opposites(switch: str) -> tuple[str, ...]:
    found = [switch.replace("--", "--no-", 1)]
    for prefix, inverse in (("--enable-", "--disable-"), ("--disable-", "--enable-")):
        if switch.startswith(prefix):
            found.append(inverse + switch.removeprefix(prefix))
    return tuple(found)


# Each way to write a flag in full, and the flag's own name.
SPELLINGS = MappingProxyType(
    {flag: flag for flag in (*SINGLES, *LISTS, *OPTIONALS, *SWITCHES, *ONE_WAY_SWITCHES)}
    | {opposite: switch for switch in SWITCHES for opposite in opposites(switch)}
    | dict(ALIASES)
)
