"""A model's structure, apart from any checkpoint format or weight names."""

from typing import Literal

import msgspec

from inspan.core.model.pooling import PoolingSpec
from inspan.core.model.quantisation import Scheme
from inspan.core.model.vision import VisionSpec
from inspan.core.settings import Dtype

# The last makes g × sigmoid(1.702 g) × (u + 1) of a gate g ≤ 7 and its partner |u| ≤ 7.
Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "squared_relu", "clamped_silu"]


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
    share: float = 1.0  # the leading part of each head that turns
    moving: float = 1.0  # the share of its pairs, the fastest, whose angles are not always zero
    axis_pairs: tuple[int, ...] = ()  # how many pairs follow time, height and width, interleaved


class QueryScale(msgspec.Struct, frozen=True):
    """Beside 1/√(head size): factor × (1 + growth × ln(1 + position // period))."""

    factor: float = 1.0
    growth: float = 0.0
    period: int = 1


class AttentionSpec(msgspec.Struct, frozen=True, tag=True):
    heads: int
    kv_heads: int
    head_size: int
    rope: RopeSpec | None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    window: int = 0  # if any, a token sees only so many, itself among them
    query_scale: QueryScale | None = None
    output_gate: bool = False  # each head's query is followed by a sigmoid gate for its output
    sinks: bool = False  # each head has a learned score that takes weight and adds no value
    inputs: int = 0  # if a drafter gives it something wider than the stream
    joint_qk_norm: bool = False  # one norm over all heads' queries, and one over their keys
    value_norm: bool = False  # with `qk_norm`: values get an RMS norm too, which has no gain
    keys_as_values: bool = False  # values come from the keys' matrix, before its norm and rope
    always_causal: bool = False  # even among the tokens of a two-way image


class BorrowedAttentionSpec(msgspec.Struct, frozen=True, tag=True):
    """Queries of its own, over the keys and values that an earlier layer has cached."""

    lender: int
    attention: AttentionSpec  # the lender's


class LatentAttentionSpec(msgspec.Struct, frozen=True, tag=True):
    """Every head's key and value come from one latent, which is cached with one rotary key."""

    heads: int
    latent_size: int
    query_rank: int  # of the queries' own latent, if they have one
    plain_size: int  # the part of a head's query and key that does not turn
    rotary_size: int
    value_size: int
    rope: RopeSpec
    interleaved: bool  # whether neighbours turn together, or the two halves
    score_scale: float
    norm_eps: float = 1e-6  # of the latents' norms


class IndexerSpec(msgspec.Struct, frozen=True):
    """Small heads score the keys so far, a group at a time, and attention reads only the best."""

    heads: int
    size: int
    budget: int  # in tokens. The unfinished group is read too
    group: int = 1
    interleaved: bool = False  # whether neighbours turn together, or the two halves

    @property
    def groups(self) -> int:
        return self.budget // self.group

    @property
    def width(self) -> int:
        """The most keys that a token reads."""
        return self.budget + self.group - 1


class IndexedAttentionSpec(AttentionSpec, frozen=True, kw_only=True):
    indexer: IndexerSpec


class IndexedLatentSpec(LatentAttentionSpec, frozen=True, kw_only=True):
    indexer: IndexerSpec
    borrows_selection: bool = False  # from the layer before, and so has no indexer of its own


class DeltaNetSpec(msgspec.Struct, frozen=True, tag=True):
    """A short convolution, then the gated delta rule: a state of fixed size in place of a cache."""

    key_heads: int
    value_heads: int  # a multiple of `key_heads`
    key_size: int
    value_size: int
    taps: int  # of the convolution
    # Projections that are stored as one matrix, with all the rows of each key head together.
    fused_inputs: bool = False  # queries, keys, values and the output's gate
    fused_gates: bool = False  # those of writing and of decay
    sigmoid_gate: bool = False  # on the output, in place of SiLU


class MambaSpec(msgspec.Struct, frozen=True, tag=True):
    """Mamba-2: a short convolution, then a state of fixed size that decays and is added to."""

    groups: int  # the heads of one share their keys and queries, and a norm
    heads: int
    state_size: int  # of a key or a query
    head_size: int
    taps: int  # of the convolution
    filter_bias: bool


class GatedMlpSpec(msgspec.Struct, frozen=True, tag=True):
    width: int
    bias: bool = False
    activation: Activation = "silu"


class PlainMlpSpec(msgspec.Struct, frozen=True, tag=True):
    width: int
    bias: bool
    activation: Activation


class ExpertsSpec(msgspec.Struct, frozen=True, tag=True):
    """A router scores `count` feed-forwards, and each token takes the `active` best."""

    count: int
    active: int
    width: int
    renormalise: bool
    bias: bool = False  # on the router, and on each expert's products
    activation: Activation = "silu"
    shared_width: int = 0  # of one more, which every token takes
    shared_gated: bool = True  # whether that one counts times the sigmoid of a gate
    sigmoid: bool = False  # scores are sigmoids of float32 logits, in place of a softmax
    score_bias: bool = False  # learned; it moves the choice of experts, and not their shares
    # A token keeps to the best `active_groups` of `groups` equal runs of experts. A group scores
    # as its best expert, or with `score_bias` as the sum of its best two.
    groups: int = 1
    active_groups: int = 1
    scale: float = 1.0  # of the shares
    plain: bool = False  # no expert has a gate matrix, the shared one included
    latent_size: int = 0  # if any, the chosen ones work in a projection of the stream to this size


