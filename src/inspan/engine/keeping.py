"""The engine's part in kept memory: room for a spare, and the ledgers of finished pages."""

from collections.abc import Callable

from msgspec.structs import replace

from inspan.core.errors import InspanError
from inspan.core.protocol.keeping import KeeperAddress
from inspan.core.protocol.pools import Capacity, Costs
from inspan.keeper.link import CACHE, TIER, KeeperLink, keeper_failed
from inspan.keeper.region import named_memory
from inspan.scheduler.ledger import Ledger, ledger_bytes

_LEAST_SHARE_LEFT = 0.75  # of each pool
_GPU_SPARES_HOST_BYTES = 2 << 30  # twice what one takes, so that the host is not left with none


def beside_spare(ranks: list[Costs], fit: Callable[[list[Costs]], Capacity]) -> list[Costs] | None:
    """The costs with a spare's taken off, unless that would cost context or much of the cache."""
    reduced = []
    for rank in ranks:
        memory = rank.memory
        free = memory.free - rank.spare_bytes * memory.sharers
        if free < 0 or (memory.is_gpu and rank.host_free < _GPU_SPARES_HOST_BYTES * len(ranks)):
            return None
        memory = replace(memory, free=free, taken=memory.taken + rank.spare_bytes)
        reduced.append(replace(rank, memory=memory))
    try:
        alone, beside = fit(ranks), fit(reduced)
    except InspanError:
        return None
    pools = zip(beside.pools, alone.pools, strict=True)
    has_room = all(pool.size >= _LEAST_SHARE_LEFT * whole.size for pool, whole in pools)
    return reduced if has_room and beside.max_model_len == alone.max_model_len else None


def open_ledgers(address: KeeperAddress, capacity: Capacity) -> list[Ledger]:
    """One for each pool, and then for each of the host's."""
    keeper, host = KeeperLink(address), capacity.tiers.host if capacity.tiers else ()
    try:
        return [
            Ledger(named_memory(keeper, f"{place}ledger-{index}", ledger_bytes(size))[0])
            for place, sizes in ((CACHE, [pool.size for pool in capacity.pools]), (TIER, host))
            for index, size in enumerate(sizes)
        ]
    except OSError as error:
        raise keeper_failed(error) from None


def drop_tiers(addresses: list[KeeperAddress]) -> None:
    """The first has the ledgers, which must not outlive the pages."""
    try:
        for address in addresses:
            KeeperLink(address).drop(TIER)
    except OSError as error:
        raise keeper_failed(error) from None
