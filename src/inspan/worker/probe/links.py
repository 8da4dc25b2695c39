"""One rank's part in the test of a transport."""

from typing import Any

import torch

from inspan.core.errors import Cause, Fault, InspanError, as_fault
from inspan.core.ipc.channel import Channel, ChannelClosed
from inspan.core.ipc.rendezvous import Rendezvous
from inspan.core.protocol.ranks import Placement, Rank
from inspan.diagnosis.probe_messages import DeviceTaken, Doing, Probe
from inspan.diagnosis.recognise import first_line
from inspan.diagnosis.startup import diagnosed
from inspan.transport.links import Links
from inspan.transport.self_test import SelfTest
from inspan.worker.probe.facts import device_facts
from inspan.worker.probe.known_answers import run_probe


def serve_trials(engine: Channel[Any], placement: Placement) -> None:
    try:
        device = take_device(placement.own)
    except InspanError as error:
        engine.send(DeviceTaken(device_facts(), Fault.of(error)))
        return
    engine.send(DeviceTaken(device_facts(), None))
    rendezvous = Rendezvous(engine, placement.rank, len(placement.ranks))

    def report(what: str) -> None:
        engine.send(Doing(what))

    tried = []  # links are never closed: that is one more thing that can hang
    for trial in engine:
        try:
            tried.append(links := Links({trial.group: trial.route}, placement, device, rendezvous))
            test = SelfTest(links, placement, trial.group, device, report)
            engine.send(test.run(trial.in_graphs))
        except ChannelClosed:
            raise
        except Exception as error:
            engine.send(Fault.of(as_fault(error, f"Rank {placement.rank}")))


def take_device(rank: Rank) -> torch.device:
    """Makes it current, and runs a tensor on it."""
    torch.set_num_threads(rank.threads)
    gpus = (rank.device,) if rank.device is not None and torch.cuda.is_available() else ()
    if gpus and gpus[0] >= (count := torch.cuda.device_count()):
        seen = f"There is no GPU {rank.device} on {rank.host}, which has {count}."
        raise InspanError(Cause.NOT_ENOUGH_GPUS, seen, "Lower -tp, or correct --device-ids.")
    if problem := run_probe(probe := Probe("tensor", gpus)).detail:
        if isinstance(known := diagnosed(RuntimeError(problem)), InspanError):
            raise InspanError(known.cause, f"On {rank.host}: {known.seen}", known.fix)
        seen = f"The {probe} of {rank.host} failed. {first_line(problem)}"
        raise InspanError(Cause.GPU_NOT_ACCESSIBLE, seen, "Run `inspan doctor` there.")
    if not gpus:
        return torch.device("cpu")
    torch.cuda.set_stream(torch.cuda.Stream())  # the default one cannot be captured
    return torch.device("cuda", gpus[0])
