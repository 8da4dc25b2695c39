"""The worker process."""

import sys

from inspan.core.channel import ChannelClosed
from inspan.core.heart import Heart
from inspan.core.last_words import report_failure
from inspan.core.messages import EngineToWorker
from inspan.core.process import channel_to_parent, die_with_parent
from inspan.diagnosis.startup import broken_torch, diagnosed, require_recent_torch


def main() -> int:
    die_with_parent()
    engine = channel_to_parent(EngineToWorker)
    heart = Heart(engine)
    try:
        _require_torch()
        from inspan.worker.loop import serve

        serve(engine, heart)
    except ChannelClosed:
        pass
    except Exception as error:
        heart.beat()
        report_failure(engine, diagnosed(error), "The worker")
        return 1
    return 0


def _require_torch() -> None:
    try:
        import torch
    except Exception as error:
        raise broken_torch(error) from None
    require_recent_torch(torch.__version__)


if __name__ == "__main__":
    sys.exit(main())
