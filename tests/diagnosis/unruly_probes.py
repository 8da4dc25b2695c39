"""A probe process on three pretended GPUs: one that aborts, one that hangs and one that works."""

import os
import resource
import time

from inspan.core.ipc.process import run_child
from inspan.diagnosis.probe_messages import Describe, Gpu, Outcome, Probe, TorchFacts

FACTS = TorchFacts({"torch": "2.9.1"}, "AMD", (Gpu("AMD GPU", "gfx906", 1 << 34),) * 3)


def serve(doctor):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for order in doctor:
        if order == Probe("matrix product", (0,)):
            os.write(2, b"rocBLAS error: Cannot read /lib/TensileLibrary.dat: Illegal seek\n")
            os.abort()
        if order == Probe("tensor", (1,)):
            time.sleep(600)
        doctor.send(FACTS if order == Describe() else Outcome("passed"))


run_child("The probe", Describe | Probe, serve)
