"""What the user asked of the engine. Names and meanings are vLLM's."""

import difflib
import errno
import os
import tempfile
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from inspan.core.errors import bad_setting
from inspan.core.flags import Count, Flag, checked_fields
from inspan.core.limits import Limits

Dtype = Literal["float16", "bfloat16", "float32"]
DTYPE_BYTES: dict[Dtype, int] = {"float16": 2, "bfloat16": 2, "float32": 4}
DTYPE_NAMES: dict[str, Dtype] = {
    "half": "float16",
    "float16": "float16",
    "bfloat16": "bfloat16",
    "float": "float32",
    "float32": "float32",
}
DEFAULT_GPU_SHARE = 0.9
DEFAULT_DISK_GIB = 64
DEFAULT_MAX_IMAGES = 64
DEFAULT_LORAS = 4
DEFAULT_LORA_RANK = 16
MOST_LORA_RANK = 512
DEFAULT_STALL_SECONDS = 25.0
_Ranks = Annotated[int, Meta(ge=1, le=256)]
_DeviceId = Annotated[int, Meta(ge=0, lt=1024)]
_Share = Annotated[float, Meta(gt=0, le=1)]
_Portion = Annotated[float, Meta(ge=0.001, le=1e12)]
_Seconds = Annotated[float, Meta(ge=1, le=86400)]
_Bytes = Annotated[int, Meta(ge=1, lt=2**62)]
_Gibibytes = Annotated[float, Meta(ge=0, le=2**20)]
_Seed = Annotated[int, Meta(ge=0, le=2**63 - 1)]
_DtypeName = Literal["auto", "half", "float16", "bfloat16", "float", "float32"]
_Format = Literal["auto", "hf", "mistral"]
_LoadFormat = Literal["auto", "safetensors", "pt", "mistral", "gguf", "dummy"]
_Transport = Literal["auto", "nccl", "gloo", "shm", "rdma", "tcp"]
_MediaLimits = dict[Literal["image", "video", "audio"], Annotated[int, Meta(ge=0)]]
Quantization = Literal[
    "fp8", "awq", "gptq", "compressed-tensors", "mxfp4", "gguf", "modelopt", "quark", "auto-round"
]
KvCacheDtype = Literal["auto", "fp8", "fp8_e4m3", "fp8_e5m2"]
Method = Literal["mtp", "ngram", "suffix", "draft_model", "dflash", "eagle3"]
_MatchLength = Annotated[int, Meta(ge=1, le=256)]


class SpeculativeConfig(Struct, frozen=True, omit_defaults=True):
    """The keys of vLLM's that Inspan acts on."""

    method: Method | None = None
    model: Annotated[str, Meta(min_length=1)] | None = None
    revision: str | None = None
    quantization: Quantization | None = None
    num_speculative_tokens: Count | None = None
    enable_adaptive_verification: bool = False
    prompt_lookup_min: _MatchLength | None = None
    prompt_lookup_max: _MatchLength | None = None
    suffix_decoding_max_tree_depth: _MatchLength | None = None
    rejection_sample_method: Literal["standard", "synthetic"] = "standard"
    synthetic_acceptance_length: float | None = None


