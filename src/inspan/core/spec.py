"""A model's structure, apart from any checkpoint format or weight names."""

from typing import Literal

import msgspec

from inspan.core.settings import Dtype


class RopeSpec(msgspec.Struct, frozen=True):
    theta: float
    scaling: Literal["default", "linear", "llama3", "yarn"] = "default"
    factor: float = 1.0
    original_length: int = 0
    # Frequencies that turn fewer times than `slow_turns` over the original length are stretched
    # in full, those that turn more often than `fast_turns` not at all.
    slow_turns: float = 0.0
    fast_turns: float = 0.0
    round_ramp: bool = True
    amplitude: float = 1.0


class AttentionSpec(msgspec.Struct, frozen=True):
    heads: int
    kv_heads: int
    head_size: int
    rope: RopeSpec
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False


class GatedMlpSpec(msgspec.Struct, frozen=True, tag=True):
    width: int
    bias: bool = False


class ExpertsSpec(msgspec.Struct, frozen=True, tag=True):
    """A softmax over `count` gated feed-forwards picks the `active` likeliest for each token."""

    count: int
    active: int
    width: int
    renormalise: bool


class LayerSpec(msgspec.Struct, frozen=True):
    mixer: AttentionSpec
    feed_forward: GatedMlpSpec | ExpertsSpec


class ModelSpec(msgspec.Struct, frozen=True):
    family: str
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    tied_embeddings: bool
    max_length: int
    dtype: Dtype
