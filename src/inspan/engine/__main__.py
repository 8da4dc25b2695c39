"""The engine process."""

import contextlib
import signal
import sys

from inspan.core.ipc.channel import Channel
from inspan.core.ipc.heartbeat import Heartbeat
from inspan.core.ipc.process import run_child
from inspan.core.protocol.messages import FrontToEngine
from inspan.engine.front_link import FrontLink
from inspan.engine.launcher import open_launcher
from inspan.engine.supervisor import Supervisor


def _serve(channel: Channel[FrontToEngine]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # unwinds, which ends the workers
    try:
        front = FrontLink(channel, Heartbeat(channel))
        start = front.await_start()
        launcher = open_launcher(start.settings, start.replica, front.notify)
        with contextlib.closing(launcher):
            Supervisor(front, launcher, start).run()
    finally:
        signal.signal(signal.SIGTERM, lambda *_: None)  # an exit handler would print the SystemExit


if __name__ == "__main__":
    run_child("The engine", FrontToEngine, _serve)
