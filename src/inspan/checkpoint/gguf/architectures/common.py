"""What an architecture is, and the names and readers that several of them use."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from inspan.checkpoint.config import Config, Size
from inspan.checkpoint.files import damaged
from inspan.checkpoint.gguf.header import Header
from inspan.checkpoint.tensors import StoredTensor, Tensors

Values = dict[str, Any]  # of config.json
PRODUCTS = ("gate", "up", "down")
EXPERTS = {
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{part}_exps": f"mlp.experts.{{expert}}.{part}_proj" for part in PRODUCTS},
}


@dataclass(frozen=True)
class Keys:
    """Calling it reads a key that starts with the architecture's name."""

    header: Header
    architecture: str

    def __call__(self, key: str, value_type: Any, *default: Any) -> Any:
        return self.header.metadata.get(f"{self.architecture}.{key}", value_type, *default)

    @property
    def layers(self) -> int:
        """Without those of an MTP head, which come last."""
        count: int = self("block_count", Size) - self("nextn_predict_layers", int, 0)
        return count

    def by_layer(self, key: str) -> list[int]:
        """A file has one number for all layers, or a list."""
        found = self(key, int | list[int])
        listed: list[int] = [found] * self.layers if isinstance(found, int) else found
        if len(listed) < self.layers:
            problem = f"has {len(listed)} of {key} for {self.layers} layers"
            raise damaged(self.header.metadata.path, problem)
        return listed[: self.layers]

    def longs(self, key: str) -> StoredTensor:
        """A list of 64-bit integers, as a tensor that lies in the header."""
        if not (stored := self.header.longs.get(f"{self.architecture}.{key}")):
            raise damaged(self.header.metadata.path, f"has no 64-bit integers for {key}")
        return stored

    def has_tensor(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.header.tensors)


def attention_rows(part: str, is_recurrent: bool, config: Config) -> dict[str, int]:
    if part != "attn_qkv":
        return {}
    size = config.get("head_dim", Size)
    keys = config.get("num_key_value_heads", Size) * size
    return {
        "attn_q": config.get("num_attention_heads", Size) * size,
        "attn_k": keys,
        "attn_v": keys,
    }


@dataclass(frozen=True)
class Architecture:
    """How its files differ from a plain Llama's, on the way back to transformers' checkpoint.

    A table of names gives a part's module, or for a part with its ending the whole name.
    """

    model_type: str
    names: Mapping[str, str] = field(default_factory=dict)  # inside a layer
    config: Callable[[Keys, Values], Values] = lambda keys, common: {}
    # A part's tensor, marked with what the converter did to it.
    converted: Callable[[str, StoredTensor, Config], StoredTensor] = lambda _, tensor, __: tensor
    outer_names: Mapping[str, str] = field(default_factory=dict)
    mtp_names: Mapping[str, str] = field(default_factory=dict)  # without these, no head is read
    fused_rows: Callable[[str, bool, Config], dict[str, int]] = attention_rows
    # For what no table of names can say, once all tensors have theirs.
    rearranged: Callable[[Tensors, Keys], Tensors] = lambda tensors, _: tensors
    first_norm: str = "attn_norm"  # which every layer has


def interleaved_queries_and_keys(part: str, tensor: StoredTensor, config: Config) -> StoredTensor:
    turns = part in ("attn_q", "attn_k")
    return replace(tensor, interleaved_head=config.get("head_dim", Size)) if turns else tensor


def norms_plus_one(part: str, tensor: StoredTensor, config: Config) -> StoredTensor:
    return replace(tensor, encoding="plus_one") if part.endswith("norm") else tensor


def with_axes(keys: Keys, common: Values) -> Values:
    axes = {"mrope_section": keys("rope.dimension_sections", list[int])[:3]}
    return {"rope_parameters": common["rope_parameters"] | axes}


def windows(keys: Keys, period: int) -> Values:
    """The pattern is how often a full layer comes, or whether each layer slides."""
    pattern = keys("attention.sliding_window_pattern", Size | list[bool], period)
    if isinstance(pattern, int):
        pattern = [(index + 1) % pattern > 0 for index in range(keys.layers)]
    return {
        "sliding_window": keys("attention.sliding_window", Size, None),
        "layer_types": layer_types(pattern, "sliding_attention"),
    }


def layer_types(pattern: list[bool], other: str) -> list[str]:
    return [other if is_other else "full_attention" for is_other in pattern]
