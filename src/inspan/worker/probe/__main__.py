"""The throw-away process that tries devices and links, since a bad one may hang or abort."""

from typing import Any

from inspan.core.ipc.channel import Channel
from inspan.core.ipc.process import run_child
from inspan.core.ipc.rendezvous import Put
from inspan.diagnosis.probe_messages import Describe, Probe, TakeDevice, Trial
from inspan.diagnosis.startup import broken_torch


def _serve(parent: Channel[Any]) -> None:
    try:
        from inspan.worker.probe.facts import torch_facts
        from inspan.worker.probe.known_answers import run_probe

        facts = torch_facts()
    except Exception as error:
        raise broken_torch(error) from None
    for order in parent:
        if isinstance(order, TakeDevice):
            from inspan.worker.probe.links import serve_trials  # which needs a recent torch

            serve_trials(parent, order.placement)
        else:
            parent.send(facts if isinstance(order, Describe) else run_probe(order))


if __name__ == "__main__":
    run_child("The probe", Describe | Probe | TakeDevice | Trial | Put, _serve)
