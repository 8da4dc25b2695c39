"""Makes a worker take its CPU for a card across a bus.

If they are set, the card has CARD_BYTES, and a rank takes WORKING_BYTES beside its kept weights.
"""

import os
import sys


def on_audit(event, arguments):
    if event == "import" and arguments[0] == "inspan.worker.start.startup":
        from inspan.worker.device import Bytes, Device

        Device.is_discrete = True
        if size := int(os.environ.get("CARD_BYTES", 0)):
            Device.memory = lambda _: Bytes(size, size)
        if working := int(os.environ.get("WORKING_BYTES", 0)):
            Device.taken = lambda _, before, weight_bytes: weight_bytes + working


if sys.orig_argv[-1] == "inspan.worker":
    sys.addaudithook(on_audit)
