"""The throw-away process in which transports are tried, since a bad one may hang or abort."""

import sys
from collections.abc import Iterator
from typing import Any

import torch

from inspan.core.channel import Channel, ChannelClosed, wait
from inspan.core.errors import Cause, Fault, InspanError, as_fault
from inspan.core.process import channel_to_parent, die_with_parent
from inspan.core.rendezvous import Put, Rendezvous
from inspan.core.seats import Seat
from inspan.diagnosis.startup import diagnosed
from inspan.transport.connect import connect
from inspan.transport.facts import device_facts
from inspan.transport.self_test import SelfTest
from inspan.transport.trials import Doing, Seated, ToProbe


def main() -> int:
    die_with_parent()
    try:
        _serve(channel_to_parent(ToProbe | Put))
    except ChannelClosed:
        return 0
    return 1


def _serve(engine: Channel[Any]) -> None:
    orders = _orders(engine)
    placement = next(orders).placement
    facts = device_facts()
    try:
        device = take_device(placement.seat)
    except InspanError as error:
        engine.send(Seated(facts, Fault.of(error)))
        next(orders)
        return
    engine.send(Seated(facts, None))
    rendezvous = Rendezvous(engine, placement.rank, len(placement.seats))
    tried = []  # links are never closed: that is one more thing that can hang
    for trial in orders:
        try:
            tried.append(links := connect(trial.route, placement, device, rendezvous))
            test = SelfTest(links, placement, device, lambda what: engine.send(Doing(what)))
            engine.send(test.run(trial.in_graphs))
        except ChannelClosed:
            raise
        except Exception as error:
            engine.send(Fault.of(as_fault(error, f"Rank {placement.rank}")))


def take_device(seat: Seat) -> torch.device:
    """Makes it current, and runs a tensor on it."""
    torch.set_num_threads(seat.threads)
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", seat.device)
        if seat.device >= (count := torch.cuda.device_count()):
            seen = f"There is no GPU {seat.device} on {seat.host}, which has {count}."
            raise InspanError(Cause.NOT_ENOUGH_GPUS, seen, "Lower -tp, or correct --device-ids.")
    try:
        if device.type != "cpu":
            torch.cuda.set_device(device)
            torch.cuda.set_stream(torch.cuda.Stream())  # the default one cannot be captured
        total = (torch.arange(100.0, device=device) * 2).sum().item()
        problem = None if total == 9900 else f"a sum that should be 9900 came to {total}"
    except RuntimeError as error:
        if isinstance(known := diagnosed(error), InspanError):
            raise InspanError(known.cause, f"On {seat.host}: {known.seen}", known.fix) from None
        problem = str(error).partition("\n")[0]
    if problem:
        seen = f"A tensor cannot be run on {device} of {seat.host}: {problem}."
        raise InspanError(Cause.GPU_NOT_ACCESSIBLE, seen, "Run `inspan doctor` there.")
    return device


def _orders(engine: Channel[Any]) -> Iterator[Any]:
    while True:
        wait([engine], None)
        yield from engine.receive()


if __name__ == "__main__":
    sys.exit(main())
