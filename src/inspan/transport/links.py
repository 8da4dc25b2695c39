"""What a rank may ask of the others."""

from typing import Protocol

from torch import Tensor


class Collectives(Protocol):
    """Over the rank's pipeline stage. They may be captured in a SegmentedGraph.

    Tensors are contiguous, of any floating type, and on the rank's device.
    """

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum, with the same bits on every rank. `x` may be overwritten."""

    def all_gather(self, x: Tensor) -> Tensor:
        """[ranks, *x.shape]."""

    def gather(self, x: Tensor) -> Tensor | None:
        """As `all_gather` on the stage's first rank, and None on the others. Never in a graph."""


class Links(Collectives, Protocol):
    """`send` and `receive` join the rank to its like in the next and the previous stage.

    Waits release the GIL and yield the core. A dead peer raises; a frozen one is for the engine.
    """

    begun: int  # calls so far, and how many of them have returned: the watchdog reads both
    ended: int

    def send(self, x: Tensor) -> None:
        """The host does not wait for the receiver, and `x` is free for this stream's later work."""

    def receive(self, into: Tensor) -> None: ...

    def check(self) -> None:
        """Raises if a collective that ended on the device gave up. Never waits for the device."""
