"""A few steps through small decoders of each style, on any suite of kernels."""

import math

import numpy as np
import torch
from msgspec.structs import replace

from inspan.core.model.spec import (
    AttentionSpec,
    BorrowedAttentionSpec,
    ExpertsBesideMlpSpec,
    ExpertsSpec,
    GatedMlpSpec,
    LayerInputSpec,
    LayerSpec,
    ModelSpec,
    PlainMlpSpec,
    QueryScale,
    RopeSpec,
)
from inspan.model.blocks import CacheFormat
from inspan.model.decoder import Decoder
from inspan.model.weights import Weights, WeightSource
from tests.kernels.steps import make_step
from tests.kernels.support import DEVICE, cases, ints

PAGE_SIZE, HEAD_SIZE, VOCAB, WINDOW = 16, 32, 20, 20
PAGE_TABLE = np.array([[9, 2, 7, 0, 4], [1, 8, 3, 6, 5]], np.int32)
# Rows of (slot, start, count): a prompt, a mixed step, two decoding rows, and one alone.
STEPS = [[(1, 0, 66)], [(1, 66, 1), (0, 0, 5)], [(0, 5, 1), (1, 67, 1)], [(1, 68, 1)]]
SHORT_STEPS = [[(1, 0, 3)], [(1, 3, 1)]]  # for a style whose many norms are slow in the interpreter


class RandomSource(WeightSource):
    def __init__(self, plus_one=False):
        self.plus_one = plus_one
        self.generator = torch.Generator().manual_seed(0)

    def fill(self, destination, piece):
        values = torch.randn(destination.shape, generator=self.generator)
        values = values / math.sqrt(values.shape[-1]) + (
            piece.part.endswith("norm") and not self.plus_one
        )
        destination.copy_(values.half())  # so that every dtype holds the same model


def like_llama(spec):
    return spec


def like_gemma(spec):
    mixer = replace(spec.layers[0].mixer, query_scale=QueryScale(0.8, 0.1, 16))
    mlp = GatedMlpSpec(spec.hidden_size, activation="gelu_tanh")
    layers = [
        LayerSpec(replace(mixer, window=i % 2 * WINDOW), mlp) for i in range(len(spec.layers))
    ]
    return replace(
        spec, layers=tuple(layers), norm="rms_plus_one", post_norms=True, embedding_scale=4.0
    )


def like_gemma_4(spec):
    """Every expert is active, so that rounding breaks no near tie."""
    mixer = replace(spec.layers[0].mixer, value_norm=True, keys_as_values=True)
    mlp = GatedMlpSpec(spec.hidden_size, activation="gelu_tanh")
    after = (LayerInputSpec(16, VOCAB, "gelu_tanh"),)
    experts = ExpertsSpec(2, 2, 16, True, activation="gelu_tanh")
    first = LayerSpec(mixer, ExpertsBesideMlpSpec(mlp, experts), after)
    later = [LayerSpec(BorrowedAttentionSpec(0, mixer), mlp, after)] * (len(spec.layers) - 1)
    return replace(spec, layers=(first, *later), post_norms=True, logit_cap=3.0)


def like_opt(spec):
    mixer = AttentionSpec(2, 1, HEAD_SIZE, None, qkv_bias=True, output_bias=True)
    layers = [
        LayerSpec(mixer, PlainMlpSpec(spec.hidden_size, True, "gelu_tanh" if i % 2 else "relu"))
        for i in range(len(spec.layers))
    ]
    return replace(spec, layers=tuple(layers), norm="layer", first_learned_position=2)


def with_gates_and_sinks(spec):
    mixer = replace(spec.layers[0].mixer, rope=RopeSpec(1e4, share=0.25), output_gate=True)
    layers = [
        replace(layer, mixer=replace(mixer, sinks=i > 0)) for i, layer in enumerate(spec.layers)
    ]
    return replace(spec, layers=tuple(layers))


every_style = cases("style", [like_llama, like_gemma, like_gemma_4, like_opt, with_gates_and_sinks])


def logits_of_all_steps(kernels, dtype, hidden_size, layers, style=like_llama):
    mixer = AttentionSpec(2, 1, HEAD_SIZE, RopeSpec(1e4), qkv_bias=True, qk_norm=True)
    layer = LayerSpec(mixer, GatedMlpSpec(hidden_size + 8))
    spec = ModelSpec("llama", VOCAB, hidden_size, (layer,) * layers, 1e-6, False, 80, "float32")
    decoder = Decoder(
        style(spec), kernels, Weights(RandomSource(style is like_gemma), dtype, DEVICE), 80, dtype
    )
    form = CacheFormat(PAGE_SIZE, dtype, dtype, processors=1)
    for block in decoder.caching:
        shape = (2, PAGE_TABLE.size, 1, PAGE_SIZE, HEAD_SIZE)
        block.bind(list(torch.full(shape, math.nan, dtype=dtype, device=DEVICE)))
    logits = []
    for rows in SHORT_STEPS if style is like_gemma_4 else STEPS:
        step = make_step(rows, DEVICE)
        step.tokens = step.positions * 7 % VOCAB
        for key, block in {block.layout_key: block for block in decoder.caching}.items():
            step.layouts[key] = block.lay_out(step, ints(PAGE_TABLE), form)
        ends = step.rows[:, 1].cumsum(0) - 1 if len(step.prompts) else None
        logits.append(decoder.logits(decoder.run_layers(step, None, None, ends)))
    return torch.cat(logits).float()
