"""The worker process."""

import sys

from inspan.core.channel import ChannelClosed
from inspan.core.errors import Cause, InspanError
from inspan.core.heart import Heart
from inspan.core.last_words import report_failure
from inspan.core.messages import EngineToWorker
from inspan.core.process import channel_to_parent, die_with_parent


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
        report_failure(engine, error, "The worker")
        return 1
    return 0


def _require_torch() -> None:
    fix = "Install PyTorch 2.9 or later, in the build for your card."
    try:
        import torch
    except (ImportError, OSError) as error:
        raise InspanError(Cause.MISSING_MODULE, f"torch cannot be imported: {error}", fix) from None
    if torch.__version__ < "2.9":  # torch's version type compares as a version
        raise InspanError(Cause.VERSION_SKEW, f"PyTorch {torch.__version__} is too old.", fix)


if __name__ == "__main__":
    sys.exit(main())
