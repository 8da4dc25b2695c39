"""Copying pages between host memory and the files of `--kv-disk-dir`."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from inspan.core.protocol.tiers import Transfer, Transferred
from inspan.worker.tiers.files import PageFiles
from inspan.worker.tiers.host import HostPages

_THREADS = 8  # a checksum is slower than a good disk


class Disk:
    """A call to a disk may return at any later time, or never.

    So it uses a buffer of its own. Host memory is touched, and an answer is sent, only under a lock
    and only if the scheduler that asked is still there.
    """

    def __init__(
        self,
        open_files: Callable[[int], PageFiles],
        hosts: list[HostPages | None],
        answer: Callable[[Transferred], None],
    ) -> None:
        self.life = 0
        self._open_files = open_files
        self._hosts = hosts
        self._answer = answer
        self._files: dict[int, PageFiles] = {}
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(_THREADS, "disk")

    def abandon(self) -> None:
        """All that was asked for so far."""
        with self._lock:
            self.life += 1

    def carry_out(self, transfer: Transfer, life: int) -> None:
        answer = Transferred(transfer.number)
        try:
            if life == self.life:
                self._fill_in(answer, transfer, life)
        except OSError as error:
            answer.failed, answer.problem = transfer.lower, _problem(transfer, error)
        with self._lock:
            if life == self.life:
                self._answer(answer)

    def _fill_in(self, answer: Transferred, transfer: Transfer, life: int) -> None:
        pool, host, is_read = transfer.pool, self._hosts[transfer.pool], transfer.way == "read"
        files = self._files[pool] = self._files.get(pool) or self._open_files(pool)
        if transfer.way == "list":
            answer.listed = files.list(transfer.date)
            return
        if host and host.prepare(transfer.upper, 0 if is_read else None):
            raise OSError(0, "The host is short of memory")
        if not is_read:
            files.make_room(max(transfer.lower))

        def move(upper: int, lower: int, name: bytes) -> None:
            own = host.bytes_of(upper).numpy() if host else np.empty(0, np.uint8)
            try:
                content = np.frombuffer(files.read(lower, name), np.uint8) if is_read else own
                with self._lock:
                    if life != self.life:
                        return
                    if is_read:
                        own[:] = content
                        return
                    content = own.copy()
                files.write(lower, name, transfer.date, content.data)
            except OSError as error:
                answer.failed.append(lower)
                answer.problem = _problem(transfer, error)

        list(self._threads.map(move, transfer.upper, transfer.lower, transfer.names))


def _problem(transfer: Transfer, error: OSError) -> str:
    what = "written" if transfer.way == "write" else "read"
    return f"Pages in --kv-disk-dir could not be {what}, which costs only time: {error.strerror}."
