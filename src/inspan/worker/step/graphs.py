"""Captured steps, one for each of some buckets."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from inspan.core.protocol.pools import StepLimits
from inspan.kernels.step import Step
from inspan.transport.segments import SegmentedGraph, borrowed
from inspan.worker.step.rows import Bucket
from inspan.worker.step.transfer import Packet

_MOST_DECODED = 512  # past this a step outlasts its launches, so a graph gains nothing
_MOST_PROMPTS = 8  # each that is not there still costs every layer some idle programs


def buckets_for(limits: StepLimits) -> list[Bucket]:
    """Largest first, so that the smaller graphs fit in the memory that it took."""
    slots = limits.max_num_seqs

    def up_to(most: int, *sizes: int) -> list[int]:
        return [most, *(size for size in sizes if size < most)]

    decoded = up_to(
        min(limits.decoded_tokens, _MOST_DECODED), 1, 2, 4, *range(8, 64, 8), *range(64, 512, 16)
    )
    buckets = [Bucket(size, min(size, slots), 0, size) for size in decoded]
    for size in up_to(limits.graph_tokens, 16, 32, 64, 96, *range(128, 512, 64)):
        rows = min(size, slots)
        buckets.append(Bucket(size, rows, min(rows, _MOST_PROMPTS), rows))
    return sorted(buckets, reverse=True)


class _Graph(NamedTuple):
    captured: SegmentedGraph
    inputs: Tensor
    step: Step
    outputs: list[Tensor]


class Graphs:
    """All that are given one `pool` share their scratch memory."""

    def __init__(self, pool: Callable[[], object]) -> None:
        self._graphs: dict[Bucket, _Graph] = {}  # smallest first
        self._pool = pool

    def __len__(self) -> int:
        return len(self._graphs)

    def capture(
        self, bucket: Bucket, empty: Packet[Step], run: Callable[[Step], list[Tensor]]
    ) -> None:
        inputs, step = empty.upload()
        run(step)  # compiling and loading kernels cannot happen inside a capture
        outputs: list[Tensor] = []
        captured = SegmentedGraph(lambda: outputs.extend(run(step)), self._pool())
        self._graphs[bucket] = _Graph(captured, inputs, step, list(map(borrowed, outputs)))
        self._graphs = dict(sorted(self._graphs.items()))

    def bucket_for(self, needed: Bucket) -> Bucket | None:
        for bucket in self._graphs:
            fits = bucket.tokens >= needed.tokens and bucket.draws >= needed.draws
            if fits and bucket.prompts >= needed.prompts >= bool(bucket.prompts):
                return bucket
        return None

    def replay(self, bucket: Bucket, packet: Packet[Step]) -> tuple[Step, list[Tensor]]:
        """The outputs lie in the graphs' shared memory, so they last until the next replay."""
        graph = self._graphs[bucket]
        packet.overwrite(graph.inputs)
        graph.captured.replay()
        return graph.step, graph.outputs
