"""Verdicts kept between starts. They only save time, so reading and writing may fail freely.

Each has a file of its own, replaced whole, so replicas that start together need no lock.
"""

import contextlib
import subprocess
import time
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path

import msgspec

from inspan.core.cache import cache_folder, write_whole
from inspan.core.errors import Cause, Fault
from inspan.core.protocol.ranks import DeviceFacts, LinkRoute, Rank
from inspan.core.settings import Settings
from inspan.core.version import __version__
from inspan.diagnosis.machine import sysfs
from inspan.diagnosis.probe_messages import TIMED_BYTES
from inspan.engine.ladder.rungs import Members
from inspan.engine.ladder.verdict import Verdict

_FOLDER = "links-v1"
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_NETWORK_FAILURE_SECONDS = 86400.0  # a cable or a switch is mended without any fact changing
_FROZE = Fault(
    Cause.P2P_BROKEN.value,
    "The machine went down while this was being tested.",
    "Boot with iommu=pt and turn ACS off in the firmware.",
)


class _Record(msgspec.Struct, frozen=True):
    verdict: Verdict
    unfinished_in_boot: str | None = None


class VerdictCache:
    """Those of one group, which are also those of any group that is alike."""

    def __init__(self, settings: Settings, members: Members) -> None:
        places = [
            (rank.machine, rank.address, rank.interface, _card(rank, found, members))
            for rank, found in zip(members.ranks, members.facts, strict=True)
        ]
        layout = (len(places) if members.is_stage else 1, settings.enforce_eager)
        self._fingerprint = (__version__, places, members.facts, layout)
        self._is_spread = members.is_spread

    def recall(self, route: LinkRoute, only_freezes: bool = False) -> Verdict | None:
        path = self._path(route)
        record = _read(path)
        if record is None or record.verdict.route != route:
            return None
        verdict = record.verdict
        if record.unfinished_in_boot is not None:  # in this boot, another replica is at it
            return None if record.unfinished_in_boot.strip() == _boot() else verdict
        if only_freezes:
            return None
        with contextlib.suppress(OSError):
            is_old = time.time() - path.stat().st_mtime > _NETWORK_FAILURE_SECONDS
            if verdict.fault and self._is_spread and is_old:
                return None
        return verdict if verdict.fault or tuple(verdict.seconds) == TIMED_BYTES else None

    def keep(self, verdict: Verdict) -> None:
        _write(self._path(verdict.route), _Record(verdict))

    def forget(self, route: LinkRoute) -> None:
        with contextlib.suppress(OSError):
            self._path(route).unlink()

    @contextlib.contextmanager
    def risking(self, route: LinkRoute) -> Iterator[None]:
        """Peer-to-peer copies can freeze a whole machine, so write that down beforehand.

        A shell takes the note away when its input closes, so even SIGKILL does not leave it.
        """
        path = self._path(route)
        command = ["/bin/sh", "-c", 'read -r _; rm -f -- "$0" 2> /dev/null', str(path)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
            _write(path, _Record(Verdict(route, _FROZE), _boot()))
            yield

    def key(self, route: LinkRoute) -> str:
        whole = msgspec.json.encode((self._fingerprint, route), order="sorted")
        return sha256(whole).hexdigest()[:32]

    def _path(self, route: LinkRoute) -> Path:
        return cache_folder() / _FOLDER / f"{self.key(route)}.json"


def _card(rank: Rank, found: DeviceFacts, members: Members) -> int | str | None:
    """Its slot matters to peer-to-peer copies, which a pair across machines does not make."""
    if rank.device is None or not found.gpus:
        return None
    is_by_model = members.is_spread and not members.is_stage
    return dict(enumerate(found.gpus)).get(rank.device) if is_by_model else rank.device


def forget_failures() -> None:
    """Those of every layout, since `inspan links` tests only one."""
    with contextlib.suppress(OSError):
        for path in (cache_folder() / _FOLDER).glob("*.json"):
            record = _read(path)
            if record is None or record.verdict.fault:
                path.unlink(missing_ok=True)


def _read(path: Path) -> _Record | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=_Record)
    except (OSError, ValueError, msgspec.DecodeError):
        return None


def _write(path: Path, record: _Record) -> None:
    with contextlib.suppress(OSError):
        write_whole(path, msgspec.json.encode(record))


def _boot() -> str:
    return sysfs.text(_BOOT_ID)