class Settings(Struct, frozen=True, kw_only=True):
    """None leaves the choice to the worker, which knows the device."""

    # fmt: off
    model: Annotated[str, Flag("Model", "MODEL",
        "A name on the hub, a folder, a GGUF file, or REPO:Q4_K_M. It may also stand alone.")]
    revision: Annotated[str | None, Flag("Model", "NAME",
        "A branch, tag or commit on the hub.")] = None
    download_dir: Annotated[str | None, Flag("Model", "FOLDER",
        "Where downloads go. Default: the hub client's cache.")] = None
    dtype: Annotated[_DtypeName, Flag("Model", "NAME",
        "What the model computes in. On a GPU, auto runs float32 weights in 16 bits.")] = "auto"
    load_format: Annotated[_LoadFormat, Flag("Model", "NAME",
        "Which weights to read. dummy is random ones.")] = "auto"
    config_format: Annotated[_Format, Flag("Model", "NAME",
        "hf is config.json, and mistral is params.json.")] = "auto"
    hf_config_path: Annotated[str | None, Flag("Model", "MODEL",
        "Take config.json from this one.")] = None
    hf_overrides: Annotated[dict[str, Any], Flag("Model", "JSON",
        "Values that win over config.json's, such as rope_parameters for YaRN.")] = {}
    model_impl: Annotated[Literal["auto", "vllm", "transformers"], Flag("Model", "NAME",
        "Whose layers run. vllm means Inspan's own.")] = "auto"
    runner: Annotated[Literal["auto", "generate", "pooling"], Flag("Model", "NAME",
        "pooling serves embeddings or scores, and generate text. auto follows the "
        "checkpoint.")] = "auto"
    convert: Annotated[Literal["auto", "none", "embed", "classify"], Flag("Model", "NAME",
        "As --runner pooling, but the start fails if the checkpoint is for the other "
        "task.")] = "auto"
    task: Annotated[Literal["auto", "generate", "embed", "classify", "score"], Flag("Model", "NAME",
        "The older name of those two.")] = "auto"
    pooler_config: Annotated[dict[str, Any], Flag("Model", "JSON",
        "pooling_type (CLS, MEAN or LAST) and use_activation, which win over the "
        "checkpoint's.")] = {}
    trust_remote_code: Annotated[bool, Flag("Model", "",
        "Let transformers run code from the model's repository. Built-in families run "
        "none.")] = False
    max_model_len: Annotated[Count | None, Flag("Model", "TOKENS",
        "The most for a prompt and its output. Default (also auto or -1): the model's, or as much "
        "as fits.")] = None
    tokenizer: Annotated[str | None, Flag("Model", "MODEL",
        "Take the tokenizer and chat template from this one.")] = None
    tokenizer_revision: Annotated[str | None, Flag("Model", "NAME",
        "The tokenizer's branch, tag or commit.")] = None
    tokenizer_mode: Annotated[_Format, Flag("Model", "NAME",
        "hf is tokenizer.json, and mistral is tekken.json.")] = "auto"
    skip_tokenizer_init: Annotated[bool, Flag("Model", "", "Take and give token ids only.")] = False
    generation_config: Annotated[str, Flag("Model", "SOURCE",
        "Where sampling defaults come from: auto (the model's), vllm (none), or a folder with a "
        "generation_config.json.")] = "auto"
    override_generation_config: Annotated[dict[str, Any] | None, Flag("Model", "JSON",
        "Sampling defaults that win over those.")] = None

    quantization: Annotated[Quantization | None, Flag("Quantisation", "NAME",
        "fp8 quantises a 16-bit checkpoint as it loads. The others must match the checkpoint, "
        "which is the default.", "-q")] = None
    kv_cache_dtype: Annotated[KvCacheDtype, Flag("Quantisation", "NAME",
        "auto is the model's dtype.")] = "auto"

    limit_mm_per_prompt: Annotated[_MediaLimits | None, Flag("Images", "JSON",
        f'The most images in a prompt, as {{"image": 2}} or image=2. Default: {DEFAULT_MAX_IMAGES}.'
    )] = None
    language_model_only: Annotated[bool, Flag("Images", "",
        "Take no images, and do not load the vision tower.")] = False
    mm_processor_kwargs: Annotated[dict[str, Any], Flag("Images", "JSON",
        "Values that win over the model's preprocessor_config.json, such as max_pixels.")] = {}
    allowed_media_domains: Annotated[tuple[str, ...], Flag("Images", "HOST...",
        "Fetch images from these hosts. Default: none, so only data URLs work.")] = ()

    enable_lora: Annotated[bool, Flag("LoRA", "", "Make room for LoRA adapters.")] = False
    lora_modules: Annotated[tuple[str | dict[str, Any], ...], Flag("LoRA", "NAME=FOLDER...",
        "Adapters to serve, each as a model of that name. A name on the hub can stand for the "
        "folder. It implies --enable-lora.")] = ()
    max_loras: Annotated[Annotated[int, Meta(ge=1, le=1024)] | None, Flag("LoRA", "N",
        f"Adapters that run at once. Others wait their turn. Default: {DEFAULT_LORAS}.")] = None
    max_lora_rank: Annotated[Annotated[int, Meta(ge=1, le=MOST_LORA_RANK)] | None, Flag("LoRA", "N",
        f"Default: {DEFAULT_LORA_RANK}, or the highest among --lora-modules.")] = None
    lora_target_modules: Annotated[tuple[str, ...], Flag("LoRA", "MODULE...",
        "Make room only for these, such as q_proj v_proj, and refuse adapters that change "
        "others.")] = ()

    chat_template: Annotated[str | None, Flag("Chat", "FILE",
        "A Jinja template, or its text, in place of the model's.")] = None

    request_limits: Annotated[Limits, Flag("Limits", "JSON",
        'Limits on the size of one request, such as {"body_bytes": 134217728}. docs/limits.md '
        "lists them.")] = Limits()
    max_logprobs: Annotated[int, Meta(ge=-1, lt=2**31), Flag("Limits", "N",
        "The most alternatives that a request may ask for with each token, or -1 for any "
        "number.")] = 20

    max_num_seqs: Annotated[int, Meta(ge=1, le=16384), Flag("Engine", "N",
        "Sequences that run at once.")] = 256
    max_num_batched_tokens: Annotated[Count | None, Flag("Engine", "TOKENS",
        "The most in one step. Default: chosen for the device.")] = None
    block_size: Annotated[Literal[1, 2, 4, 8, 16, 32, 64, 128, 256], Flag("Engine", "TOKENS",
        "A cache page.")] = 16
    num_gpu_blocks_override: Annotated[Count | None, Flag("Engine", "N",
        "Pages in the cache. Default: as many as fit.")] = None
    kv_cache_memory_bytes: Annotated[_Bytes | None, Flag("Engine", "BYTES",
        "The cache of each rank, such as 8G, whatever --gpu-memory-utilization would leave. "
        "Default: what it leaves.")] = None
    gpu_memory_utilization: Annotated[_Share | None, Flag("Engine", "SHARE",
        "The share of the device's memory to take, for all the models together. "
        f"Default: {DEFAULT_GPU_SHARE} on a GPU.")] = None
    cpu_offload_gb: Annotated[_Gibibytes | None, Flag("Engine", "GIB",
        "Keep so much of each GPU's weights off it, in host memory. Default: what does not "
        "fit.")] = None
    enable_prefix_caching: Annotated[bool, Flag("Engine", "",
        "Reuse what earlier prompts computed.")] = True
    scheduling_policy: Annotated[Literal["priority", "fcfs"], Flag("Engine", "NAME",
        "A lower `priority` runs first, and then an earlier request. fcfs refuses a request that "
        "has one.")] = "priority"
    enforce_eager: Annotated[bool, Flag("Engine", "", "Capture no graphs.")] = False
    seed: Annotated[_Seed | None, Flag("Engine", "N",
        "Seeds the requests that bring no seed. Default: random.")] = None

    kv_offloading_size: Annotated[Annotated[float, Meta(ge=0, le=2**20)] | None, Flag(
        "Cache tiers", "GIB", "The most host memory for the pages that a replica evicts, or 0 for "
        "none. Default: a quarter of what is free, for all models and replicas together.")] = None
    kv_disk_dir: Annotated[Annotated[str, Meta(min_length=1)] | None, Flag("Cache tiers", "FOLDER",
        "Keep pages here too, where they survive a restart. They hold what prompts said.")] = None
    kv_disk_size: Annotated[Annotated[float, Meta(gt=0, le=2**30)] | None, Flag("Cache tiers",
        "GIB", f"The most for all of that folder. Default: {DEFAULT_DISK_GIB}.")] = None

    speculation: Annotated[bool, Flag("Speculation", "",
        "Check several guessed tokens in a step. The text stays the same.")] = True
    speculative_config: Annotated[SpeculativeConfig | None, Flag("Speculation", "JSON",
        "Where the guesses come from, and how many. docs/speculation.md lists the keys. Default: "
        "the model's MTP head, and lookups.", "-sc")] = None

    tensor_parallel_size: Annotated[_Ranks, Flag("Ranks", "N",
        "Ranks that split each layer.", "-tp")] = 1
    pipeline_parallel_size: Annotated[_Ranks, Flag("Ranks", "N",
        "Stages that split the layers.", "-pp")] = 1
    data_parallel_size: Annotated[_Ranks, Flag("Ranks", "N", "Replicas of the model.", "-dp")] = 1
    enable_expert_parallel: Annotated[bool, Flag("Ranks", "",
        "Give each tensor rank whole experts, if there are as many experts as "
        "ranks.", "-ep")] = False
    device_ids: Annotated[tuple[_DeviceId, ...] | None, Flag("Ranks", "0,1,…",
        "The GPU of each rank.")] = None
    cpu_stages: Annotated[int, Meta(ge=0, le=256), Flag("Ranks", "N",
        "Run the first N pipeline stages on CPUs, and the rest on GPUs.")] = 0
    tensor_split: Annotated[tuple[_Portion, ...] | None, Flag("Ranks", "3,1,…",
        "Each rank's share of the model. Default: by their free memory and speed.")] = None
    distributed_executor_backend: Annotated[Literal["mp", "uni", "ray"], Flag("Ranks", "NAME",
        "ray starts the ranks on a cluster.")] = "mp"
    transport: Annotated[_Transport, Flag("Ranks", "NAME", "What joins the ranks.")] = "auto"
    disable_custom_all_reduce: Annotated[bool, Flag("Ranks", "",
        "Do not use Inspan's all-reduce kernel.")] = False

    keeper: Annotated[bool, Flag("Recovery", "",
        "Hold the weights and the cache in a process that outlives the workers.")] = True
    spare_worker: Annotated[bool, Flag("Recovery", "",
        "With a keeper, and where there is room, have a second worker ready to take over.")] = True
    stall_timeout: Annotated[_Seconds | None, Flag("Recovery", "SECONDS",
        "Restart workers whose step makes no progress for this long. Default: "
        f"{DEFAULT_STALL_SECONDS:g}, or less where measured steps show a stall sooner.")] = None
    max_restarts: Annotated[int, Meta(ge=0, lt=2**31), Flag("Recovery", "N",
        "Give up after this many with no request ended between them.")] = 8
    # fmt: on

    @property
    def replica_size(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def cpu_ranks(self) -> int:
        """A replica's first, which --cpu-stages keeps off the GPUs."""
        return self.cpu_stages * self.tensor_parallel_size

    @property
    def gpu_count(self) -> int:
        """That all the replicas take, where there are any."""
        return (self.replica_size - self.cpu_ranks) * self.data_parallel_size

    @property
    def stall_seconds(self) -> float:
        return self.stall_timeout or DEFAULT_STALL_SECONDS

    @property
    def max_images(self) -> int:
        """In one prompt. With 0, a model's vision tower is not loaded."""
        limits = self.limit_mm_per_prompt or {}
        return 0 if self.language_model_only else limits.get("image", DEFAULT_MAX_IMAGES)


def checked_settings(values: dict[str, Any], other_names: Iterable[str] = ()) -> Settings:
    """`other_names` are those that the caller has already taken out, for explaining a typo."""
    known = Settings.__struct_fields__
    for name in values:
        if name not in known:
            nearest = difflib.get_close_matches(name, [*known, *other_names], n=1)
            raise bad_setting(
                f"There is no setting called {name!r}.",
                f"Did you mean {nearest[0]}?" if nearest else f"Use any of: {', '.join(known)}.",
            )
    settings = Settings(**checked_fields(Settings, values))
    check_layout(settings)
    _check_tiers(settings)
    if settings.kv_cache_memory_bytes and settings.num_gpu_blocks_override:
        seen = "--kv-cache-memory-bytes and --num-gpu-blocks-override both size the cache."
        raise bad_setting(seen, "Leave one out.")
    return settings


def _check_tiers(settings: Settings) -> None:
    if settings.kv_disk_size and not settings.kv_disk_dir:
        raise bad_setting("--kv-disk-size has no folder to bound.", "Add --kv-disk-dir.")
    if settings.kv_disk_dir and settings.kv_offloading_size == 0:
        seen = "Pages reach --kv-disk-dir through host memory, and --kv-offloading-size is 0."
        raise bad_setting(seen, "Raise it, or leave it out.")
    if (settings.kv_disk_dir or settings.kv_offloading_size) and not settings.enable_prefix_caching:
        seen = "--kv-offloading-size and --kv-disk-dir keep prefixes, and prefix caching is off."
        raise bad_setting(seen, "Leave them out, or leave out --no-enable-prefix-caching.")


def require_disk_folder(settings: Settings) -> None:
    """A full disk is no error, since it costs only misses."""
    if folder := os.path.expanduser(settings.kv_disk_dir or ""):
        try:
            os.makedirs(folder, 0o700, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                seen = f"--kv-disk-dir {folder} cannot be written: {error.strerror}."
                raise bad_setting(seen, "Name a folder of your own.") from None


def check_layout(settings: Settings) -> None:
    if settings.cpu_stages > (stages := settings.pipeline_parallel_size):
        raise bad_setting(
            f"--cpu-stages is {settings.cpu_stages}, and --pipeline-parallel-size is {stages}.",
            "That counts the stages on CPUs too, so raise it.",
        )
    if settings.device_ids is not None and not settings.gpu_count:
        raise bad_setting(
            "--device-ids names GPUs, and --cpu-stages leaves no stage for them.",
            "Raise --pipeline-parallel-size, or leave one of the two out.",
        )
    if settings.device_ids is not None and len(settings.device_ids) < settings.gpu_count:
        raise bad_setting(
            f"There are {settings.gpu_count} ranks{' on GPUs' * bool(settings.cpu_stages)}, "
            f"and --device-ids names {len(settings.device_ids)}.",
            "Name a GPU for each rank.",
        )
    if (split := settings.tensor_split) is not None and len(split) != settings.replica_size:
        raise bad_setting(
            f"--tensor-split has {len(split)} shares, and -tp {settings.tensor_parallel_size} "
            f"with -pp {stages} needs {settings.replica_size}.",
            "Give one for each rank, as in `-tp 2 --tensor-split 3,1`.",
        )
    if settings.distributed_executor_backend == "uni" and settings.replica_size > 1:
        raise bad_setting(
            f"--distributed-executor-backend uni runs one rank, not {settings.replica_size}.",
            "Leave it out, or use mp or ray.",
        )
