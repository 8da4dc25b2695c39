"""How many drafts each row checks: those that give the step the most tokens for its time."""

from typing import NamedTuple

import numpy as np

from inspan.core.model.speculation import Counts, DraftCosts

_PRIOR, _PRIOR_WEIGHT = 0.7, 2.0
_MEMORY = 0.99  # a step. So a request whose drafts have failed tries one again now and then
_REREAD = 0.3  # the share of its context that a draft reads again


class Record(NamedTuple):
    """How a request's drafts have fared."""

    context: int
    held: float = 0.0
    failed: float = 0.0
    match: int = 0  # the length of its last lookup's

    @property
    def chance(self) -> float:
        """That a draft holds, if those before it do."""
        return (self.held + _PRIOR * _PRIOR_WEIGHT) / (self.held + self.failed + _PRIOR_WEIGHT)

    def after(self, checked: int, kept: int, match: int) -> "Record":
        held, failed = self.held * _MEMORY + kept, self.failed * _MEMORY + (kept < checked)
        return Record(self.context + 1 + kept, held, failed, match)


def choose_drafts(costs: DraftCosts, records: list[Record], rows: int, room: int) -> list[int]:
    """For some of a step's `rows`, with at most `room` in all."""
    speculation = costs.speculation
    if not (speculation.drafter or costs.trims or any(record.match for record in records)):
        return [0] * len(records)
    most = np.full(len(records), speculation.drafts)
    if not speculation.drafter:
        most = speculation.offers(np.array([record.match for record in records]))
    if costs.trims:  # any row may have a match by now, and one without costs nothing
        if not most.any():
            most[0] = speculation.drafts
        wanted = _best(costs, records, most, rows, room).max()
        return [int(min(wanted, room // len(records)))] * len(records)
    counts: list[int] = _best(costs, records, most, rows, room).tolist()
    return counts


def _best(
    costs: DraftCosts,
    records: list[Record],
    most: Counts,
    rows: int,
    room: int,
) -> Counts:
    owners, depths = np.nonzero(np.arange(costs.speculation.drafts) < most[:, None])
    if costs.speculation.is_fixed or not len(owners):
        return np.bincount(owners[np.argsort(depths, kind="stable")[:room]], minlength=len(most))
    gains = np.array([record.chance for record in records])[owners] ** (depths + 1)
    order = np.argsort(-gains, kind="stable")[:room]
    passes = np.maximum.accumulate(depths[order]) + 1
    seconds = np.interp(rows + np.arange(len(order) + 1), costs.tokens, costs.seconds)
    contexts = np.array([record.context for record in records])
    seconds += contexts.sum() * costs.context_seconds
    seconds[1:] += contexts[owners[order]].cumsum() * costs.context_seconds * _REREAD
    seconds[1:] += costs.pass_seconds * (1 if costs.has_one_pass else passes)
    rates = (rows + np.r_[0, gains[order].cumsum()]) / seconds
    return np.bincount(owners[order[: rates.argmax()]], minlength=len(most))
