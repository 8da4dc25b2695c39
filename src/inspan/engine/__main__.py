"""The engine process."""

import contextlib
import signal
import sys

from inspan.core.channel import ChannelClosed
from inspan.core.heart import Heart
from inspan.core.last_words import report_failure
from inspan.core.messages import FrontToEngine
from inspan.core.process import channel_to_parent, die_with_parent
from inspan.engine.front_link import FrontLink
from inspan.engine.launcher import open_launcher
from inspan.engine.supervisor import Supervisor


def main() -> int:
    die_with_parent()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # unwinds, which ends the workers
    channel = channel_to_parent(FrontToEngine)
    heart = Heart(channel)
    try:
        front = FrontLink(channel, heart)
        start = front.await_start()
        launcher = open_launcher(start.settings, start.replica, front.notify)
        with contextlib.closing(launcher):
            Supervisor(front, launcher, start).run()
    except ChannelClosed:
        return 0
    except Exception as error:
        report_failure(channel, error, "The engine")
        return 1
    finally:
        signal.signal(signal.SIGTERM, lambda *_: None)  # an exit handler would print the SystemExit


if __name__ == "__main__":
    sys.exit(main())
