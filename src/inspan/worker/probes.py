"""The process in which `inspan doctor` runs code on the devices."""

import contextlib
import sys
from typing import Any

from inspan.core.channel import Channel, ChannelClosed, wait
from inspan.core.last_words import report_failure
from inspan.core.process import channel_to_parent, die_with_parent
from inspan.diagnosis.probe_messages import Probe
from inspan.diagnosis.startup import broken_torch


def main() -> int:
    die_with_parent()
    doctor: Channel[Any] = channel_to_parent(Probe)
    try:
        from inspan.worker.known_answers import run_probe
        from inspan.worker.torch_facts import torch_facts

        doctor.send(torch_facts())
    except Exception as error:
        report_failure(doctor, broken_torch(error), "The probe")
        return 1
    with contextlib.suppress(ChannelClosed):
        while True:
            wait([doctor], None)
            for probe in doctor.receive():
                doctor.send(run_probe(probe))
    return 0


if __name__ == "__main__":
    sys.exit(main())
