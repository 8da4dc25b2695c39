"""An mmproj file: the vision tower that llama.cpp keeps apart from its model."""

import contextlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from inspan.checkpoint.config import Config, Positive, Size
from inspan.checkpoint.files import damaged, unsupported_in
from inspan.checkpoint.gguf.header import Header, read_header
from inspan.checkpoint.gguf.sets import towers_near
from inspan.checkpoint.tensors import StoredTensor, Tensors
from inspan.core.errors import InspanError

_SIGLIP = {
    "v.patch_embd": "embeddings.patch_embedding",
    "v.position_embd": "embeddings.position_embedding",
    "v.post_ln": "post_layernorm",
    "ln1": "encoder.layers.{}.layer_norm1",
    "ln2": "encoder.layers.{}.layer_norm2",
    **{f"attn_{part}": f"encoder.layers.{{}}.self_attn.{part}_proj" for part in "qkv"},
    "attn_out": "encoder.layers.{}.self_attn.out_proj",
    "ffn_up": "encoder.layers.{}.mlp.fc1",
    "ffn_down": "encoder.layers.{}.mlp.fc2",
}
# By the file's projector type: each part's name in transformers' tower.
_NAMES = {
    "gemma3": _SIGLIP
    | {"mm.soft_emb_norm": "mm_soft_emb_norm", "mm.input_projection": "mm_input_projection"},
    "idefics3": _SIGLIP | {"mm.model.fc": "modality_projection.proj"},
    "pixtral": {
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
    },
    "qwen3vl_merger": {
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
    },
}
# The projector type and the text model's architecture -> the whole model's type.
_WHOLE_TYPES = {
    ("gemma3", "gemma3"): "gemma3",
    ("idefics3", "llama"): "idefics3",
    ("pixtral", "llama"): "mistral3",
    ("pixtral", "mistral3"): "mistral3",
    ("qwen3vl_merger", "qwen35"): "qwen3_5",
    ("qwen3vl_merger", "qwen35moe"): "qwen3_5_moe",
}
# Gemma's own image token has no row in the embedding, so the converter leaves it out.
_IMAGE_TOKENS = {
    "gemma3": ("<image_soft_token>", "[multimodal]"),
    "idefics3": ("<image>",),
    "pixtral": ("[IMG]",),
    "qwen3vl_merger": ("<|image_pad|>",),
}
_NAME = re.compile(r"(?:v\.blk\.(?P<layer>\d+)\.)?(?P<part>.+)\.(?P<kind>weight|bias)")
_PATCHES, _SECOND_FRAME = "v.patch_embd.weight", "v.patch_embd.weight.1"
_TEXT_COPY = "v.token_embd.img_break"


