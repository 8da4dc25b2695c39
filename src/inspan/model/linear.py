"""A weight matrix, and the two ways in which a decoder uses one."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from inspan.core.model.spec import Activation
from inspan.kernels.linear import activation as activations
from inspan.kernels.norm import Norm
from inspan.kernels.packed.layout import Matrix
from inspan.kernels.suite import Kernels
from inspan.model.projection import Projection
from inspan.model.residual import Aside, Residual
from inspan.model.sharding import Cut
from inspan.model.weights import Parts, Weights


def project(kernels: Kernels, x: Tensor, weight: Matrix) -> Tensor:
    return (kernels.fused_product if len(x) <= kernels.fused_rows else kernels.product)(
        x, weight, None
    )


class ColumnParallel:
    """Projects the stream's norm. Ranks split its outputs.

    Parts that are stored in different ways lie in several matrices, which are run apart.
    """

    def __init__(
        self,
        kernels: Kernels,
        *matrices: Matrix,
        bias: Tensor | None = None,
        projection: Projection | None = None,
    ) -> None:
        self._kernels = kernels
        self._projection = projection
        self._rows = rows = [len(matrix) for matrix in matrices]
        biases = [None] * len(rows) if bias is None else bias.split(rows)
        self._parts = list(zip(matrices, biases, strict=True))

    @classmethod
    def load(
        cls, kernels: Kernels, weights: Weights, parts: Parts, hidden: int, bias: bool
    ) -> "ColumnParallel":
        matrices = weights.matrices(parts, hidden)
        biases = weights.stacked(parts, kind="bias") if bias else None
        return cls(kernels, *matrices, bias=biases, projection=weights.projection(parts, hidden))

    def __call__(
        self,
        stream: Residual,
        norm: Norm,
        gated: bool = False,
        activation: Activation | None = None,
    ) -> Tensor:
        kernels = self._kernels
        if stream.adapters and self._projection and (factors := self._projection.low_rank):
            x = stream.normed(norm, kernels)
            out = self(Residual(x, given=x), norm)
            return kernels.add_low_rank(x, out, factors, stream.adapters, gated, activation)
        project: Callable[..., Tensor]
        is_fused = len(stream.total) <= kernels.fused_rows
        if stream.given is not None:
            project = partial(kernels.fused_product if is_fused else kernels.product, stream.given)
        elif not is_fused:
            project = partial(kernels.product, stream.normed(norm, kernels))
        else:
            project = partial(kernels.fused_product, stream.settled(), norm=norm)
        if len(self._parts) == 1:
            return project(*self._parts[0], gated=gated, activation=activation)
        if len(stream.total) == 1:  # whose parts can be written side by side
            out = stream.total.new_empty(1, sum(self._rows))
            for part, own in zip(self._parts, out.split(self._rows, 1), strict=True):
                project(*part, out=own)
        else:
            out = torch.cat([project(*part) for part in self._parts], 1)
        function = activations.chosen(activation, gated)
        return activations.reference(out, function, gated) if function else out


class RowParallel:
    """Adds a projection to the stream. Ranks split its inputs, and sum what they make.

    With a `norm`, it is the norm of that sum that is added.
    """

    def __init__(
        self,
        kernels: Kernels,
        weights: Weights,
        part: str,
        inputs: Cut,
        hidden: int,
        bias: bool,
        norm: Norm | None = None,
    ) -> None:
        self._kernels = kernels
        self._norm = norm
        self._adds = weights.shard.leads and norm is None
        self._weight = weights.matrix(part, hidden, inputs)
        self._projection = weights.projection({part: hidden}, inputs)
        has_bias = bias and weights.shard.leads
        self._bias = weights.stacked({part: hidden}, kind="bias") if has_bias else None

    def __call__(self, x: Tensor, stream: Residual) -> None:
        stream.given = None
        if (keep := stream.keep) is not None:
            x, stream.total = x.index_select(0, keep), stream.total.index_select(0, keep)
            stream.keep, stream.adapters = None, stream.kept_adapters
            if stream.layer_inputs is not None:
                stream.layer_inputs = stream.layer_inputs.index_select(0, keep)
            if stream.aside:
                stream.aside = Aside(*(part.index_select(0, keep) for part in stream.aside))
        kernels, weight, bias = self._kernels, self._weight, self._bias
        is_fused = len(x) <= kernels.fused_rows
        # Ranks must agree on who adds the residual, though their kernels may differ.
        adds_first = len(x) == 1 if stream.links else is_fused
        if not x.shape[1]:  # a rank that is one too many for the heads
            own = x.new_zeros(stream.total.shape)
        elif is_fused:
            add_to = stream.total if self._adds and adds_first else None
            own = kernels.fused_product(x, weight, bias, add_to=add_to)
        else:
            own = kernels.product(x, weight, bias, in_parts=stream.links is None)
        if stream.adapters and (factors := self._projection.low_rank):
            kernels.add_low_rank(x, own, factors, stream.adapters, False, None)
        if self._norm:
            kernels.norm_and_add(stream.total, stream.over_ranks(own), self._norm)
        elif adds_first:
            stream.total = stream.over_ranks(own)
        else:
            stream.pending = stream.over_ranks(own)
