"""The flags of vLLM, past and present, that are refused because ignoring them would show."""

from inspan.vllm_settings.rule import unsupported

UNSUPPORTED = [
    *unsupported(
        "quantization-config=",
        "The checkpoint says which layers are quantised, and how.",
        "Leave it out. --quantization fp8 quantises a 16-bit checkpoint.",
    ),
    *unsupported(
        "calculate-kv-scales kv-cache-dtype-skip-layers=...",
        "An fp8 cache is fp8 in every layer, with the checkpoint's scales or else 1.",
    ),
    *unsupported(
        """mamba-cache-dtype=auto mamba-ssm-cache-dtype=auto|float32
        enable-mamba-cache-stochastic-rounding""",
        "A recurrent state is always kept in float32.",
    ),
    *unsupported(
        "media-io-kwargs= trust-request-mm-kwargs mm-encoder-attn-dtype=auto",
        "Every image is read and encoded in the same way.",
        "Leave it out. --mm-processor-kwargs sets the sizes.",
    ),
    *unsupported(
        "allowed-local-media-path=",
        "A request cannot name a file on the server.",
        "Leave it out, and send the image as a data URL.",
    ),
    *unsupported(
        "code-revision=",
        "A model's code comes from the same revision as its weights.",
        "Use --revision.",
    ),
    *unsupported(
        "rope-scaling= rope-theta= disable-sliding-window",
        "Inspan changes a model's config through one flag.",
        "Set rope_scaling, rope_theta or sliding_window with --hf-overrides.",
    ),
    *unsupported(
        "enable-prompt-embeds enable-mm-embeds mm-encoder-only",
        "A model's input is text, token ids or images.",
    ),
    *unsupported(
        "override-pooler-config=",
        "vLLM has renamed it.",
        "Use --pooler-config.",
    ),
    *unsupported(
        "default-mm-loras=",
        "A request's adapter is the one that it names.",
        "Serve the adapter with --lora-modules, and name it as the model.",
    ),
    *unsupported(
        "offload-group-size=0",
        "Inspan chooses which weights go to host memory.",
        "Leave it out. --cpu-offload-gb sets how much.",
    ),
    *unsupported(
        "device=auto",
        "Inspan uses the GPUs that it can see, or else the CPU.",
        "Choose with --device-ids or CUDA_VISIBLE_DEVICES.",
    ),
    *unsupported(
        """nnodes=1 node-rank=0 headless data-parallel-backend,-dpb=mp data-parallel-rank=
        data-parallel-start-rank=0 data-parallel-size-local,-dpl= data-parallel-external-lb
        data-parallel-hybrid-lb data-parallel-multi-port-external-lb worker-use-ray""",
        "One command starts the workers on every machine.",
        "Run it once, with --distributed-executor-backend ray.",
    ),
    *unsupported(
        "prefill-context-parallel-size,-pcp=1",
        "Inspan does not split a prompt between devices.",
        "Use -tp or -pp.",
    ),
    *unsupported(
        "kv-transfer-config= kv-events-config= ec-transfer-config= ec-manager-config=",
        "Inspan does not share its cache with other programs.",
    ),
    *unsupported(
        "weight-transfer-config=",
        "The weights stay as they were loaded.",
    ),
    *unsupported(
        "max-num-queued-tokens=",
        "The queue is limited by the number and size of its requests.",
        "Leave it out. See --max-num-queued-reqs and --request-limits.",
    ),
    *unsupported(
        """logprobs-mode=raw_logprobs enable-return-routed-experts return-sampling-mask
        aux-output-config= enable-per-request-metrics enable-trace-replay watermark-config=""",
        "Inspan samples in the usual way, and reports only tokens and their raw log-probabilities.",
    ),
    *unsupported(
        "return-tokens-as-token-ids enable-force-include-usage",
        "Each request chooses this for itself.",
        "Send `return_tokens_as_token_ids` or `stream_options.include_usage`.",
    ),
    *unsupported(
        """structured-outputs-config={"backend":"auto"}|{"backend":"guidance"}|{"backend":"xgrammar"}
        reasoning-config= anthropic-disabled-thinking-effort= tool-strict-level=auto
        exclude-tools-when-tool-choice-none""",
        "Tools, reasoning and structured output have no such setting.",
        "Leave it out. --tool-call-parser and --reasoning-parser choose the formats.",
    ),
    *unsupported(
        "trust-request-chat-template",
        "A request cannot bring a chat template.",
        "Use --chat-template.",
    ),
    *unsupported(
        "tokens-only",
        "The routes for text are always there.",
        "Use --skip-tokenizer-init.",
    ),
    *unsupported(
        """middleware= logits-processors=... logits-processor-pattern= tool-parser-plugin=
        reasoning-parser-plugin= io-processor-plugin= tool-server= scheduler-cls= worker-cls=auto
        worker-extension-cls= model-class-overrides= additional-config=""",
        "Inspan has no plug-ins.",
    ),
    *unsupported("grpc", "Inspan does not have that API."),
    *unsupported(
        "enable-ssl-refresh",
        "The certificate is read once.",
        "Leave it out, and restart the server after a renewal.",
    ),
    *unsupported(
        """log-config-file= logging-config= enable-log-outputs otlp-traces-endpoint=
        custom-histogram-buckets= profiler-config= enable-layerwise-nvtx-tracing
        ray-workers-use-nsight""",
        "Inspan reports only to standard error and /metrics, in one format.",
    ),
]
