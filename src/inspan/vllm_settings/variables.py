"""vLLM's environment variables. One that is not listed is ignored, and the log says so."""

from inspan.vllm_settings.rule import needless, unsupported

HONOURED_VARIABLES = {
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "With 1 or true, clients may load and unload adapters.",
    "VLLM_API_KEY": "The default for --api-key.",
    "VLLM_HOST_IP": "The address at which other machines reach this one.",
    "VLLM_LOGGING_LEVEL": "The default for --log-level.",
}
VARIABLES = [
    *needless(
        """VLLM_ATTENTION_BACKEND= VLLM_USE_TRITON_FLASH_ATTN= VLLM_USE_TRITON_AWQ=
        VLLM_ROCM_USE_AITER= VLLM_ROCM_USE_AITER_MOE= VLLM_USE_FLASHINFER_SAMPLER=""",
        "Inspan has one implementation of this for each device.",
    ),
    *needless(
        "VLLM_USE_V1= VLLM_TARGET_DEVICE= VLLM_WORKER_MULTIPROC_METHOD=",
        "Inspan has one engine and one build, and starts each worker as a new process.",
    ),
    *needless(
        "VLLM_TRACE_FUNCTION=",
        "When a worker stalls, Inspan prints its stack without being asked.",
    ),
    *needless("VLLM_SERVER_DEV_MODE=", "--enable-sleep-mode alone brings the routes for sleep."),
    *needless("VLLM_PLUGINS=", "Inspan has no plug-ins."),
    *needless("VLLM_NO_USAGE_STATS=", "Inspan sends no statistics anywhere."),
    *needless(
        "VLLM_ALLOW_LONG_MAX_MODEL_LEN=",
        "A --max-model-len beyond the model's own is always refused.",
    ),
    *unsupported(
        "VLLM_USE_MODELSCOPE=0|false",
        "Inspan downloads only from Hugging Face's hub.",
        "Unset it, and give the folder that holds the model.",
    ),
    *unsupported(
        "VLLM_BATCH_INVARIANT=0|false",
        "Batching can change how Inspan's kernels round.",
        "Unset it. With --max-num-seqs 1 no request affects another's batch.",
    ),
]
