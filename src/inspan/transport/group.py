"""Some ranks joined by one transport."""

from typing import Protocol

from torch import Tensor


class Group(Protocol):
    """A stage, which uses the collectives, or a pair from two stages, which uses the rest."""

    def all_reduce(self, x: Tensor) -> None: ...

    def all_gather(self, x: Tensor, out: Tensor) -> None: ...

    def gather(self, x: Tensor, out: Tensor | None) -> None:
        """Only the first rank has an `out`."""

    def send(self, x: Tensor) -> None: ...

    def receive(self, into: Tensor) -> None: ...

    def check(self) -> None:
        """Raises if something failed after its call had returned."""
