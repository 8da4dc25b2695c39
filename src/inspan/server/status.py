"""The routes that say how the server is."""

import asyncio
from collections.abc import Collection

from msgspec.structs import asdict

from inspan.core.errors import InspanError
from inspan.core.protocol.pools import POOL_NAMES
from inspan.core.protocol.ranks import groups_in_json
from inspan.core.version import __version__
from inspan.front.replicas.replica import Replica
from inspan.front.replicas.statistics import Tally
from inspan.front.residency.resident import Resident
from inspan.server.endpoint import Route
from inspan.server.errors import HttpError
from inspan.server.exchange import Exchange
from inspan.server.service import Service

_HEALTH_SECONDS = 30.0  # a long prompt's step on a small CPU takes this order of time
_CAPACITY = "max_model_len", "max_num_seqs", "max_num_batched_tokens", "page_size", "pages"


async def health(service: Service, exchange: Exchange) -> None:
    """200 once a device has ended a step for this call, or if the models that are sound sleep."""
    loader = service.catalog.loader
    meant = [one.resident for one in service.catalog.meant_by(exchange.scope)]
    sound = [one for one in meant if one.state != "failed"]
    asked = [one for one in sound if one.is_loaded] or sound or meant
    checks = [asyncio.create_task(_complaint_of(one)) for one in asked]
    try:
        loader.require_started()
        complaints = []
        for check in asyncio.as_completed(checks):
            if not (complaint := await check):
                return await exchange.send_json({"state": loader.state})
            complaints.append(complaint)
        raise complaints[0]
    except InspanError as error:
        raise HttpError(503, str(error), code=error.cause) from None
    finally:
        for task in checks:
            task.cancel()


async def live(service: Service, exchange: Exchange) -> None:
    """For an orchestrator, which should not kill a start or a recovery."""
    state = service.catalog.loader.state
    await exchange.send_json({"state": state}, 503 if state == "failed" else 200)


async def status(service: Service, exchange: Exchange) -> None:
    """The state of each model. For the first, or `?model=`: workers, load and breakdowns."""
    catalog = service.catalog
    service = catalog.meant_by(exchange.scope)[0]
    front = service.front
    model = getattr(front, "model", None)  # absent until it has been found
    tensor_size = front.settings.tensor_parallel_size
    totals = _totals(front.dispatcher.tallies.values())
    await exchange.send_json(
        {
            "state": catalog.loader.state,
            "models": [_summary(one.resident) for one in catalog.services],
            "restarts": front.incidents.count,
            "model": service.model_name,
            "version": __version__,
            "has_chat_template": model and model.chat_template is not None,
            "open_requests": front.open_requests,
            "tokens_a_step": totals["later_tokens"] / totals["gaps"] if totals["gaps"] else None,
            "totals": totals,
            "replicas": [_describe(replica, tensor_size) for replica in front.replicas],
            "incidents": list(front.incidents.latest),
        }
    )


async def load(service: Service, exchange: Exchange) -> None:
    """How many choices are being computed or are waiting."""
    meant = service.catalog.meant_by(exchange.scope)
    await exchange.send_json({"server_load": sum(one.front.open_requests for one in meant)})


async def version(service: Service, exchange: Exchange) -> None:
    await exchange.send_json({"version": __version__})


async def _complaint_of(resident: Resident) -> InspanError | None:
    try:
        await resident.front.require_health(_HEALTH_SECONDS)
    except InspanError as error:
        return error
    return resident.fault.error() if resident.fault else None


def _summary(resident: Resident) -> dict[str, object]:
    front, fault = resident.front, resident.fault
    return {
        "name": resident.name,
        "state": resident.state,
        "open_requests": front.open_requests,
        "held_requests": len(front.dispatcher.deferred),
        "loads": resident.loads,
        "memory_share": front.settings.gpu_memory_utilization,
        "fault": fault and asdict(fault),
    }


def _totals(tallies: Collection[Tally]) -> dict[str, float]:
    """Since the start, so that a reader gets rates and means from two of them."""
    return {
        "prompt_tokens": sum(tally.prompt_tokens for tally in tallies),
        "cached_tokens": sum(tally.cached_tokens for tally in tallies),
        "output_tokens": sum(tally.output_tokens for tally in tallies),
        "expert_hits": sum(tally.expert_hits for tally in tallies),
        "expert_misses": sum(tally.expert_misses for tally in tallies),
        "first_tokens": sum(sum(tally.first_token_seconds.counts) for tally in tallies),
        "first_token_seconds": sum(tally.first_token_seconds.total for tally in tallies),
        "later_tokens": sum(tally.later_tokens for tally in tallies),
        "gaps": sum(sum(tally.gap_seconds.counts) for tally in tallies),
        "gap_seconds": sum(tally.gap_seconds.total for tally in tallies),
    }


def _occupancy(replica: Replica) -> dict[str, int]:
    now = replica.occupancy
    used = dict.fromkeys(POOL_NAMES, 0)
    for pool, count in zip(
        replica.ready.capacity.pools if replica.ready else (), now.used, strict=False
    ):
        used[pool.keeps.name] += count
    counts = {"running": now.running, "waiting": now.waiting, "preemptions": now.preemptions}
    return counts | {f"{name}_used": count for name, count in used.items()}


def _describe(replica: Replica, tensor_size: int) -> dict[str, object]:
    ready = replica.ready
    workers = ready.workers if ready and replica.state == "ready" else []
    return {
        "index": replica.index,
        "state": replica.state,
        "progress": [asdict(phase) for phase in replica.progress.values()],
        "engine_pid": replica.engine_pid,
        **replica.keeping.describe(),
        "transport": ready.transport if ready else "none",
        "groups": groups_in_json(ready.routes if ready else {}),
        "routes": ready.results if ready else [],
        "workers": [asdict(worker) | {"stage": worker.rank // tensor_size} for worker in workers],
        "occupancy": _occupancy(replica),
        "cache_share": replica.cache_share,
        "capacity": ready and {name: getattr(ready.capacity, name) for name in _CAPACITY},
    }


ROUTES = [
    Route("GET", "/health", health),
    Route("GET", "/ping", health),
    Route("POST", "/ping", health),
    Route("GET", "/live", live),
    Route("GET", "/status", status),
    Route("GET", "/load", load),
    Route("GET", "/version", version),
]
