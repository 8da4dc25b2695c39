"""Several residual streams, around blocks that know of only one.

Before each block, a mix gives it its input and a stream of zeros to add to. The next mix then adds
that to the real streams. Every rank holds all of this, so it needs no sum over ranks.
"""

from torch import Tensor

from inspan.core.model.spec import ModelSpec, StreamMixSpec
from inspan.kernels.norm import Norm
from inspan.kernels.step import Step
from inspan.kernels.streams.add import Output
from inspan.kernels.suite import Kernels
from inspan.model.linear import project
from inspan.model.norms import load_norm
from inspan.model.residual import Aside, Residual
from inspan.model.weights import Weights


class StreamMix:
    def __init__(
        self, model: ModelSpec, spec: StreamMixSpec, kernels: Kernels, weights: Weights
    ) -> None:
        width, reader = model.stream_width, spec.reader
        self._kernels, self._count = kernels, model.streams
        self._norm = load_norm(model, weights, f"{reader}_norm")
        self._down = weights.matrix(f"{reader}_mix_down", spec.rank, width)
        self._up = weights.matrix(f"{reader}_mix_up", width, spec.rank)
        self._sharing = None
        if reader != "final":
            self._sharing = weights.stacked({f"{reader}_sharing": self._count}, width)

    def __call__(self, stream: Residual, step: Step | None = None) -> None:
        kernels = self._kernels
        normed, logits = join_streams(kernels, stream, self._count, self._norm, self._sharing)
        product = kernels.fused_product if len(normed) <= kernels.fused_rows else kernels.product
        gates = project(kernels, product(normed, self._down, None, activation="silu"), self._up)
        if logits is not None:
            stream.aside = Aside(stream.total, logits)
        stream.given, stream.total = kernels.mix_streams(normed, gates, self._count)


def join_streams(
    kernels: Kernels,
    stream: Residual,
    count: int,
    norm: Norm | None = None,
    sharing: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Afterwards the stream's total is all the streams again. See `kernels.streams.add`."""
    output = None
    if aside := stream.aside:
        output = Output(stream.total, stream.pending, aside.logits)
        stream.total, stream.pending, stream.aside, stream.given = aside.streams, None, None, None
    streams = stream.total.view(len(stream.total), count, -1)
    return kernels.add_to_streams(streams, output, norm, sharing)
