"""Each kind of vision tower that llama.cpp names and Inspan runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from inspan.checkpoint.tensors import StoredTensor

Converted = Callable[[StoredTensor, int], StoredTensor]  # given the size of a head


@dataclass(frozen=True)
class Projector:
    model_types: Mapping[str, str]  # of the whole model, by its text part's architecture
    names: Mapping[str, str]  # each part's, in transformers' tower
    tokens: Mapping[str, tuple[str, ...]]  # a config key, and the spellings that its token may have
    converted: Mapping[str, Converted] = field(
        default_factory=dict
    )  # marks what was done to a part
    activation: str = "gelu_pytorch_tanh"
    scale_factor: int = 4  # where the file has none


def _interleaved(tensor: StoredTensor, head_size: int) -> StoredTensor:
    return replace(tensor, interleaved_head=head_size)


def _colours_last(patches: StoredTensor, head_size: int) -> StoredTensor:
    def turned(sizes: tuple[int, ...]) -> tuple[int, ...]:
        return *sizes[:1], *sizes[2:], *sizes[1:2]

    return replace(patches, shape=turned(patches.shape), strides=turned(patches.steps))


_LAYER = "encoder.layers.{}"
_SIGLIP = {
    "v.patch_embd": "embeddings.patch_embedding",
    "v.position_embd": "embeddings.position_embedding",
    "v.post_ln": "post_layernorm",
    "ln1": f"{_LAYER}.layer_norm1",
    "ln2": f"{_LAYER}.layer_norm2",
    **{f"attn_{part}": f"{_LAYER}.self_attn.{part}_proj" for part in ("q", "k", "v", "out")},
    "ffn_up": f"{_LAYER}.mlp.fc1",
    "ffn_down": f"{_LAYER}.mlp.fc2",
}
_GEMMA3 = _SIGLIP | {
    "mm.soft_emb_norm": "mm_soft_emb_norm",
    "mm.input_projection": "mm_input_projection",
}
_GEMMA4_PRODUCTS = {
    **{f"attn_{part}": f"{_LAYER}.self_attn.{part[0]}_proj" for part in ("q", "k", "v", "out")},
    **{f"ffn_{part}": f"{_LAYER}.mlp.{part}_proj" for part in ("gate", "up", "down")},
}
_GEMMA4 = {
    **_GEMMA4_PRODUCTS,
    **{f"{part}.weight": f"{name}.linear.weight" for part, name in _GEMMA4_PRODUCTS.items()},
    **{f"attn_{part}_norm": f"{_LAYER}.self_attn.{part}_norm" for part in "qk"},
    "ln1": f"{_LAYER}.input_layernorm",
    "attn_post_norm": f"{_LAYER}.post_attention_layernorm",
    "ln2": f"{_LAYER}.pre_feedforward_layernorm",
    "ffn_post_norm": f"{_LAYER}.post_feedforward_layernorm",
    "v.patch_embd": "patch_embedder.input_proj",
    "v.position_embd.weight": "patch_embedder.position_embedding_table",
    "v.std_bias": "std_bias",
    "v.std_scale": "std_scale",
    "mm.input_projection": "embedding_projection",
}
_PIXTRAL = {
    "v.patch_embd": "patch_conv",
    "v.pre_ln": "ln_pre",
    "ln1": "transformer.layers.{}.attention_norm",
    "ln2": "transformer.layers.{}.ffn_norm",
    **{f"attn_{part}": f"transformer.layers.{{}}.attention.{part}_proj" for part in "qkv"},
    "attn_out": "transformer.layers.{}.attention.o_proj",
    **{
        f"ffn_{part}": f"transformer.layers.{{}}.feed_forward.{part}_proj"
        for part in ("gate", "up", "down")
    },
    "mm.input_norm": "norm",
    "mm.patch_merger": "patch_merger.merging_layer",
    "mm.1": "linear_1",
    "mm.2": "linear_2",
}
_QWEN = {
    "v.patch_embd": "patch_embed.proj",
    "v.position_embd": "pos_embed",
    "v.post_ln": "merger.norm",
    "ln1": "blocks.{}.norm1",
    "ln2": "blocks.{}.norm2",
    "attn_qkv": "blocks.{}.attn.qkv",
    "attn_out": "blocks.{}.attn.proj",
    "ffn_up": "blocks.{}.mlp.linear_fc1",
    "ffn_down": "blocks.{}.mlp.linear_fc2",
    "mm.0": "merger.linear_fc1",
    "mm.2": "merger.linear_fc2",
    "norm": "deepstack_merger_list.{}.norm",
    "fc1": "deepstack_merger_list.{}.linear_fc1",
    "fc2": "deepstack_merger_list.{}.linear_fc2",
}
PROJECTORS = {
    "gemma3": Projector(
        {"gemma3": "gemma3"},
        _GEMMA3,
        {  # its own image token has no row in the embedding, so the converter leaves it out
            "image_token_id": ("<image_soft_token>", "[multimodal]"),
            "boi_token_id": ("<start_of_image>",),
            "eoi_token_id": ("<end_of_image>",),
        },
        {
            "mm.soft_emb_norm": lambda tensor, _: replace(tensor, encoding="plus_one"),
            "mm.input_projection": lambda tensor, _: tensor.transposed(),
        },
    ),
    "gemma4v": Projector(
        {"gemma4": "gemma4"},
        _GEMMA4,
        {
            "image_token_id": ("<|image|>",),
            "boi_token_id": ("<|image>",),
            "eoi_token_id": ("<image|>",),
        },
        {"v.patch_embd": _colours_last},
        scale_factor=3,
    ),
    "idefics3": Projector(
        {"llama": "idefics3"},
        _SIGLIP | {"mm.model.fc": "modality_projection.proj"},
        {"image_token_id": ("<image>",)},
    ),
    "pixtral": Projector(
        {"llama": "mistral3", "mistral3": "mistral3"},
        _PIXTRAL,
        {"image_token_id": ("[IMG]",)},
        {"attn_q": _interleaved, "attn_k": _interleaved},
        activation="gelu",
    ),
    "qwen3vl_merger": Projector(
        {
            "qwen3vl": "qwen3_vl",
            "qwen3vlmoe": "qwen3_vl_moe",
            "qwen35": "qwen3_5",
            "qwen35moe": "qwen3_5_moe",
            "qwen4exp": "qwen4_exp",
        },
        _QWEN,
        {"image_token_id": ("<|image_pad|>",)},
    ),
}