@dataclass(frozen=True)
class Tower:
    header: Header
    model: Config  # the text model's metadata

    @classmethod
    def beside(cls, model: Config) -> "Tower | None":
        """A folder may hold the files of many models, so its metadata must name this one."""
        for path in towers_near(model.path):
            with contextlib.suppress(InspanError):
                if (tower := cls(read_header(path), model))._belongs():
                    return tower
        return None

    @property
    def path(self) -> Path:
        return self.header.metadata.path

    def config(self, text: Config) -> Config:
        """The whole model's."""
        get, kind, tensors = self._get, self._kind, self.header.tensors
        edge, patch = get("image_size", Size), get("patch_size", Size)
        layers, heads = get("block_count", Size), get("attention.head_count", Size)
        gelu = "gelu" if kind == "pixtral" else "gelu_pytorch_tanh"
        merge = get("spatial_merge_size", Size, 2)
        scale = get("projector.scale_factor", Size, 4)
        feeding = get("is_deepstack_layers", list[bool], [])
        tower = {
            "hidden_size": get("embedding_length", Size),
            "intermediate_size": get("feed_forward_length", Size),
            **dict.fromkeys(["num_hidden_layers", "depth"], layers),
            **dict.fromkeys(["num_attention_heads", "num_heads"], heads),
            "hidden_act": "silu"
            if self.header.metadata.get("clip.use_silu", bool, False)
            else gelu,
            "layer_norm_eps": get("attention.layer_norm_epsilon", Positive),
            "image_size": edge,
            "patch_size": patch,
            "num_position_embeddings": (edge // patch) ** 2,
            "spatial_merge_size": merge,
            "deepstack_visual_indexes": [layer for layer, feeds in enumerate(feeding) if feeds],
        }
        if kind == "pixtral" and text.get("model_type", str) == "llama":
            text = text.changed(model_type="mistral", sliding_window=None)
        values = {
            "model_type": _WHOLE_TYPES[kind, self.model.get("general.architecture", str)],
            "text_config": text.as_dict(),
            "vision_config": tower,
            "tie_word_embeddings": text.get("tie_word_embeddings", bool),
            "image_token_id": self._token(_IMAGE_TOKENS[kind]),
            "scale_factor": scale,
            "spatial_merge_size": merge,
            "multimodal_projector_bias": "mm.1.bias" in tensors,
        }
        if kind == "gemma3":
            values["mm_tokens_per_image"] = (edge // patch // scale) ** 2
            values["boi_token_id"] = self._token(["<start_of_image>"])
            values["eoi_token_id"] = self._token(["<end_of_image>"])
        return Config(text.path, values)

    def image_config(self) -> Config:
        """As preprocessor_config.json."""
        get = self._get
        values = {key: get(key, list[float]) for key in ("image_mean", "image_std")}
        values |= {key: get(f"image_{key}", Size, None) for key in ("min_pixels", "max_pixels")}
        if self._kind == "idefics3":
            values["max_image_size"] = {"longest_edge": get("image_size", Size)}
            if longest := get("preproc_image_size", Size, None):
                values["size"] = {"longest_edge": longest}
        return Config(self.path, values)

    def tensors(self) -> Tensors:
        stored, names = dict(self.header.tensors), _NAMES[self._kind]
        stored.pop(_TEXT_COPY, None)
        if (second := stored.pop(_SECOND_FRAME, None)) and _PATCHES in stored:
            stored[_PATCHES] = _as_frames(stored[_PATCHES], second)
        if self._has_swapped_names():
            names = names | {"ffn_up": names["ffn_down"], "ffn_down": names["ffn_up"]}
        head = self._get("embedding_length", Size) // self._get("attention.head_count", Size)
        renamed = {}
        for name, tensor in stored.items():
            found = _NAME.fullmatch(name)
            if not found or (part := found["part"]) not in names:
                raise unsupported_in(self.path, f"the tensor {name[:80]!r}")
            if part == "mm.soft_emb_norm":
                tensor = replace(tensor, encoding="plus_one")
            elif part == "mm.input_projection":
                tensor = tensor.transposed()
            elif part in ("attn_q", "attn_k") and self._kind == "pixtral":
                tensor = replace(tensor, interleaved_head=head)
            renamed[f"vision.{names[part].format(found['layer'])}.{found['kind']}"] = tensor
        return renamed

    @property
    def _kind(self) -> str:
        kind: str = self.header.metadata.get("clip.projector_type", str)
        return kind

    def _get(self, key: str, value_type: Any, *default: Any) -> Any:
        return self.header.metadata.get(f"clip.vision.{key}", value_type, *default)

    def _belongs(self) -> bool:
        architecture = self.model.get("general.architecture", str)
        titles = {
            re.sub(r"[\W_]", "", metadata.get("general.name", str, "").lower())
            for metadata in (self.model, self.header.metadata)
        }
        return (
            (self._kind, architecture) in _WHOLE_TYPES
            and len(titles) == 1
            and self._get("projection_dim", Size)
            == self.model.get(f"{architecture}.embedding_length", Size)
            and (self._kind != "pixtral" or "mm.patch_merger.weight" in self.header.tensors)
        )

    def _has_swapped_names(self) -> bool:
        """Early converters called a feed-forward's first matrix `down`."""
        down = self.header.tensors.get("v.blk.0.ffn_down.weight")
        return down is not None and down.shape[0] != self._get("embedding_length", Size)

    def _token(self, spellings: Iterable[str]) -> int:
        tokens: list[str] = self.model.get("tokenizer.ggml.tokens", list[str], [])
        for spelling in spellings:
            if spelling in tokens:
                return tokens.index(spelling)
        problem = f"has no token {spelling}, which {self.path.name} needs"
        raise damaged(self.model.path, problem, "Move that file away to serve text alone.")


def can_have_tower(model: Config) -> bool:
    return model.get("general.architecture", str) in {text for _, text in _WHOLE_TYPES}


def _as_frames(first: StoredTensor, second: StoredTensor) -> StoredTensor:
    """The converter cuts a convolution over two frames in two."""
    if replace(second, offset=first.offset) != first or second.offset < first.offset:
        raise damaged(first.path, f"has a {_SECOND_FRAME} that does not follow its {_PATCHES}")
    return replace(
        first,
        shape=(*first.shape[:2], 2, *first.shape[2:]),
        size=2 * first.size,
        strides=(*first.steps[:2], second.offset - first.offset, *first.steps[2:]),
    )
