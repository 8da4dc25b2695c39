"""From a step's logits to its tokens, on every rank of the last stage.

Most rows are drawn inside the step's graph, where each rank offers only its best token. A row that
needs the whole vocabulary on one rank, or work from the host, is drawn after it.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from inspan.core.protocol.step import Admission, Masks
from inspan.kernels.sampling.sample import SETTING_WORDS, Draws, Picks, setting_words
from inspan.kernels.step import SlotState, Step
from inspan.model.sharding import Shard
from inspan.transport.links import Collectives
from inspan.worker.device import Device
from inspan.worker.step.edits import LogitEdits, needs_edits
from inspan.worker.step.rows import Rows, spread
from inspan.worker.step.scores import DrawScores
from inspan.worker.step.transfer import upload


class Sampler:
    def __init__(self, device: Device, shard: Shard, vocab_size: int, state: SlotState) -> None:
        slots, torch_device = len(state.lengths), device.torch_device
        self._kernels = device.kernels
        self._torch_device = torch_device
        self._shard = shard
        self._vocab_size = vocab_size
        self._first_token = shard.vocabulary(vocab_size).start
        peers = (replace(shard, rank=rank) for rank in range(shard.ranks))
        self._widths = [peer.vocabulary(vocab_size).size for peer in peers]
        self._state = state
        self._settings = torch.zeros(slots, SETTING_WORDS, dtype=torch.int32, device=torch_device)
        self._back = np.arange(state.next_tokens.shape[1] - 1)
        self._is_late = np.zeros(slots, bool)
        self._top_counts = np.zeros(slots, np.int32)  # -1 without logprobs
        self._edits = (
            LogitEdits(device.kernels, slots, vocab_size, torch_device) if shard.leads else None
        )

    def admit(self, admissions: list[Admission]) -> None:
        for admission in admissions:
            own = admission.sampling
            filters = own.temperature > 0 and (own.top_k > 0 or own.top_p < 1 or own.min_p > 0)
            self._is_late[admission.slot] = (
                needs_edits(own) or own.logprobs is not None or (filters and self._shard.ranks > 1)
            )
            self._top_counts[admission.slot] = -1 if own.logprobs is None else own.logprobs
            if self._edits:
                self._edits.admit(admission)
        slots = np.array([admission.slot for admission in admissions], np.int32)
        words = np.stack([setting_words(one.sampling, self._vocab_size) for one in admissions])
        where, what = upload([slots, words], self._torch_device)
        self._settings[where] = what

    def late_rows(self, rows: Rows, awaits_masks: bool) -> NDArray[np.bool_]:
        late: NDArray[np.bool_] = rows.yields & (self._is_late[rows.slots] | awaits_masks)
        return late

    def draw(self, step: Step, logits: Tensor, links: Collectives | None) -> Tensor:
        """A token for each row of this rank's logits, with the slots moved on past them."""
        drawn = self.pick(logits, step.draw_slots, step.draw_positions, links)
        self._kernels.commit(step, drawn, self._state)
        return drawn

    def pick(
        self, logits: Tensor, slots: Tensor, positions: Tensor, links: Collectives | None
    ) -> Tensor:
        draws = Draws(slots, positions, self._settings)
        return self._best_of_ranks(self._kernels.sample(logits, draws, self._first_token), links)

    def draw_late(
        self,
        step: Step,
        logits: Tensor,
        drawn: Tensor,
        rows: Rows,
        is_late: NDArray[np.bool_],
        masks: Masks,
        links: Collectives | None,
    ) -> DrawScores | None:
        """Put the late rows' tokens into `drawn`. Returns the log-probabilities that were asked."""
        owners, index = spread(rows.draws * is_late)
        slots = rows.slots[owners]
        draw_rows, back = rows.first_draws[owners] + index, self._back
        # A decoding row's draws are numbered as its tokens are.
        earlier = np.where(back < index[:, None], draw_rows[:, None] - back, -1).astype(np.int32)
        chosen, own_slots, own_drafts = upload([draw_rows, slots, earlier], self._torch_device)
        whole = self.gather(logits.index_select(0, chosen), links)
        scores = None
        if self._edits and whole is not None:
            draws = Draws(own_slots, step.draw_positions.index_select(0, chosen), self._settings)
            scores = DrawScores(whole, owners, self._top_counts[slots])
            entries = (np.searchsorted(owners, masked).tolist() for masked in masks.rows)
            drafts = step.tokens[own_drafts].masked_fill_(own_drafts < 0, -1)
            by_mask = dict(zip(masks.bits, entries, strict=True))
            self._edits.apply(
                whole, slots, draws.positions, lambda: step.draw_inputs[chosen], drafts, by_mask
            )
            picks = self._kernels.sample(whole, draws, 0)
        else:
            picks = Picks(chosen, torch.full(chosen.shape, -math.inf, device=self._torch_device))
        drawn[chosen] = self._best_of_ranks(picks, links)
        self._kernels.commit(step, drawn, self._state)
        if self._edits and scores:
            kept = drawn[chosen]
            self._edits.remember(kept, slots)
            scores.settle(kept)
        return scores

    def gather(self, logits: Tensor, links: Collectives | None) -> Tensor | None:
        """The whole vocabulary's in float32, on the rank that leads."""
        if links:
            widths = self._widths  # messages must be of one size
            if missing := max(widths) - logits.shape[1]:
                logits = functional.pad(logits, (0, missing))
            if (shares := links.gather(logits)) is None:
                return None
            parts = [share[:, :width] for share, width in zip(shares, widths, strict=True)]
            logits = torch.cat(parts, 1)[:, : self._vocab_size]
        return logits.float().contiguous()

    def _best_of_ranks(self, picks: Picks, links: Collectives | None) -> Tensor:
        """All ranks choose from the same bits, so unlike cards cannot settle a near tie apart."""
        if not links:
            return picks.tokens
        scores, tokens = links.all_gather(torch.stack([picks.scores, picks.tokens])).unbind(1)
        return tokens.gather(0, scores.argmax(0, keepdim=True))[0].int()
