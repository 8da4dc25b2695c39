"""Each slot's pages in one pool, on the host and on the device."""

import numpy as np
import torch

from inspan.core.messages import Capacity
from inspan.core.step import PageGrant
from inspan.kernels.paged_cache import Ints
from inspan.kernels.toolchain import ceil_div
from inspan.worker.transfer import upload


class PageTable:
    def __init__(self, limits: Capacity, place: torch.device) -> None:
        self._page_size = limits.page_size
        width = ceil_div(limits.max_model_len, limits.page_size)
        self._host = np.zeros((limits.max_num_seqs, width), np.int32)
        self.tensor = torch.from_numpy(self._host).to(place)  # shared on a CPU

    def grant(self, grants: list[PageGrant]) -> None:
        width = self._host.shape[1]
        cells: list[int] = []
        pages: list[int] = []
        for grant in grants:
            first = grant.slot * width + grant.first
            cells += range(first, first + len(grant.pages))
            pages += grant.pages
        update = np.array([cells, pages], np.int32)
        self._host.reshape(-1)[update[0]] = update[1]
        if self.tensor.is_cuda:
            device_cells, device_pages = upload(list(update), self.tensor.device)
            self.tensor.view(-1)[device_cells] = device_pages

    def places(self, slots: Ints, positions: Ints, padded_size: int) -> Ints:
        """Where in the cache each token goes; see `kernels.rope`."""
        pages, offsets = np.divmod(positions, self._page_size)
        places = np.empty(padded_size, np.int32)
        places[: len(slots)] = self._host[slots, pages] * self._page_size + offsets
        places[len(slots) :] = -1
        return places
