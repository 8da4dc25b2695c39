"""An mmproj file: the vision tower that llama.cpp keeps apart from its model."""

import contextlib
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from inspan.checkpoint.config import Config, Positive, Size
from inspan.checkpoint.files import damaged, unsupported_in
from inspan.checkpoint.gguf.header import Header, read_header, title
from inspan.checkpoint.gguf.projectors import PROJECTORS, Projector
from inspan.checkpoint.gguf.sets import towers_near
from inspan.checkpoint.tensors import StoredTensor, Tensors
from inspan.core.errors import InspanError

_NAME = re.compile(
    r"(?:v\.(?P<list>blk|deepstack)\.(?P<layer>\d{1,9})\.)?(?P<part>.*?)"
    r"(?P<ending>\.(?:weight|bias|(?:in|out)put_(?:min|max)))?",
    re.DOTALL,
)
_PATCHES, _SECOND_FRAME = "v.patch_embd.weight", "v.patch_embd.weight.1"
_UNUSED = ("v.token_embd.img_break", "a.", "mm.a.")  # a copy of the model's, and audio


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
        get, projector, tensors = self._get, self._projector, self.header.tensors
        edge, patch = get("image_size", Size), get("patch_size", Size)
        layers, heads = get("block_count", Size), get("attention.head_count", Size)
        uses_silu = self.header.metadata.get("clip.use_silu", bool, False)
        hidden_size, eps = (
            get("embedding_length", Size),
            get("attention.layer_norm_epsilon", Positive),
        )
        merge = get("spatial_merge_size", Size, 2)
        scale = get("projector.scale_factor", Size, projector.scale_factor)
        positions = tensors.get("v.position_embd.weight")
        tower = {  # in every family's spelling
            "hidden_size": hidden_size,
            "intermediate_size": get("feed_forward_length", Size),
            **dict.fromkeys(["num_hidden_layers", "depth"], layers),
            **dict.fromkeys(["num_attention_heads", "num_heads", "num_key_value_heads"], heads),
            **dict.fromkeys(["layer_norm_eps", "rms_norm_eps"], eps),
            "head_dim": hidden_size // heads,
            "hidden_act": "silu" if uses_silu else projector.activation,
            "image_size": edge,
            "patch_size": patch,
            "num_position_embeddings": (edge // patch) ** 2,
            "spatial_merge_size": merge,
            "deepstack_visual_indexes": self._feeding_layers,
            "position_embedding_size": positions and math.prod(positions.shape[1:-1]),
            "pooling_kernel_size": scale,
            "use_clipped_linears": "v.blk.0.attn_q.input_max" in tensors,
            "standardize": "v.std_bias" in tensors,
        }
        if self._kind == "pixtral" and text.get("model_type", str) == "llama":
            text = text.changed(model_type="mistral", sliding_window=None)
        values = {
            "model_type": projector.model_types[self.model.get("general.architecture", str)],
            "text_config": text.as_dict(),
            "vision_config": tower,
            "tie_word_embeddings": text.get("tie_word_embeddings", bool),
            **{key: self._token(spellings) for key, spellings in projector.tokens.items()},
            "mm_tokens_per_image": (edge // patch // scale) ** 2,
            "scale_factor": scale,
            "spatial_merge_size": merge,
            "multimodal_projector_bias": "mm.1.bias" in tensors,
        }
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
        stored = {
            name: t for name, t in self.header.tensors.items() if not name.startswith(_UNUSED)
        }
        if (second := stored.pop(_SECOND_FRAME, None)) and _PATCHES in stored:
            stored[_PATCHES] = _as_frames(stored[_PATCHES], second)
        names, converted = dict(self._projector.names), self._projector.converted
        if self._has_swapped_names():
            names |= {"ffn_up": names["ffn_down"], "ffn_down": names["ffn_up"]}
        head = self._get("embedding_length", Size) // self._get("attention.head_count", Size)
        mergers = {str(layer): str(index) for index, layer in enumerate(self._feeding_layers)}
        renamed = {}
        for name, tensor in stored.items():
            found = _NAME.fullmatch(name)
            assert found
            within, layer, part, ending = found.groups("")
            if part + ending not in names and part not in names:
                raise unsupported_in(self.path, f"the tensor {name[:80]!r}")
            own = names.get(part + ending) or names[part] + ending
            own = own.format(mergers.get(layer, layer) if within == "deepstack" else layer)
            renamed[f"vision.{own}"] = (
                converted[part](tensor, head) if part in converted else tensor
            )
        return renamed

    @property
    def _kind(self) -> str:
        """A file that has an audio tower too names each apart."""
        both = self.header.metadata.get("clip.projector_type", str, "")
        kind: str = self._get("projector_type", str, both)
        return kind

    @property
    def _projector(self) -> Projector:
        return PROJECTORS[self._kind]

    @property
    def _feeding_layers(self) -> list[int]:
        feeding = self._get("is_deepstack_layers", list[bool], [])
        return [layer for layer, feeds in enumerate(feeding) if feeds]

    def _get(self, key: str, value_type: Any, *default: Any) -> Any:
        return self.header.metadata.get(f"clip.vision.{key}", value_type, *default)

    def _belongs(self) -> bool:
        architecture = self.model.get("general.architecture", str)
        return (
            self._kind in PROJECTORS
            and architecture in self._projector.model_types
            and title(self.model) == title(self.header.metadata)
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
    architecture = model.get("general.architecture", str)
    return any(architecture in projector.model_types for projector in PROJECTORS.values())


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
