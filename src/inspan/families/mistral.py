"""Mistral: Llama, and in the first version a sliding window on every layer."""

from inspan.checkpoint.config import Config, Size
from inspan.core.model.spec import ModelSpec
from inspan.families.common import Family
from inspan.families.dense import LLAMA_WEIGHT_NAMES, dense_decoder


def read_spec(config: Config) -> ModelSpec:
    config = config.with_defaults(num_key_value_heads=8, sliding_window=4096)
    # transformers then takes it for Ministral. A list with any window layer is refused.
    is_listed = config.has("layer_types") and config.get("model_type", str) == "mistral"
    window = 0 if is_listed else config.get("sliding_window", Size, 0)
    return dense_decoder(config, default_length=131072, window=window)


FAMILY = Family("mistral", "MistralForCausalLM", read_spec, LLAMA_WEIGHT_NAMES)
