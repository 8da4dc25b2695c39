"""On PYTHONPATH, this breaks rank 1's transports as SABOTAGE says: "shm=hang,gloo=wrong".

SABOTAGE_MACHINES, such as "0011", puts the ranks on machines. While the file SABOTAGE_CUT exists,
the group that it names cannot use shared memory.
"""

import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

FAULTS = dict(part.split("=") for part in os.environ.get("SABOTAGE", "").split(",") if part)


def sabotage(group, transport_of):
    healthy = group.all_reduce

    def all_reduce(self, x):
        fault = FAULTS.get(transport_of(self)) if self._group_rank == 1 else None
        if fault == "hang":
            time.sleep(3600)
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        healthy(self, x)
        if fault == "wrong" and x.nbytes >= 1 << 20:
            x.view(-1)[-1] += 1

    group.all_reduce = all_reduce


def refuse(*_, cause="transport-broken", **__):
    from inspan.core.errors import InspanError

    raise InspanError(cause, "It refuses to connect.", "")


def cut_one_group(group, cut):
    from inspan.transport.wires.wire import peer_lost

    join, healthy = group.__init__, group.all_reduce

    def init(self, transport, bootstrap, ranks):
        join(self, transport, bootstrap, ranks)
        self.name = type(self._other).__name__ == "ShmWire" and str(ranks)

    def all_reduce(self, x):
        if cut.exists() and cut.read_text() == self.name:
            raise peer_lost(1 - self._group_rank)
        healthy(self, x)

    group.__init__, group.all_reduce = init, all_reduce


def spread_ranks(event, arguments):
    # Waits for the engine's own imports, so that its path is set.
    if event == "import" and arguments[0] == "inspan.engine.supervisor":
        from msgspec.structs import replace

        from inspan.engine.launcher import LocalLauncher

        place = LocalLauncher.__init__

        def init(self, *given):
            place(self, *given)
            places = zip(self.ranks, os.environ["SABOTAGE_MACHINES"], strict=True)
            self.ranks = tuple(replace(rank, machine=int(machine)) for rank, machine in places)

        LocalLauncher.__init__ = init


if "SABOTAGE_MACHINES" in os.environ and sys.orig_argv[-1] == "inspan.engine":
    sys.addaudithook(spread_ranks)
if sys.orig_argv[-1].startswith("inspan.worker"):
    from inspan.transport.gloo import GlooGroup
    from inspan.transport.wire_group import WireGroup

    sabotage(GlooGroup, lambda _: "gloo")
    sabotage(WireGroup, lambda group: type(group._other).__name__.removesuffix("Wire").lower())
    if "SABOTAGE_CUT" in os.environ:
        cut_one_group(WireGroup, Path(os.environ["SABOTAGE_CUT"]))
    if FAULTS.get("gloo") == "refuse":
        GlooGroup.__init__ = partial(refuse, cause="missing-module")  # which spoils no probe
    if FAULTS.get("shm") == "refuse":
        from inspan.transport.wires.shm import ShmWire

        ShmWire.__init__ = refuse
