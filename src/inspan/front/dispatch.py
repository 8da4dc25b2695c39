"""Which replica has each open request, and where it goes when that one breaks down.

`recovery.decide` gives the strikes. A replica takes a suspect on trial, and takes nothing else
until that has made progress. One with a guilty request's strikes waits for an empty replica.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from inspan.core.errors import Cause, InspanError
from inspan.core.pools import Capacity
from inspan.core.request import Output, Request
from inspan.front.completion import Completion
from inspan.front.generation import Generation
from inspan.front.prefix_memory import PrefixMemory, block_hashes
from inspan.front.recovery import GUILTY_STRIKES, SUSPECT_STRIKES
from inspan.front.replica import Recovery, Replica

_PROGRESS_TOKENS = 2  # the first comes with the prompt, so only the second shows that it decodes
_TOKENS_AN_OPEN_REQUEST = 64  # cached tokens that make up for one more request on a replica


@dataclass(eq=False)
class _Ticket:
    generation: Generation
    completion: Completion
    lane: "_Lane | None" = None
    strikes: int = 0
    cleared_at: int = 0  # the output length at which it loses them


@dataclass(eq=False)
class _Lane:
    """A replica that is ready."""

    replica: Replica
    capacity: Capacity
    prefixes: PrefixMemory
    held: set[int] = field(default_factory=set)
    on_trial: _Ticket | None = None


class Dispatcher:
    def __init__(self) -> None:
        self._tickets: dict[int, _Ticket] = {}
        self._unplaced: dict[int, _Ticket] = {}
        self._lanes: dict[Replica, _Lane] = {}

    def __len__(self) -> int:
        return len(self._tickets)

    def add(self, generation: Generation) -> None:
        for completion in generation.completions:
            request_id = completion.request.id
            self._tickets[request_id] = self._unplaced[request_id] = _Ticket(generation, completion)
        self._place()

    def drop(self, request_ids: Iterable[int]) -> None:
        """Abort those that are still open."""
        aborted = defaultdict(list)
        for request_id in request_ids:
            if lane := self._close(request_id):
                aborted[lane].append(request_id)
        for lane, ids in aborted.items():
            lane.replica.abort(ids)
        self._place()

    def fail_all(self, error: InspanError) -> None:
        for request_id, ticket in list(self._tickets.items()):
            ticket.generation.fail(error)
            self._close(request_id)

    def deliver(self, replica: Replica, outputs: list[Output]) -> None:
        stopped_by_text = []
        for output in outputs:
            ticket = self._tickets.get(output.request_id)
            if ticket is None:
                continue
            completion = ticket.completion
            if output.refusal:
                ticket.generation.fail(completion.refusal(output.refusal))
                self._close(output.request_id)
                continue
            if not (output.tokens or output.finish_reason or output.fault):
                ticket.generation.note_compiled(completion)
                continue
            if output.fault:
                ticket.generation.fail(output.fault.error())
            else:
                completion.absorb(output)
                ticket.generation.note_change(completion)
            if output.fault or completion.finish_reason:
                self._close(output.request_id)
                replica.note_ended_request()
                if not (output.fault or output.finish_reason):
                    stopped_by_text.append(output.request_id)
            elif ticket.strikes and len(completion.tokens) >= ticket.cleared_at:
                ticket.strikes = 0
                _end_trial(ticket)
        if stopped_by_text:
            replica.abort(stopped_by_text)
        self._place()

    def open_lane(self, replica: Replica, capacity: Capacity) -> None:
        prefixes = PrefixMemory(capacity.pages * capacity.page_size)
        self._lanes[replica] = _Lane(replica, capacity, prefixes)
        self._place()

    def strikes_on(self, replica: Replica) -> dict[int, int]:
        held = lane.held if (lane := self._lanes.get(replica)) else ()
        return {request_id: self._tickets[request_id].strikes for request_id in held}

    def close_lane(self, replica: Replica, recovery: Recovery | None = None) -> None:
        """Its requests go on elsewhere, or here once it is ready again, from their tokens."""
        lane = self._lanes.pop(replica, None)
        for request_id in lane.held if lane else ():
            self._tickets[request_id].lane = None
            self._unplaced[request_id] = self._tickets[request_id]
        if recovery is None:  # it will not come back empty, and the others may never be
            for ticket in self._unplaced.values():
                ticket.strikes = min(ticket.strikes, SUSPECT_STRIKES)
        else:
            for request_id in recovery.decision.suspects:
                self._strike(request_id, recovery)
        worst_first = sorted(self._unplaced.items(), key=lambda item: (-item[1].strikes, item[0]))
        self._unplaced = dict(worst_first)
        self._place()

    def _strike(self, request_id: int, recovery: Recovery) -> None:
        ticket, incident = self._tickets[request_id], recovery.incident
        ticket.strikes += 1
        ticket.cleared_at = len(ticket.completion.tokens) + _PROGRESS_TOKENS
        if request_id == recovery.decision.culprit:
            seen = f"This request was running in {ticket.strikes} breakdowns in a row, the last of "
            seen += f"them [{incident.cause}] {incident.seen}"
            fix = "Report it as a bug, with the request and the incident file."
            ticket.generation.fail(InspanError(Cause.REQUEST_FAILED, seen, fix))
            self._close(request_id)

    def _close(self, request_id: int) -> _Lane | None:
        ticket = self._tickets.pop(request_id, None)
        self._unplaced.pop(request_id, None)
        if ticket is None or ticket.lane is None:
            return None
        ticket.lane.held.remove(request_id)
        _end_trial(ticket)
        return ticket.lane

    def _place(self) -> None:
        batches: defaultdict[_Lane, list[Request]] = defaultdict(list)
        for request_id in list(self._unplaced) if self._free_lanes() else ():
            lanes = self._free_lanes()
            if not lanes:
                break
            ticket = self._unplaced[request_id]
            if ticket.strikes >= GUILTY_STRIKES:
                lanes = [lane for lane in lanes if not lane.held]
                if not lanes:
                    continue
            del self._unplaced[request_id]
            request, made = ticket.completion.request, ticket.completion.tokens
            # A restart can shorten the context, and a chat with no limit asks for all of it.
            room = max(lane.capacity.max_model_len for lane in lanes) - len(request.prompt)
            if room <= len(made):
                ticket.generation.fail(_no_longer_fits(len(request.prompt) + len(made)))
                self._close(request_id)
                continue
            if made or room < request.max_tokens:
                request = replace(
                    request, output=list(made), max_tokens=min(request.max_tokens, room)
                )
            length = len(request.prompt) + request.max_tokens
            lanes = [lane for lane in lanes if lane.capacity.max_model_len >= length]
            lane = ticket.lane = _best_lane(lanes, request)
            lane.held.add(request_id)
            if ticket.strikes >= SUSPECT_STRIKES:
                lane.on_trial = ticket
            batches[lane].append(request)
        for lane, requests in batches.items():
            lane.replica.submit(requests)

    def _free_lanes(self) -> list[_Lane]:
        return [lane for lane in self._lanes.values() if lane.on_trial is None]


def _best_lane(lanes: list[_Lane], request: Request) -> _Lane:
    if len(lanes) == 1:
        return lanes[0]
    hashes = block_hashes(request)

    def cost(lane: _Lane) -> int:
        return len(lane.held) * _TOKENS_AN_OPEN_REQUEST - lane.prefixes.cached_tokens(hashes)

    best = min(lanes, key=cost)
    best.prefixes.remember(hashes)
    return best


def _end_trial(ticket: _Ticket) -> None:
    if ticket.lane and ticket.lane.on_trial is ticket:
        ticket.lane.on_trial = None


def _no_longer_fits(length: int) -> InspanError:
    return InspanError(
        Cause.KV_CACHE_TOO_SMALL,
        f"Since a restart, the cache is too small for this request's {length:,} tokens.",
        "Shorten the prompt, or free the device's memory and start the server again.",
    )
