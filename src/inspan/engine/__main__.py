"""The engine process."""

import sys

from inspan.core.channel import ChannelClosed
from inspan.core.last_words import report_failure
from inspan.core.messages import FrontToEngine, WorkerToEngine
from inspan.core.process import Child, channel_to_parent
from inspan.engine.loop import Engine


def main() -> int:
    front = channel_to_parent(FrontToEngine)
    # Started before the model is known, so that importing torch overlaps with finding it.
    worker: Child[WorkerToEngine] = Child("inspan.worker", WorkerToEngine)
    try:
        Engine(front, worker).run()
    except ChannelClosed:
        pass
    except Exception as error:
        report_failure(front, error, "The engine")
        return 1
    finally:
        worker.stop(grace_seconds=0)  # it holds nothing worth saving
    return 0


if __name__ == "__main__":
    sys.exit(main())
