"""The block that adds embeddings of n-grams to every stream.

Their table has tens of gigabytes and a token reads a few rows, so it never goes to the device. But
only the device knows the newest tokens. It sends them at the start of a step, and the host looks
them up while the layers before this block run.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from inspan.core.model.spec import ModelSpec, NgramsSpec
from inspan.core.protocol.pools import State
from inspan.kernels.norm import Norm
from inspan.kernels.step import Step
from inspan.kernels.streams.dilated import Dilated
from inspan.kernels.suite import Kernels
from inspan.model.blocks import CacheFormat, CachingBlock, PoolSpec, TensorSpec
from inspan.model.linear import project
from inspan.model.norms import load_norm
from inspan.model.residual import Residual
from inspan.model.streams import join_streams
from inspan.model.weights import Weights
from inspan.transport.segments import SegmentedGraph, borrowed


class Ngrams(CachingBlock):
    """An embedding gives one value, and a key for each stream, which gates that value by how well
    it meets the stream. A convolution of the gated values is added too. Every rank does it all.
    """

    def __init__(
        self, model: ModelSpec, spec: NgramsSpec, kernels: Kernels, weights: Weights
    ) -> None:
        assert weights.layer is not None
        self.layout_key = Ngrams, weights.layer
        self._spec, self._kernels, self._count = spec, kernels, model.streams
        self._table = weights.source.ngram_table(weights.layer, spec)
        self._keys = weights.matrix("ngram_keys", model.stream_width, spec.size)
        self._value = weights.matrix("ngram_value", model.hidden_size, spec.size)
        self._key_norm, self._query_norm, self._filter_norm = (
            load_norm(model, weights, f"ngram_{part}_norm") for part in ("key", "query", "filter")
        )
        exact = replace(weights, dtype=torch.float32)
        filters = exact.stacked({"ngram_filter": model.stream_width}, spec.taps)
        self._convolution = Dilated(filters.T.contiguous(), spec.order)
        # Channel n of this convolution is the token n places back.
        self._shifts = Dilated(torch.eye(spec.order).flip(0).to(weights.device), 1)

    def pool(self, form: CacheFormat) -> PoolSpec:
        tokens = TensorSpec(self._shifts.ring_shape(form.drafts), torch.float32)
        values = TensorSpec(self._convolution.ring_shape(form.drafts), form.activation_dtype)
        return PoolSpec(State(), (tokens, values))

    def bind(self, tensors: list[Tensor]) -> None:
        self._recent_tokens, self._recent_values = tensors

    def lay_out(self, step: Step, page_table: Tensor, form: CacheFormat) -> Tensor:
        # One more than each token, as a convolution has zeros before the first.
        tokens, rings = (
            (step.tokens[:, None] + 1.0).repeat(1, self._spec.order),
            self._recent_tokens,
        )
        windows = self._kernels.convolve_dilated(tokens, self._shifts, rings, page_table, step)
        _on_the_host(self._fetch, windows)
        return page_table

    def __call__(self, stream: Residual, step: Step) -> None:
        kernels, count, cells = self._kernels, self._count, step.layouts[self.layout_key]
        queries, _ = join_streams(kernels, stream, count, self._query_norm)
        embedded = self._embedded(len(queries), queries.dtype)
        keys = self._normed(project(kernels, embedded, self._keys), self._key_norm)
        value = project(kernels, embedded, self._value)[:, None]
        # Each norm is divided by the number of streams, so that is undone here and below.
        scores = (keys * queries).view(len(keys), count, -1).sum(2, True, dtype=torch.float32)
        scores *= count**2 / value.shape[2] ** 0.5
        gates = scores.abs().clamp_min_(1e-6).sqrt_().mul_(scores.sign()).sigmoid_()
        gated = (gates.to(value.dtype) * value).flatten(1)
        normed, rings = self._normed(gated, self._filter_norm), self._recent_values
        filtered = kernels.convolve_dilated(normed, self._convolution, rings, cells, step)
        stream.total += gated.add_(torch.nn.functional.silu(filtered.mul_(count)))

    def _normed(self, streams: Tensor, norm: Norm) -> Tensor:
        return join_streams(self._kernels, Residual(streams), self._count, norm)[0]

    def _embedded(self, tokens: int, dtype: torch.dtype) -> Tensor:
        table = self._table
        size = self._spec.size * table.dtype.itemsize
        stored = self._recent_tokens.new_empty(tokens, size, dtype=torch.uint8)
        _on_the_host(self._look_up, stored)
        if table.scale == 1:
            return stored.view(table.dtype).to(dtype)
        return stored.view(table.dtype).float().mul_(table.scale).to(dtype)

    def _fetch(self, windows: Tensor) -> None:
        self._windows = windows.to("cpu", non_blocking=True)
        if windows.is_cuda:
            self._fetched = torch.cuda.current_stream().record_event()

    def _look_up(self, into: Tensor) -> None:
        if into.is_cuda:
            self._fetched.synchronize()
        rows = self._table.rows(self._windows.long().numpy() - 1, self._spec.end_token)
        stored = torch.from_numpy(self._table.read(rows.ravel())).view(into.shape)
        into.copy_(stored.pin_memory() if into.is_cuda else stored, non_blocking=True)


def _on_the_host(work: Callable[[Tensor], None], x: Tensor) -> None:
    SegmentedGraph.outside(partial(work, borrowed(x) if SegmentedGraph.is_capturing() else x))
