"""What the user asked of the engine. Names and meanings are vLLM's."""

import difflib
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import msgspec

from inspan.core.errors import bad_setting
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
DEFAULT_MAX_IMAGES = 64
_Count = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
_Ranks = Annotated[int, msgspec.Meta(ge=1, le=256)]
_MediaLimits = dict[Literal["image", "video", "audio"], Annotated[int, msgspec.Meta(ge=0)]]
Quantization = Literal["fp8", "awq", "gptq", "compressed-tensors", "mxfp4", "gguf"]
KvCacheDtype = Literal["auto", "fp8", "fp8_e4m3", "fp8_e5m2"]


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """None leaves the choice to the worker, which knows the device."""

    model: str
    revision: str | None = None
    download_dir: str | None = None
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    chat_template: str | None = None
    generation_config: str = "auto"
    override_generation_config: dict[str, Any] | None = None
    hf_config_path: str | None = None
    hf_overrides: dict[str, Any] = {}
    tokenizer_mode: Literal["auto", "hf", "mistral"] = "auto"
    config_format: Literal["auto", "hf", "mistral"] = "auto"
    load_format: Literal["auto", "safetensors", "pt", "mistral", "gguf", "dummy"] = "auto"
    model_impl: Literal["auto", "vllm", "transformers"] = "auto"
    trust_remote_code: bool = False
    quantization: Quantization | None = None
    kv_cache_dtype: KvCacheDtype = "auto"
    limit_mm_per_prompt: _MediaLimits | None = None
    language_model_only: bool = False
    mm_processor_kwargs: dict[str, Any] = {}
    allowed_media_domains: tuple[str, ...] = ()
    skip_tokenizer_init: bool = False
    dtype: Literal["auto", "half", "float16", "bfloat16", "float", "float32"] = "auto"
    max_model_len: _Count | None = None
    max_num_seqs: Annotated[int, msgspec.Meta(ge=1, le=16384)] = 256
    max_num_batched_tokens: _Count | None = None
    block_size: Literal[1, 2, 4, 8, 16, 32, 64, 128, 256] = 16
    num_gpu_blocks_override: _Count | None = None
    gpu_memory_utilization: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    enable_prefix_caching: bool = True
    scheduling_policy: Literal["priority", "fcfs"] = "priority"
    enforce_eager: bool = False
    seed: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)] | None = None
    tensor_parallel_size: _Ranks = 1
    pipeline_parallel_size: _Ranks = 1
    data_parallel_size: _Ranks = 1
    enable_expert_parallel: bool = False
    device_ids: tuple[Annotated[int, msgspec.Meta(ge=0, lt=1024)], ...] | None = None
    distributed_executor_backend: Literal["mp", "uni", "ray"] = "mp"
    transport: Literal["auto", "nccl", "gloo", "shm", "rdma", "tcp"] = "auto"
    disable_custom_all_reduce: bool = False
    stall_timeout: Annotated[float, msgspec.Meta(ge=1, le=86400)] = 25.0
    max_restarts: Annotated[int, msgspec.Meta(ge=0, lt=2**31)] = 8
    max_logprobs: Annotated[int, msgspec.Meta(ge=-1, lt=2**31)] = 20
    request_limits: Limits = Limits()

    @property
    def replica_size(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def max_images(self) -> int:
        """In one prompt. With 0, a model's vision tower is not loaded."""
        limits = self.limit_mm_per_prompt or {}
        return 0 if self.language_model_only else limits.get("image", DEFAULT_MAX_IMAGES)


def checked_settings(values: dict[str, Any], other_names: Iterable[str] = ()) -> Settings:
    """`other_names` are those that the caller has already taken out, for explaining a typo."""
    types = {field.name: field.type for field in msgspec.structs.fields(Settings)}
    checked = {}
    for name, value in values.items():
        if name not in types:
            nearest = difflib.get_close_matches(name, [*types, *other_names], n=1)
            raise bad_setting(
                f"There is no setting called {name!r}.",
                f"Did you mean {nearest[0]}?" if nearest else f"Use any of: {', '.join(types)}.",
            )
        try:
            checked[name] = msgspec.convert(value, types[name])
        except msgspec.ValidationError as error:
            schema = msgspec.json.schema(types[name])
            allowed = [v for form in schema.get("anyOf", [schema]) for v in form.get("enum", [])]
            raise bad_setting(
                f"--{name.replace('_', '-')} cannot be {value!r}.",
                f"Use one of: {', '.join(map(str, allowed))}." if allowed else f"{error}.",
            ) from None
    settings = Settings(**checked)
    check_layout(settings)
    return settings


def check_layout(settings: Settings) -> None:
    ranks = settings.replica_size * settings.data_parallel_size
    if settings.device_ids is not None and len(settings.device_ids) < ranks:
        raise bad_setting(
            f"There are {ranks} ranks, and --device-ids names {len(settings.device_ids)}.",
            "Name a GPU for each rank.",
        )
    if settings.distributed_executor_backend == "uni" and settings.replica_size > 1:
        raise bad_setting(
            f"--distributed-executor-backend uni runs one rank, not {settings.replica_size}.",
            "Leave it out, or use mp or ray.",
        )
