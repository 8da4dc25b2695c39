"""The flags of vLLM, past and present, that can be ignored without changing any result."""

from inspan.vllm_settings.rule import Synonyms, needless

NEEDLESS = [
    *needless("enable-tokenizer-info-endpoint", "/tokenizer_info is always there."),
    *needless(
        """all2all-backend= allow-deprecated-quantization api-server-count,-asc=
        async-scheduling attention-backend= attention-config,-ac=
        chat-template-content-format= cohere-format= cohere-is-reasoning-model
        collect-detailed-traces=... compilation-config,-cc= cp-kv-cache-interleave-size=
        cpu-offload-params=... cudagraph-capture-sizes=... cudagraph-metrics
        data-parallel-address= data-parallel-rpc-port= data-parallel-supervisor-port=
        dbo-decode-token-threshold= dbo-prefill-token-threshold= dcp-comm-backend=
        dcp-kv-cache-interleave-size= dcp-q-replicate decode-context-parallel-size,-dcp=
        diffusion-config= disable-async-output-proc disable-cascade-attn
        disable-chunked-mm-input disable-frontend-multiprocessing
        disable-hybrid-kv-cache-manager disable-mm-preprocessor-cache
        disable-nccl-for-dp-synchronization dp-sync-interval= enable-batch-sharded-sampling
        enable-chunked-prefill enable-cumem-allocator enable-dbo enable-ep-weight-filter
        enable-eplb enable-flash-late-interaction enable-flashinfer-autotune enable-hc-sp
        enable-mamba-shared-prefix-checkpoint enable-mfu-metrics enable-mixed-moe-lora-format
        enable-moe-shared-loras enable-nccl-comm-suspend enable-shm-tensor-arena
        enable-tower-connector-lora engram-config= eplb-config= expert-placement-strategy=
        fingerprint-mode= fingerprint-value= fully-sharded-loras gdn-prefill-backend=
        grpc-port= guided-decoding-backend= h11-max-header-count=
        h11-max-incomplete-event-size= ignore-patterns=... interleave-mm-strings
        ir-op-priority= jit-monitor-mode= jit-monitor-verbose kda-decode-backend=
        kda-prefill-backend= kernel-config= kv-cache-metrics kv-cache-metrics-sample=
        kv-offloading-backend= kv-sharing-fast-prefill linear-backend=
        long-prefill-token-threshold-adaptive long-prefill-token-threshold= lora-dtype=
        lora-extra-vocab-size= mamba-backend= mamba-block-size=
        mamba-cache-mode= mamba-cache-philox-rounds= mamba-ssu-algorithm= master-addr=
        master-port= max-cpu-loras= max-cudagraph-capture-size= max-long-partial-prefills=
        max-lora-cls-labels= max-num-active-seqs=
        max-num-partial-prefills= max-num-scheduled-tokens= max-parallel-loading-workers=
        max-seq-len-to-capture= mm-device-do-normalize mm-encoder-attn-backend=
        mm-encoder-fp8-scale-path= mm-encoder-fp8-scale-save-margin=
        mm-encoder-fp8-scale-save-path= mm-encoder-tp-mode= mm-hasher-algorithm=
        mm-ipc-gpu-memory-gb= mm-processor-cache-gb= mm-processor-cache-type=
        mm-processor-device= mm-shm-cache-max-object-size-mb= mm-tensor-ipc=
        model-loader-extra-config= moe-backend= multi-step-stream-outputs
        num-scheduler-steps= offload-backend= offload-num-in-group= offload-params=...
        offload-prefetch-step= optimization-level,-O= performance-mode=
        preemption-mode= prefill-schedule-interval= prefix-cache-retention-interval=
        prefix-caching-hash-algo= prefix-match-unit= pt-load-map-location=
        renderer-num-workers= replayssm-buffer-len= safetensors-load-strategy=
        safetensors-prefetch-block-size= safetensors-prefetch-num-threads=
        scheduler-delay-factor= scheduler-reserve-full-isl show-hidden-metrics-for-version=
        skip-mm-profiling sleep-mode-offload-cudagraph sleep-preserve-parameter-names=...
        sparse-indexer-topk-backend= specialize-active-lora sse-keep-alive-interval=
        stream-interval= swa-bounded-replay swap-space= tokenizer-pool-size= ubatch-size=
        use-fp64-gumbel use-replayssm use-tqdm-on-load use-v2-block-manager
        video-pruning-method= video-pruning-rate= watermark=""",
        "It tunes something that Inspan does in its own way, and changes no result.",
    ),
    *needless(
        "num-lookahead-slots= per-request-spec-decode-metrics=",
        "Drafts get their room as they need it, and /metrics counts them for all requests.",
    ),
    *needless(
        """distributed-timeout-seconds= cpu-distributed-timeout-seconds=
        enable-fault-tolerance fault-tolerance-config= dp-supervisor-probe-failure-threshold=
        dp-supervisor-probe-interval-s= dp-supervisor-probe-timeout-s=""",
        "Workers are always watched and restarted. See --stall-timeout.",
    ),
    *needless(
        """numa-bind numa-bind-cpus=... numa-bind-nodes=...""",
        "Inspan leaves this to the system. To bind it, start it under numactl.",
    ),
    *needless(
        """enable-prompt-tokens-details enable-server-load-tracking enable-offline-docs
        enable-elastic-ep elastic-ep-max-dp-size= enable-scale-out enable-reasoning
        log-error-stack""",
        "What it turns on is always on.",
    ),
    *needless(
        """disable-log-stats disable-log-requests disable-uvicorn-access-log
        disable-access-log-for-endpoints= uvicorn-log-level= aggregate-engine-logging
        max-log-len= enable-log-deltas enable-logging-iteration-details
        fail-on-environ-validation""",
        "The log has no statistics, no prompts and, without --enable-log-requests, no requests.",
    ),
]

_ONE_KERNEL = "Inspan has the same kernels for every card."
SYNONYMS = [
    Synonyms(
        "load_format",
        ("hf", "fastsafetensors", "instanttensor", "runai_streamer"),
        "auto",
        "Inspan reads the same files itself.",
    ),
    Synonyms("tokenizer_mode", ("slow",), "hf", "The fast tokenizer gives the same tokens."),
    Synonyms("quantization", ("awq_marlin", "auto_awq"), "awq", _ONE_KERNEL),
    Synonyms("quantization", ("gptq_marlin", "auto_gptq"), "gptq", _ONE_KERNEL),
    Synonyms("quantization", ("gpt_oss_mxfp4",), "mxfp4", _ONE_KERNEL),
    Synonyms("quantization", ("modelopt_fp4", "modelopt_mixed"), "modelopt", _ONE_KERNEL),
    Synonyms("quantization", ("inc",), "auto-round", _ONE_KERNEL),
    Synonyms("quantization", ("moe_wna16", "None", "none"), None, "The checkpoint names its own."),
    Synonyms("kv_cache_dtype", ("float16", "bfloat16"), "auto", "The cache has the model's dtype."),
]
