"""The flags of vLLM, past and present, that can be ignored without changing any result."""

from inspan.front.vllm_settings.rule import needless

NEEDLESS = [
    *needless(
        """enable-chunked-prefill disable-chunked-mm-input async-scheduling
        disable-async-output-proc num-scheduler-steps= multi-step-stream-outputs
        scheduler-delay-factor= scheduler-reserve-full-isl long-prefill-token-threshold=
        long-prefill-token-threshold-adaptive max-num-partial-prefills= max-long-partial-prefills=
        max-num-active-seqs= max-num-scheduled-tokens= prefill-schedule-interval= watermark=
        performance-mode= enable-dbo dbo-decode-token-threshold= dbo-prefill-token-threshold=
        ubatch-size=""",
        "The scheduler always splits long prompts, and plans a step while the last one runs.",
    ),
    *needless(
        """compilation-config= optimization-level= cudagraph-capture-sizes=...
        max-cudagraph-capture-size= max-seq-len-to-capture= jit-monitor-mode=
        jit-monitor-verbose ir-op-priority=""",
        "Inspan does not use torch.compile, and chooses which graphs to capture.",
    ),
    *needless(
        """attention-backend= attention-config= kernel-config= linear-backend= moe-backend=
        gdn-prefill-backend= kda-decode-backend= kda-prefill-backend= mamba-backend=
        sparse-indexer-topk-backend= enable-flashinfer-autotune disable-cascade-attn
        use-fp64-gumbel enable-batch-sharded-sampling enable-hc-sp guided-decoding-backend=""",
        "Inspan has one implementation of this for each device.",
    ),
    *needless(
        """swap-space= preemption-mode= use-v2-block-manager disable-hybrid-kv-cache-manager
        prefix-caching-hash-algo= prefix-cache-retention-interval= prefix-match-unit=
        swa-bounded-replay kv-offloading-backend= kv-offloading-size= enable-cumem-allocator""",
        "The cache stays on the device, and what does not fit is computed again.",
    ),
    *needless(
        """speculative-config= spec-method= spec-model= spec-tokens= speculative-model=
        num-speculative-tokens= num-lookahead-slots= per-request-spec-decode-metrics=""",
        "Inspan has no speculative decoding, which changes only the speed.",
    ),
    *needless(
        """all2all-backend= enable-eplb eplb-config=
        expert-placement-strategy= enable-ep-weight-filter decode-context-parallel-size=
        dcp-comm-backend= dcp-kv-cache-interleave-size= cp-kv-cache-interleave-size=
        dcp-q-replicate""",
        "Inspan chooses how the ranks share each layer.",
    ),
    *needless(
        """master-addr= master-port= data-parallel-address= data-parallel-rpc-port=
        data-parallel-supervisor-port= dp-sync-interval= disable-nccl-for-dp-synchronization
        enable-shm-tensor-arena""",
        "Inspan's processes find each other, and replicas do not talk to one another.",
    ),
    *needless(
        """distributed-timeout-seconds= cpu-distributed-timeout-seconds= enable-fault-tolerance
        fault-tolerance-config= dp-supervisor-probe-failure-threshold=
        dp-supervisor-probe-interval-s= dp-supervisor-probe-timeout-s=""",
        "Workers are always watched and restarted. See --stall-timeout.",
    ),
    *needless(
        "numa-bind numa-bind-cpus=... numa-bind-nodes=...",
        "Inspan leaves this to the system. To bind it, start it under numactl.",
    ),
    *needless(
        """model-loader-extra-config= max-parallel-loading-workers= pt-load-map-location=
        safetensors-load-strategy= safetensors-prefetch-block-size=
        safetensors-prefetch-num-threads= ignore-patterns=... use-tqdm-on-load""",
        "Inspan downloads and reads only the files that the model needs.",
    ),
    *needless(
        """api-server-count= disable-frontend-multiprocessing renderer-num-workers=
        tokenizer-pool-size= h11-max-header-count= h11-max-incomplete-event-size=""",
        "One process serves HTTP, with limits of its own.",
    ),
    *needless(
        "stream-interval= sse-keep-alive-interval=",
        "A stream gets tokens as fast as it is read, and a comment when it is silent.",
    ),
    *needless(
        """enable-prompt-tokens-details enable-server-load-tracking enable-offline-docs
        enable-elastic-ep elastic-ep-max-dp-size= enable-scale-out enable-reasoning
        log-error-stack""",
        "What it turns on is always on.",
    ),
    *needless(
        "chat-template-content-format=",
        "Inspan gives the template a message's parts in the form that it reads.",
    ),
    *needless("fingerprint-mode= fingerprint-value=", "Replies have no system fingerprint."),
    *needless(
        """disable-log-stats disable-log-requests disable-uvicorn-access-log
        disable-access-log-for-endpoints= uvicorn-log-level= aggregate-engine-logging max-log-len=
        enable-log-deltas enable-logging-iteration-details fail-on-environ-validation""",
        "The log has no statistics, no prompts and, without --enable-log-requests, no requests.",
    ),
    *needless(
        """show-hidden-metrics-for-version= cudagraph-metrics kv-cache-metrics
        kv-cache-metrics-sample= enable-mfu-metrics""",
        "/metrics always has every metric that Inspan keeps.",
    ),
    *needless(
        """skip-mm-profiling disable-mm-preprocessor-cache mm-device-do-normalize
        mm-encoder-attn-backend= mm-encoder-tp-mode= mm-hasher-algorithm= mm-ipc-gpu-memory-gb=
        mm-processor-cache-gb= mm-processor-cache-type= mm-processor-device=
        mm-shm-cache-max-object-size-mb= mm-tensor-ipc=""",
        "Inspan has one way to prepare, carry and encode images.",
    ),
    *needless("interleave-mm-strings", "An image always keeps its place in the message."),
    *needless("video-pruning-method= video-pruning-rate=", "Inspan takes no video."),
    *needless(
        """mamba-block-size= mamba-cache-mode= mamba-ssu-algorithm=
        enable-mamba-shared-prefix-checkpoint use-replayssm replayssm-buffer-len=""",
        "Inspan chooses when to save a recurrent state, which changes only the speed.",
    ),
    *needless(
        """kv-sharing-fast-prefill engram-config= diffusion-config= pooler-config=
        enable-flash-late-interaction cohere-format= cohere-is-reasoning-model""",
        "It applies to none of the models that Inspan runs.",
    ),
    *needless(
        """max-loras= max-cpu-loras= max-lora-rank= max-lora-cls-labels= lora-dtype=
        lora-extra-vocab-size= lora-target-modules=... fully-sharded-loras specialize-active-lora
        enable-mixed-moe-lora-format enable-moe-shared-loras enable-tower-connector-lora
        allow-deprecated-quantization mamba-cache-philox-rounds= mm-encoder-fp8-scale-path=
        mm-encoder-fp8-scale-save-margin= mm-encoder-fp8-scale-save-path=
        cpu-offload-params=... offload-backend= offload-num-in-group= offload-params=...
        offload-prefetch-step= sleep-mode-offload-cudagraph sleep-preserve-parameter-names=...
        enable-nccl-comm-suspend grpc-port= collect-detailed-traces=...""",
        "It tunes a feature that is off.",
    ),
]
