"""Drafts from a sequence's own past. `kernels.sampling.lookup` has the contract."""

from torch import Tensor, int32

from inspan.core.model.speculation import Lookup
from inspan.kernels.cpu.library import Library, address
from inspan.kernels.sampling.lookup import TokenPages
from inspan.kernels.step import SlotState, Step


class LookUp:
    def __init__(self, library: Library) -> None:
        self._run = library.function("look_up", pointers=8, integers=6)

    def __call__(
        self, step: Step, past: TokenPages, state: SlotState, lengths: Lookup, out: Tensor
    ) -> None:
        tensors = step.rows, step.row_draws, step.tokens, *past, *state[:2], out
        widths = (one.shape[1] for one in (past.page_table, past.pages, state.next_tokens))
        addresses = (address(one, int32) for one in tensors)
        self._run(*addresses, len(step.rows), *widths, lengths.least, lengths.most)
