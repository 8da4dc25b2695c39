"""A probe process on three pretended GPUs: one that aborts, one that hangs and one that works."""

import os
import resource
import time

from inspan.core.channel import wait
from inspan.core.process import channel_to_parent, die_with_parent
from inspan.diagnosis.probe_messages import Gpu, Outcome, Probe, TorchFacts

die_with_parent()
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
doctor = channel_to_parent(Probe)
doctor.send(TorchFacts({"torch": "2.9.1"}, "AMD", (Gpu("AMD GPU", "gfx906", 1 << 34),) * 3))
while True:
    wait([doctor], None)
    for probe in doctor.receive():
        if probe == Probe("matrix product", (0,)):
            os.write(2, b"rocBLAS error: Cannot read /lib/TensileLibrary.dat: Illegal seek\n")
            os.abort()
        if probe == Probe("tensor", (1,)):
            time.sleep(600)
        doctor.send(Outcome("passed"))
