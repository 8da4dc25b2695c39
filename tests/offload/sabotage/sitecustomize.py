"""Makes a worker take its CPU for a card across a bus, with CARD_BYTES of memory if that is set."""

import os
import sys


def on_audit(event, arguments):
    if event == "import" and arguments[0] == "inspan.worker.start.startup":
        from inspan.worker.device import Bytes, Device

        Device.is_discrete = True
        if size := int(os.environ.get("CARD_BYTES", 0)):
            Device.memory = lambda _: Bytes(size, size)


if sys.orig_argv[-1] == "inspan.worker":
    sys.addaudithook(on_audit)
