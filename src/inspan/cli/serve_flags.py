"""The flags that `inspan serve` honours. Names and meanings are vLLM's."""

from typing import Any, NamedTuple

from inspan.cli import flag_values as values
from inspan.core.settings import DEFAULT_MAX_IMAGES
from inspan.server.options import (
    DEFAULT_HOST,
    DEFAULT_PORT,
    DEFAULT_QUEUED_REQUESTS,
    DEFAULT_SHUTDOWN_SECONDS,
)


class Flag(NamedTuple):
    """With no `value` it is a switch, and with one that ends in `...` it takes several."""

    name: str
    value: str
    help: str
    type: Any = str


LOG_LEVELS = ("debug", "info", "warning", "error", "critical")
SHORT_NAMES = {
    "--tensor-parallel-size": "-tp",
    "--pipeline-parallel-size": "-pp",
    "--data-parallel-size": "-dp",
    "--api-server-count": "-asc",
    "--attention-config": "-ac",
    "--compilation-config": "-cc",
    "--data-parallel-backend": "-dpb",
    "--data-parallel-size-local": "-dpl",
    "--decode-context-parallel-size": "-dcp",
    "--enable-expert-parallel": "-ep",
    "--optimization-level": "-O",
    "--prefill-context-parallel-size": "-pcp",
    "--quantization": "-q",
    "--speculative-config": "-sc",
}
# fmt: off
SECTIONS = {
    "Model": [
        Flag("--model", "MODEL", "A name on the hub, a folder, a GGUF file, or REPO:Q4_K_M. "
             "It may also stand alone."),
        Flag("--config", "FILE", "A YAML file of flags. The command line wins over it."),
        Flag("--revision", "NAME", "A branch, tag or commit on the hub."),
        Flag("--download-dir", "FOLDER", "Where downloads go. Default: the hub client's cache."),
        Flag("--hf-token", "TOKEN", "For a gated model. Default: $HF_TOKEN, or the saved login."),
        Flag("--dtype", "NAME", "auto (the default), half, float16, bfloat16, float or float32."),
        Flag("--load-format", "NAME", "Which weights to read: auto (the default), safetensors, "
             "pt, mistral, gguf, or dummy: random ones."),
        Flag("--config-format", "NAME",
             "auto (the default), hf (config.json) or mistral (params.json)."),
        Flag("--hf-config-path", "MODEL", "Take config.json from this one."),
        Flag("--hf-overrides", "JSON", "Values that win over config.json's, such as "
             "rope_parameters for YaRN.", values.json_object),
        Flag("--model-impl", "NAME", "auto (the default), vllm (Inspan's own code only) or "
             "transformers."),
        Flag("--trust-remote-code", "",
             "Let transformers run code from the model's repository. Built-in families run none."),
        Flag("--max-model-len", "TOKENS", "The most for a prompt and its output. "
             "Default (also auto or -1): the model's, or as much as fits.", values.context_length),
        Flag("--tokenizer", "MODEL", "Take the tokenizer and chat template from this one."),
        Flag("--tokenizer-revision", "NAME", "The tokenizer's branch, tag or commit."),
        Flag("--tokenizer-mode", "NAME",
             "auto (the default), hf (tokenizer.json) or mistral (tekken.json)."),
        Flag("--skip-tokenizer-init", "", "Take and give token ids only."),
        Flag("--generation-config", "SOURCE", "Where sampling defaults come from: auto (the "
             "model's, the default), vllm (none), or a folder with a generation_config.json."),
        Flag("--override-generation-config", "JSON", "Sampling defaults that win over those.",
             values.json_object),
    ],
    "Quantisation": [
        Flag("--quantization", "NAME", "fp8 quantises a 16-bit checkpoint as it loads. awq, gptq, "
             "compressed-tensors, mxfp4 and gguf must match the checkpoint, which is the default."),
        Flag("--kv-cache-dtype", "NAME",
             "auto (the default: the model's dtype), fp8, fp8_e4m3 or fp8_e5m2."),
    ],
    "Images": [
        Flag("--limit-mm-per-prompt", "JSON", "The most images in a prompt, as {\"image\": 2} or "
             f"image=2. Default: {DEFAULT_MAX_IMAGES}.", values.media_limits),
        Flag("--language-model-only", "", "Take no images, and do not load the vision tower."),
        Flag("--mm-processor-kwargs", "JSON", "Values that win over the model's "
             "preprocessor_config.json, such as max_pixels.", values.json_object),
        Flag("--allowed-media-domains", "HOST...",
             "Fetch images from these hosts. Default: none, so only data URLs work."),
    ],
    "Chat": [
        Flag("--chat-template", "FILE", "A Jinja template, or its text, in place of the model's."),
        Flag("--default-chat-template-kwargs", "JSON",
             "Variables for the template. A request's own win.", values.json_object),
        Flag("--response-role", "ROLE", "The role in replies. Default: assistant."),
        Flag("--enable-auto-tool-choice", "", "Let the model decide whether to call a tool."),
        Flag("--tool-call-parser", "NAME", "The format of tool calls. Default: the template's.",
             values.tool_parser),
        Flag("--reasoning-parser", "NAME", "The format of reasoning. Default: the template's.",
             values.reasoning_parser),
    ],
    "Server": [
        Flag("--host", "ADDRESS", f"Where to listen. Default: $INSPAN_HOST, or {DEFAULT_HOST}."),
        Flag("--port", "N", f"0 picks a free one. Default: {DEFAULT_PORT}.", int),
        Flag("--uds", "PATH", "Listen on this Unix socket, not on a host and port."),
        Flag("--served-model-name", "NAME...",
             "What clients call the model. Replies use the first. Default: MODEL."),
        Flag("--api-key", "KEY...", "Clients must send one of these. Default: $VLLM_API_KEY."),
        Flag("--root-path", "PATH", "The prefix under which a proxy shows the server."),
        Flag("--disable-fastapi-docs", "", "Leave out /docs, /redoc and /openapi.json."),
        Flag("--enable-request-id-headers", "",
             "Send each request's X-Request-Id back, or a new one."),
        Flag("--enable-log-requests", "", "Log each request's route, status and duration."),
        Flag("--log-level", "LEVEL", "debug, info (the default), warning, error or critical. "
             "Start-up and faults are always reported."),
    ],
    "Limits": [
        Flag("--request-limits", "JSON", "Limits on one request's size, such as "
             '{"body_bytes": 134217728}. docs/limits.md lists them.', values.json_object),
        Flag("--max-logprobs", "N", "The most alternatives that a request may ask for with each "
             "token, or -1 for any number. Default: 20.", int),
        Flag("--max-num-queued-reqs", "N", "Choices that may be running or waiting. More get a "
             f"429. Default: {DEFAULT_QUEUED_REQUESTS}.", values.positive_count),
    ],
    "TLS and browsers": [
        Flag("--ssl-certfile", "FILE", "Serve HTTPS with this PEM certificate chain."),
        Flag("--ssl-keyfile", "FILE", "Its private key, unless that is in the same file."),
        Flag("--ssl-ca-certs", "FILE", "The authorities that sign clients' certificates."),
        Flag("--ssl-cert-reqs", "N",
             "A client's certificate is 0 not asked for (the default), 1 optional, 2 required.",
             int),
        Flag("--ssl-ciphers", "LIST", "OpenSSL's names for the ciphers of TLS 1.2."),
        Flag("--allowed-origins", "JSON", "The sites whose pages may call, besides this server's "
             "own and those on loopback. Default: those that have a key.", values.text_list),
        Flag("--allowed-hosts", "JSON", "The names under which a proxy shows the server, or *. "
             "On loopback and without keys, other names are refused.", values.text_list),
        Flag("--allowed-methods", "JSON", "Their methods. Default: all.", values.text_list),
        Flag("--allowed-headers", "JSON", "Their headers. Default: all.", values.text_list),
        Flag("--allow-credentials", "", "Let those pages send cookies."),
    ],
    "Engine": [
        Flag("--max-num-seqs", "N", "Sequences that run at once. Default: 256.", int),
        Flag("--max-num-batched-tokens", "TOKENS",
             "The most in one step. Default: chosen for the device.", values.token_count),
        Flag("--block-size", "TOKENS", "A cache page: a power of two up to 256. Default: 16.", int),
        Flag("--num-gpu-blocks-override", "N", "Pages in the cache. Default: as many as fit.", int),
        Flag("--gpu-memory-utilization", "SHARE",
             "The share of the device's memory to take. Default: 0.9 on a GPU.", float),
        Flag("--enable-prefix-caching", "", "Reuse what earlier prompts computed. On by default."),
        Flag("--scheduling-policy", "NAME", "priority (the default): a lower `priority` runs "
             "first, and then an earlier request. fcfs refuses a request that has one."),
        Flag("--enforce-eager", "", "Capture no graphs."),
        Flag("--seed", "N", "Seeds the requests that bring no seed. Default: random.", int),
    ],
    "Several devices": [
        Flag("--tensor-parallel-size", "N", "Ranks that split each layer.", int),
        Flag("--pipeline-parallel-size", "N", "Stages that split the layers.", int),
        Flag("--data-parallel-size", "N", "Replicas of the model.", int),
        Flag("--enable-expert-parallel", "",
             "Give each tensor rank whole experts, if there are as many experts as ranks."),
        Flag("--device-ids", "0,1,…", "The GPU of each rank.", values.device_list),
        Flag("--distributed-executor-backend", "NAME", "mp (the default), uni, or ray: a cluster."),
        Flag("--transport", "NAME", "auto (the default), nccl, gloo, shm, rdma or tcp."),
        Flag("--disable-custom-all-reduce", "", "Do not use Inspan's all-reduce kernel."),
    ],
    "Recovery": [
        Flag("--stall-timeout", "SECONDS",
             "Restart workers whose step makes no progress for this long. Default: 25.", float),
        Flag("--max-restarts", "N",
             "Give up after this many with no request ended between them. Default: 8.", int),
        Flag("--shutdown-timeout", "SECONDS", "How long SIGTERM waits for open requests. "
             f"Default: {DEFAULT_SHUTDOWN_SECONDS:g}.", values.seconds),
    ],
}
# fmt: on
