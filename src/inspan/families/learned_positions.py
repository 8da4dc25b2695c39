"""What GPT-2 and OPT share: a table of positions, layer norms, biases, and no gate."""

from inspan.checkpoint.config import Config, Size
from inspan.checkpoint.files import damaged
from inspan.core.model.spec import AttentionSpec, LayerSpec, ModelSpec, PlainMlpSpec
from inspan.families.common import check_head_size, read_activation, read_dtype


def decoder_with_learned_positions(
    config: Config, *, width: int, norm_eps: float, first_position: int
) -> ModelSpec:
    hidden_size, heads = config.get("hidden_size", Size), config.get("num_attention_heads", Size)
    if hidden_size % heads:
        raise damaged(config.path, f"shares {hidden_size} values unevenly among {heads} heads")
    check_head_size(hidden_size // heads)
    layer = LayerSpec(
        AttentionSpec(heads, heads, hidden_size // heads, None, qkv_bias=True, output_bias=True),
        PlainMlpSpec(width, True, read_activation(config, "activation_function")),
    )
    return ModelSpec(
        family=config.get("model_type", str),
        vocab_size=config.get("vocab_size", Size),
        hidden_size=hidden_size,
        layers=(layer,) * config.get("num_hidden_layers", Size),
        norm_eps=norm_eps,
        tied_embeddings=config.get("tie_word_embeddings", bool, True),
        max_length=config.get("max_position_embeddings", Size),
        dtype=read_dtype(config),
        norm="layer",
        first_learned_position=first_position,
    )
