"""The recovery policy: what follows an incident. No I/O, no clock, and no reading of prose.

A request that was being computed gets a strike, and loses its strikes by making progress. A hung
kernel looks like a hung link, so both are suspected at once: the route is tested again, then left,
and a request is condemned only once it has also hung, alone, on the plainest route. That clears the
routes that were left on its account. Only the groups that an incident involves are suspected.
"""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from inspan.core.errors import Cause
from inspan.core.protocol.messages import Incident
from inspan.core.protocol.ranks import (
    PLAINEST,
    Group,
    GroupRung,
    LinkRoute,
    RouteAdvice,
    describe_groups,
)
from inspan.core.settings import DEFAULT_GPU_SHARE, Settings

Inheritance = Literal["nothing", "weights", "cache"]
SUSPECT_STRIKES = 2  # it goes back first, and the others wait until it has made progress
GUILTY_STRIKES = 3  # it runs alone, and fails if it breaks the replica then
_CALM_SECONDS = 600.0  # after which earlier restarts no longer count
_DOUBT_SECONDS = 86400.0  # a route that breaks twice in this time is left
_RESTARTS_BEFORE_PLAINEST = 3
_RESTARTS_BEFORE_ALL_PLAINEST = 5  # finding the broken groups one by one could use up the restarts
_RESTARTS_BEFORE_RELOADING = 2  # in a row, after which kept memory may be the cause
_LEAST_STEP_TOKENS = 256
_LEAST_GPU_SHARE = 0.3
_GPU_SHARE_STEP = 0.05
_FINAL_CAUSES = (Cause.BAD_SETTING, Cause.MODEL_DAMAGED)  # no restart mends these
_MEMORY_CAUSES = (Cause.GPU_OUT_OF_MEMORY, Cause.KV_CACHE_TOO_SMALL)
_LINK_CAUSES = (
    Cause.MEMLOCK_LIMIT,
    Cause.P2P_BROKEN,
    Cause.PCIE_ATOMICS_MISSING,
    Cause.RDMA_MISCONFIGURED,
    Cause.SHM_TOO_SMALL,
    Cause.TRANSPORT_BROKEN,
    Cause.WRONG_INTERFACE,
)


class History(Struct, frozen=True):
    """All that a replica has learnt. It outlives the replica's engines."""

    settings: Settings  # for the next start, as is `advice`
    advice: RouteAdvice = RouteAdvice()
    has_worked: bool = False
    step_tokens: int = 2048  # the most in a step: a guess, until it has worked
    restarts: int = 0  # in a row
    must_prove: bool = False  # that it can end a request, before it is given any
    last_incident: float = 0.0
    doubted: dict[Group, tuple[LinkRoute, float]] = {}  # the route that broke last, and when
    plainest_broke: tuple[Group, ...] = ()  # in these restarts, with no request to blame
    avoided_before: tuple[GroupRung, ...] = ()  # what was avoided before the present suspects came
    is_tight: bool = False  # so weights that only just fit the card leave it

    def after_start(self, step_tokens: int) -> "History":
        return replace(self, has_worked=True, step_tokens=step_tokens)

    def after_request(self) -> "History":
        """A replica that gets work done between its restarts is not in an endless loop."""
        return replace(self, restarts=0, must_prove=False, plainest_broke=())


class Decision(Struct, frozen=True):
    history: History
    suspects: tuple[int, ...] = ()  # the requests that get a strike
    culprit: int | None = None  # the one of them that fails
    remedy: str = ""  # what the next start does differently, for the user
    gives_up: bool = False
    inherits: Inheritance = "nothing"  # at most, from the keepers


