"""GPT-2, whose matrices are stored transposed, with queries, keys and values in one."""

from inspan.checkpoint.config import Config, Positive, Size
from inspan.checkpoint.tensors import Tensors
from inspan.core.model.spec import ModelSpec
from inspan.families.common import Family, require
from inspan.families.learned_positions import decoder_with_learned_positions

WEIGHT_NAMES = {
    "embedding": "wte",
    "positions": "wpe",
    "mixer_norm": "h.{layer}.ln_1",
    "query": "h.{layer}.attn.c_attn[0]",
    "key": "h.{layer}.attn.c_attn[1]",
    "value": "h.{layer}.attn.c_attn[2]",
    "attention_output": "h.{layer}.attn.c_proj",
    "feed_forward_norm": "h.{layer}.ln_2",
    "up": "h.{layer}.mlp.c_fc",
    "down": "h.{layer}.mlp.c_proj",
    "final_norm": "ln_f",
    "head": "lm_head",
}


def read_spec(config: Config) -> ModelSpec:
    require(
        config,
        scale_attn_weights=True,
        scale_attn_by_inverse_layer_idx=False,
        add_cross_attention=False,
    )
    config = config.with_defaults(
        hidden_size=config.get("n_embd", Size, 768),
        num_attention_heads=config.get("n_head", Size, 12),
        num_hidden_layers=config.get("n_layer", Size, 12),
        max_position_embeddings=config.get("n_positions", Size, 1024),
        vocab_size=50257,
        activation_function="gelu_new",
    )
    return decoder_with_learned_positions(
        config,
        width=config.get("n_inner", Size, 4 * config.get("hidden_size", Size)),
        norm_eps=config.get("layer_norm_epsilon", Positive, 1e-5),
        first_position=0,
    )


def arrange(tensors: Tensors) -> Tensors:
    arranged = {}
    for stored_name, stored in tensors.items():
        name = stored_name.removeprefix("transformer.")
        tensor = stored.transposed() if ".c_" in name else stored
        if ".c_attn." in name and tensor.shape:
            for index, third in enumerate(tensor.split(3)):
                arranged[name.replace("c_attn", f"c_attn[{index}]")] = third
        elif not name.endswith((".attn.bias", ".attn.masked_bias")):  # the causal mask
            arranged[name] = tensor
    return arranged


FAMILY = Family("gpt2", "GPT2LMHeadModel", read_spec, WEIGHT_NAMES, arrange)
