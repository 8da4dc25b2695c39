"""OPT, in every size but 350M, which puts its norms after the blocks."""

from inspan.checkpoint.config import Config, Size
from inspan.checkpoint.tensors import Tensors
from inspan.core.model.spec import ModelSpec
from inspan.families.common import Family, require, unsupported
from inspan.families.learned_positions import decoder_with_learned_positions

WEIGHT_NAMES = {
    "embedding": "decoder.embed_tokens",
    "positions": "decoder.embed_positions",
    "mixer_norm": "decoder.layers.{layer}.self_attn_layer_norm",
    "query": "decoder.layers.{layer}.self_attn.q_proj",
    "key": "decoder.layers.{layer}.self_attn.k_proj",
    "value": "decoder.layers.{layer}.self_attn.v_proj",
    "attention_output": "decoder.layers.{layer}.self_attn.out_proj",
    "feed_forward_norm": "decoder.layers.{layer}.final_layer_norm",
    "up": "decoder.layers.{layer}.fc1",
    "down": "decoder.layers.{layer}.fc2",
    "final_norm": "decoder.final_layer_norm",
    "head": "lm_head",
}


def read_spec(config: Config) -> ModelSpec:
    require(
        config,
        do_layer_norm_before=True,
        _remove_final_layer_norm=False,
        enable_bias=True,
        layer_norm_elementwise_affine=True,
    )
    hidden_size = config.get("hidden_size", Size)
    if config.get("word_embed_proj_dim", Size, hidden_size) != hidden_size:
        raise unsupported("embeddings of another width than the layers")
    config = config.with_defaults(max_position_embeddings=2048, activation_function="relu")
    width = config.get("ffn_dim", Size)
    return decoder_with_learned_positions(config, width=width, norm_eps=1e-5, first_position=2)


def arrange(tensors: Tensors) -> Tensors:
    return {name.removeprefix("model."): tensor for name, tensor in tensors.items()}


FAMILY = Family("opt", "OPTForCausalLM", read_spec, WEIGHT_NAMES, arrange)