def decide(
    history: History, incident: Incident, strikes: Mapping[int, int], now: float
) -> Decision:
    """`strikes` has every request that the replica held, with its strikes so far."""
    computing = strikes if incident.computing is None else incident.computing
    suspects = tuple(request for request in computing if request in strikes)
    worst = max((strikes[request] + 1 for request in suspects), default=0)
    is_link = incident.is_link or incident.cause in _LINK_CAUSES or incident.during == "connecting"
    groups = incident.involved if is_link else ()  # that are under suspicion
    advice = history.advice
    exhausted = advice.plainest + history.plainest_broke
    may_be_the_link = history.settings.transport == "auto" and any(
        group not in exhausted and incident.routes[group] != PLAINEST for group in groups
    )
    restarts = history.restarts if now - history.last_incident <= _CALM_SECONDS else 0
    standing = RouteAdvice(advice.avoid, plainest=advice.plainest if restarts else ())
    after = replace(history, restarts=restarts + 1, last_incident=now, advice=standing)

    if worst >= GUILTY_STRIKES and len(strikes) == 1 and not may_be_the_link:
        cleared = RouteAdvice(history.avoided_before)
        after = replace(after, restarts=0, must_prove=True, advice=cleared, doubted={})
        back = "Going back to the fastest transport." if groups and advice != cleared else ""
        inherits: Inheritance = "nothing" if groups or advice != cleared else "weights"
        return Decision(after, suspects, suspects[0], back, inherits=inherits)

    remedy = ""
    if _calls_for_offloading(history, incident):
        after = replace(after, is_tight=True, restarts=1)
        remedy = "Going on with some weights in host memory."
    elif incident.cause == Cause.GPU_OUT_OF_MEMORY:
        after, remedy = _use_less_memory(after, incident)
    elif incident.cause == Cause.KEEPER_FAILED:
        if not history.has_worked or restarts >= _RESTARTS_BEFORE_RELOADING:
            after = replace(after, settings=replace(history.settings, keeper=False))
            remedy = "Going on with --no-keeper."
    elif incident.during == "capturing" and not history.settings.enforce_eager:
        after = replace(after, settings=replace(history.settings, enforce_eager=True))
        remedy = "Going on with --enforce-eager."
    elif groups and suspects and set(groups) <= set(advice.plainest):
        after = replace(after, advice=RouteAdvice(advice.avoid, plainest=advice.plainest))
    elif groups:
        broke = tuple(group for group in groups if group in advice.plainest and not suspects)
        after = replace(after, plainest_broke=history.plainest_broke + broke)
        after, remedy = _doubt(after, incident, worst, now)
    elif incident.involved and incident.during == "warming up" and not restarts:
        after, remedy = _doubt(after, incident, worst, now)  # NCCL connects at its first use
    if worst <= 1:  # no earlier suspect is left, and without any this lesson stands too
        after = replace(after, avoided_before=advice.avoid if suspects else after.advice.avoid)
    is_hopeless = incident.cause in _FINAL_CAUSES or not (history.has_worked or remedy)
    gives_up = is_hopeless or after.restarts > history.settings.max_restarts
    if remedy or groups or after.advice.plainest != advice.plainest:
        inherits = "nothing"  # a spare has the old settings and links
    elif incident.is_contained:
        inherits = "cache"
    else:
        inherits = "weights" if restarts < _RESTARTS_BEFORE_RELOADING else "nothing"
    return Decision(after, suspects, None, "" if gives_up else remedy, gives_up, inherits)


def _doubt(history: History, incident: Incident, strikes: int, now: float) -> tuple[History, str]:
    """`strikes` are those of the worst suspect, counting this one."""
    before, routes = history.advice, incident.routes
    is_persistent = history.restarts >= _RESTARTS_BEFORE_PLAINEST or strikes >= GUILTY_STRIKES
    can_move = history.settings.transport == "auto"
    doubted, left, retest = dict(history.doubted), [], []
    for group in incident.involved:
        route = routes[group]
        last, when = doubted.get(group, (None, now))
        is_repeat = last == route and now - when <= _DOUBT_SECONDS
        doubted[group] = route, now
        # Either of a route's two transports may be the one, so both are doubted.
        rungs = [(group, rung) for rung in route.rungs]
        if not (is_repeat or (is_persistent and can_move)):
            retest += rungs
        elif can_move:
            left += [rung for rung in rungs if rung not in before.avoid]
    wanted = list(before.plainest)
    if is_persistent and can_move:
        wanted += routes if history.restarts >= _RESTARTS_BEFORE_ALL_PLAINEST else incident.involved
    plainest = tuple(g for g in routes if g in wanted and g not in history.plainest_broke)
    advice = RouteAdvice(before.avoid + tuple(left), tuple(retest), plainest)

    changes = {
        "Moving to tcp": [group for group in plainest if group not in before.plainest],
        "Moving to the next transport": [group for group, _ in left if group not in plainest],
        "Testing the transport again": [group for group, _ in retest],
    }
    remedies = [
        f"{what}."
        if set(groups) == set(routes)
        else f"{what} for {describe_groups(dict.fromkeys(groups))}."
        for what, groups in changes.items()
        if groups
    ]
    return replace(history, advice=advice, doubted=doubted), " ".join(remedies)


def _calls_for_offloading(history: History, incident: Incident) -> bool:
    """Only a start can tell whether weights that nearly fill the card leave it enough."""
    if history.has_worked or history.is_tight or not incident.could_offload:
        return False
    return incident.cause in _MEMORY_CAUSES and incident.during not in ("capturing", "serving")


def _use_less_memory(history: History, incident: Incident) -> tuple[History, str]:
    if incident.during not in ("compiling", "warming up", "capturing", "serving"):
        return history, ""  # the weights or a cache of the user's size do not fit
    settings, flags = history.settings, []
    step_tokens = (settings.max_num_batched_tokens or history.step_tokens) // 2
    if step_tokens >= _LEAST_STEP_TOKENS:
        settings = replace(settings, max_num_batched_tokens=step_tokens)
        flags.append(f"--max-num-batched-tokens {step_tokens}")
    share = round((settings.gpu_memory_utilization or DEFAULT_GPU_SHARE) - _GPU_SHARE_STEP, 2)
    has_cache = incident.during in ("capturing", "serving")
    is_sized = settings.num_gpu_blocks_override or settings.kv_cache_memory_bytes
    if has_cache and not is_sized and share >= _LEAST_GPU_SHARE:
        settings = replace(settings, gpu_memory_utilization=share)
        flags.append(f"--gpu-memory-utilization {share}")
    return replace(history, settings=settings), f"Going on with {' '.join(flags)}." if flags else ""
