"""Values of honoured flags that pick one of vLLM's implementations, where Inspan has just one."""

from typing import NamedTuple


class Synonyms(NamedTuple):
    setting: str
    values: tuple[str, ...]
    meaning: str | None
    reason: str

    @property
    def flag(self) -> str:
        return f"--{self.setting.replace('_', '-')}"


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
    Synonyms("quantization", ("moe_wna16", "None", "none"), None, "The checkpoint names its own."),
    Synonyms("kv_cache_dtype", ("float16", "bfloat16"), "auto", "The cache has the model's dtype."),
]
