"""The sizes of the pools, which all ranks of a replica must agree on."""

from collections.abc import Callable

from msgspec.structs import replace

from inspan.core.messages import Capacity, Load
from inspan.worker import sizing
from inspan.worker.caches import Caches
from inspan.worker.peers import Peers


def fit_cache(
    load: Load,
    limits: Capacity,
    caches: Caches,
    memory: sizing.Memory,
    peers: Peers,
    notify: Callable[[str], None],
) -> Capacity:
    settings, token_bytes = load.settings, caches.token_bytes
    if limits.states:
        slots = limits.max_num_seqs
        cells = sizing.state_cells(settings, slots, caches.cell_bytes, sum(token_bytes), memory)
        cells = peers.least("states", cells)
        slots = sizing.fit_slots(settings, slots, cells, notify)
        limits = replace(limits, states=cells, max_num_seqs=slots)
        memory = memory.without(cells * caches.cell_bytes)

    pages = sizing.cache_pages(settings, sum(token_bytes), memory)
    window_pages = pages if limits.window else 0
    if limits.window:
        if not settings.num_gpu_blocks_override:
            pages, window_pages = sizing.split_pages(pages, token_bytes, limits)
        window_pages = peers.least("window pages", window_pages)
    pages = peers.least("pages", pages)
    # A stage with no attention layer would say that the cache takes no memory.
    each = token_bytes.full or token_bytes.window
    each = max(map(int, peers.share("token bytes", str(each))))
    length = sizing.fit_length(settings, limits.max_model_len, pages, each, notify, load.is_restart)
    return replace(limits, max_model_len=length, pages=pages, window_pages=window_pages)
