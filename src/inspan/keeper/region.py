"""A run of addresses that never moves, with a keeper's memory behind it."""

import mmap
import os

from inspan.keeper.drivers import GRAIN, Driver, new_memory
from inspan.keeper.link import KeeperLink

_ALIGN = 512  # as torch's allocator does, so that kernels are specialised alike
_LEAST_GROWTH = 16 * GRAIN  # each piece costs the keeper a descriptor


class Region:
    """It grows a piece at a time. A piece is named by its place and size, so a process that takes
    the same sizes in the same order finds the same memory. That one may only read it, at first.
    """

    def __init__(
        self, driver: Driver, keeper: KeeperLink, name: str, most: int, is_inherited: bool
    ) -> None:
        self.used = 0
        self.size = 0
        self.is_inherited = is_inherited
        self._driver = driver
        self._keeper = keeper
        self._name = name
        self._most = most + -most % GRAIN + _LEAST_GROWTH
        self._pieces: list[tuple[int, int]] = []
        self.address = driver.reserve(self._most)

    def __contains__(self, address: int) -> bool:
        return 0 <= address - self.address < self.used

    def take(self, size: int) -> int:
        """The address of so many more bytes."""
        start = self.used
        end = start + size + -size % _ALIGN
        if end > self.size:
            growth = end - self.size + -(end - self.size) % _LEAST_GROWTH
            if self.size + growth > self._most:
                raise MemoryError(f"{end:,} bytes are more than the device has")
            self._back(self.size, growth)
            self._pieces.append((self.size, growth))
            self.size += growth
        self.used = end
        return self.address + start

    def protect(self, is_writable: bool) -> None:
        for offset, size in self._pieces:
            self._driver.protect(self.address + offset, size, is_writable)

    def release(self) -> None:
        """The memory is free once no other process maps it."""
        for offset, size in self._pieces:
            self._driver.unmap(self.address + offset, size)
        self._keeper.drop(self._name)

    def renew(self) -> None:
        """After `release`: new memory at the same addresses, so that graphs stay right."""
        self.is_inherited = False
        for piece in self._pieces:
            self._back(*piece)

    def _back(self, offset: int, size: int) -> None:
        name = f"{self._name}{offset}+{size}"
        descriptor = self._keeper.get(name) if self.is_inherited else self._driver.create(size)
        if descriptor is None:
            raise FileNotFoundError(f"the keeper has no {name}")
        try:
            self._driver.map(self.address + offset, size, descriptor)
            self._driver.protect(self.address + offset, size, not self.is_inherited)
            if not self.is_inherited:
                self._keeper.put(name, descriptor)
        finally:
            os.close(descriptor)


def has_named_memory(keeper: KeeperLink | None, name: str, size: int) -> bool:
    descriptor = keeper.get(f"{name}#{size}") if keeper else None
    if descriptor is not None:
        os.close(descriptor)
    return descriptor is not None


def named_memory(keeper: KeeperLink | None, name: str, size: int) -> tuple[mmap.mmap, bool]:
    """Host memory, and whether it is fresh, and so all zeros. Without a keeper it always is."""
    if keeper is None:
        return mmap.mmap(-1, size, mmap.MAP_PRIVATE), True
    found = keeper.get(f"{name}#{size}")
    descriptor = new_memory(size) if found is None else found
    try:
        if found is None:
            keeper.drop(f"{name}#")  # of another size
            keeper.put(f"{name}#{size}", descriptor)
        return mmap.mmap(descriptor, size), found is None
    finally:
        os.close(descriptor)
