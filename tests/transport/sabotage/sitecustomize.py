"""On PYTHONPATH, this breaks rank 1's transports as SABOTAGE says: "shm=hang,gloo=wrong"."""

import os
import signal
import sys
import time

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


def refuse(*_, **__):
    from inspan.core.errors import InspanError

    raise InspanError("transport-broken", "It refuses to connect.", "")


if sys.orig_argv[-1].startswith("inspan.worker"):
    from inspan.transport.gloo import GlooGroup
    from inspan.transport.wire_group import WireGroup

    sabotage(GlooGroup, lambda _: "gloo")
    sabotage(WireGroup, lambda group: type(group._other).__name__.removesuffix("Wire").lower())
    if FAULTS.get("shm") == "refuse":
        from inspan.transport.wires.shm import ShmWire

        ShmWire.__init__ = refuse