class ExpertsBesideMlpSpec(msgspec.Struct, frozen=True, tag=True):
    """Both read the stream, each between norms of its own. Each expert has a learned scale."""

    mlp: GatedMlpSpec
    experts: ExpertsSpec


class LayerInputSpec(msgspec.Struct, frozen=True, tag=True):
    """Each token has an embedding for this layer alone, which the stream gates and then gains."""

    size: int
    vocab_size: int
    activation: Activation
    image_row: int = 0  # of the table, for every token of an image


class StreamScaleSpec(msgspec.Struct, frozen=True, tag=True):
    """The stream is multiplied by one learned number."""


class StreamMixSpec(msgspec.Struct, frozen=True, tag=True):
    """Among several streams, in place of the norm before a block or the head: gates of low rank
    mix its input from their norms, and each stream gets a share of a block's output.
    """

    reader: Literal["mixer", "feed_forward", "final"]
    rank: int


class NgramsSpec(msgspec.Struct, frozen=True, tag=True):
    """Hashes of a token and those before it pick rows of a table, which every stream gains."""

    order: int  # the longest n-gram, and the distance between the convolution's taps
    heads: int  # each picks one row
    size: int  # of all heads' rows together
    taps: int
    end_token: int


class NoBlock(msgspec.Struct, frozen=True, tag=True):
    """In place of the mixer or the feed-forward, where a layer has only the other."""


class LayerSpec(msgspec.Struct, frozen=True):
    mixer: (
        AttentionSpec
        | IndexedAttentionSpec
        | BorrowedAttentionSpec
        | LatentAttentionSpec
        | IndexedLatentSpec
        | DeltaNetSpec
        | MambaSpec
        | NoBlock
    )
    feed_forward: GatedMlpSpec | PlainMlpSpec | ExpertsSpec | ExpertsBesideMlpSpec | NoBlock
    after: tuple[LayerInputSpec | StreamScaleSpec, ...] = ()
    before: tuple[NgramsSpec | StreamMixSpec, ...] = ()
    between: tuple[StreamMixSpec, ...] = ()

    @property
    def blocks(self) -> tuple[msgspec.Struct, ...]:
        blocks = *self.before, self.mixer, *self.between, self.feed_forward, *self.after
        return tuple(block for block in blocks if not isinstance(block, NoBlock))


class ModelSpec(msgspec.Struct, frozen=True):
    family: str
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    tied_embeddings: bool
    max_length: int
    dtype: Dtype
    norm: Literal["rms", "rms_plus_one", "layer"] = "rms"
    post_norms: bool = False  # whether each block's output has a norm too
    embedding_scale: float = 1.0
    logit_cap: float = 0.0  # if any, a logit x becomes cap × tanh(x / cap)
    first_learned_position: int | None = None  # position 0's row, if positions have a table
    quantisation: Scheme | None = None
    vision: VisionSpec | None = None
    mtp_layer: LayerSpec | None = None  # of a head that drafts tokens, if the config names one
    streams: int = 1  # residual ones, each of the hidden size
    final_mix: StreamMixSpec | None = None  # if there are several
    pooling: PoolingSpec | None = None  # the head, if it makes vectors and not tokens
    is_encoder: bool = False  # every token sees its whole text, and norms come after the blocks
    token_types: int = 0  # an encoder's rows for the two parts of a pair

    @property
    def default_length(self) -> int:
        """What is served without --max-model-len."""
        usual = self.pooling.usual_length if self.pooling else None
        return min(usual or self.max_length, self.max_length)

    @property
    def stream_width(self) -> int:
        return self.streams * self.hidden_size

    @property
    def has_images_in_every_layer(self) -> bool:
        blocks = (block for layer in self.layers for block in layer.after)
        return bool(self.vision) and any(isinstance(block, LayerInputSpec) for block in blocks)

    @property
    def has_experts(self) -> bool:
        kinds = ExpertsSpec, ExpertsBesideMlpSpec
        return any(isinstance(layer.feed_forward, kinds) for layer in self.layers)

    @property
    def is_indexed(self) -> bool:
        kinds = IndexedAttentionSpec, IndexedLatentSpec
        return any(isinstance(layer.mixer, kinds) for layer in self.layers)

    @property
    def borrowed_keys(self) -> int:
        """The width of a selection of keys, if any layer borrows one."""
        mixers = (one.mixer for one in self.layers if isinstance(one.mixer, IndexedLatentSpec))
        return max((one.indexer.width for one in mixers if one.borrows_selection), default=0)

    def handed_on(self, value_bytes: int) -> int:
        """A token's values between stages: its stream, and the bits of such a selection."""
        return self.stream_width + self.borrowed_keys * 4 // value_bytes
