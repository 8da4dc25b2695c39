"""Gemma 4's assistant, a drafter whose layers all borrow the caches of its target."""

from msgspec.structs import replace

from inspan.checkpoint.config import Config, Size
from inspan.checkpoint.tensors import Tensors
from inspan.core.model.spec import AttentionSpec, BorrowedAttentionSpec, ModelSpec
from inspan.core.model.speculation import Assistant
from inspan.families import gemma4
from inspan.families.drafters import misfit

_OWN_NAMES = {"assistant_input": "pre_projection", "assistant_output": "post_projection"}
WEIGHT_NAMES = gemma4.WEIGHT_NAMES | _OWN_NAMES


def can_assist(target: ModelSpec) -> bool:
    return target.family.startswith("gemma4")


def read_assistant(config: Config, folder: str, target: ModelSpec) -> Assistant:
    if not can_assist(target):
        raise misfit("it is an assistant of Gemma 4")
    if (width := config.get("backbone_hidden_size", Size)) != target.hidden_size:
        raise misfit(f"it reads a hidden size of {width}, and the model's is {target.hidden_size}")
    text = Config(config.path, config.get("text_config", dict))
    spec = gemma4.read_spec(
        text.changed(
            model_type="gemma4_text",
            num_kv_shared_layers=0,
            hidden_size_per_layer_input=0,
            tie_word_embeddings=config.get("tie_word_embeddings", bool, True),
        )
    )
    if spec.vocab_size != target.vocab_size:
        raise misfit(f"it has {spec.vocab_size:,} tokens, and the model {target.vocab_size:,}")
    lenders = {
        bool(layer.mixer.window): (index, layer.mixer)
        for index, layer in enumerate(target.layers)
        if isinstance(layer.mixer, AttentionSpec)
    }
    layers = []
    for index, layer in enumerate(spec.layers):
        own = layer.mixer
        assert isinstance(own, AttentionSpec)
        lender, theirs = lenders.get(bool(own.window), (0, None))
        if not theirs or theirs.head_size != own.head_size or own.heads % theirs.kv_heads:
            raise misfit(f"the model has no cache that its layer {index} could read")
        own = replace(own, kv_heads=theirs.kv_heads, window=theirs.window)
        layers.append(replace(layer, mixer=BorrowedAttentionSpec(lender, own)))
    return Assistant(folder, replace(spec, layers=tuple(layers)))


def arrange(tensors: Tensors) -> Tensors:
    """Without the centroids, which only choose the rows of the head that are worth scoring."""
    return {
        name + ".weight" * name.endswith(".layer_scalar"): tensor
        for name, tensor in tensors.items()
        if not name.startswith("masked_embedding.")
    }
