"""How many pages of each pool the tiers have. Pure."""

from inspan.core.errors import Cause, InspanError
from inspan.core.protocol.pools import Capacity, Costs
from inspan.core.protocol.tiers import DISK_ENTRY_BYTES, Tiers
from inspan.core.settings import DEFAULT_DISK_GIB, Settings

_GIB = 1 << 30
_SHARE_OF_FREE = 0.25  # for all the models and replicas together
_DISK_FILL = 0.99  # files are rounded up to blocks
_MOST_PAGES = 1 << 20  # of a pool, since each costs the engine some hundred bytes


def fit_tiers(
    settings: Settings,
    capacity: Capacity,
    ranks: list[Costs],
    binding: str,
    models: int,
    machines: int = 1,
) -> Tiers | None:
    """Each tier is divided among the pools as the device is."""
    page_bytes = tuple(
        sum(size for rank in ranks for keeps, size in rank.page_bytes if keeps == pool.keeps)
        for pool in capacity.pools
    )
    device = sum(pool.size * size for pool, size in zip(capacity.pools, page_bytes, strict=True))
    if not (device and settings.enable_prefix_caching) or settings.kv_offloading_size == 0:
        return None
    sharers, free = models * settings.data_parallel_size, min(rank.host_free for rank in ranks)
    if settings.kv_offloading_size is None:
        # A CPU's pools have yet to take their memory. So has a GPU's that shares the host's.
        promised = device * any(rank.memory.is_hosts for rank in ranks) // machines
        host_bytes = max(free - promised, 0) * _SHARE_OF_FREE / sharers
    elif (host_bytes := settings.kv_offloading_size * _GIB) > free * machines:
        raise InspanError(
            Cause.HOST_OUT_OF_MEMORY,
            f"--kv-offloading-size is {settings.kv_offloading_size:g} GiB, and "
            f"{free * machines / _GIB:.2f} GiB of host memory is free.",
            "Lower it, or leave it out.",
        )

    def sizes(ratio: float) -> tuple[int, ...]:
        return tuple(min(int(pool.size * ratio), _MOST_PAGES) for pool in capacity.pools)

    disk: tuple[int, ...] = ()
    if settings.kv_disk_dir:
        disk_bytes = (settings.kv_disk_size or DEFAULT_DISK_GIB) * _GIB * _DISK_FILL / sharers
        index_bytes = DISK_ENTRY_BYTES * len(ranks) * sum(pool.size for pool in capacity.pools)
        disk = sizes(disk_bytes / (device + index_bytes))
    return Tiers(binding, page_bytes, sizes(host_bytes / device), disk)


def describe_tiers(capacity: Capacity) -> str:
    """In tokens, to follow the device's. Empty without any."""
    if not (tiers := capacity.tiers):
        return ""
    disk = f", and {tiers.disk[0] * capacity.page_size:,} on disk" if tiers.disk else ""
    return f" Up to {tiers.host[0] * capacity.page_size:,} can wait in host memory{disk}."
