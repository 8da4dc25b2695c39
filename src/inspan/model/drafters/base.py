"""What a worker asks of a drafter. A wrong guess costs only time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from inspan.kernels.step import Step
from inspan.model.blocks import CachingBlock
from inspan.transport.links import Collectives

# From this rank's logits, a row for each of a pass's tokens, to the tokens after those. It draws
# with the noise that the target will use.
Pick = Callable[[Tensor], Tensor]


class Seen(NamedTuple):
    """What the target made of a step."""

    streams: list[Tensor]  # after each of the drafter's `taps`
    following: Tensor | None = None  # if it `reads_draws`: the token after each
    newest: Tensor | None = None  # and for each row, the last of its tokens that was kept


class Drafter(ABC):
    """Both methods may be inside a graph. Padding has the slot -1."""

    caching: Sequence[CachingBlock]
    taps: tuple[int, ...] = ()  # the target's layers after which it reads the stream
    reads_draws = False  # if so, `absorb` is called again when some tokens are drawn late
    lag = 0  # by which a token's position in its cache is behind that in the sequence
    is_block = False  # one pass over the newest token and room for the drafts, not one pass each

    def open_slots(self, count: int) -> None:
        """Make whatever it keeps for each slot."""
        return

    @abstractmethod
    def absorb(self, step: Step, seen: Seen, links: Collectives | None) -> None:
        """Bring its cache up to the end of the target's step."""

    @abstractmethod
    def draft(self, step: Step, pick: Pick, links: Collectives | None) -> Tensor:
        """One pass: for each of its tokens, a guess at the next."""
