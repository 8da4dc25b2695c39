"""The worker's loop: launch each plan as it comes, and report each step as it ends."""

import gc
import time
from collections import deque
from typing import TypeVar

import torch

from inspan.core.errors import Cause, InspanError
from inspan.core.ipc.channel import Channel, wait
from inspan.core.ipc.heartbeat import Heartbeat
from inspan.core.protocol.messages import EngineToWorker, Load
from inspan.core.protocol.step import Masks, StepPlan
from inspan.worker.probe.facts import device_facts
from inspan.worker.start.startup import Startup
from inspan.worker.step.results import PendingResult
from inspan.worker.step.runner import Runner

_Order = TypeVar("_Order", StepPlan, Masks)
_POLL_SECONDS = 50e-6  # blocking on the device instead would leave the next plan unlaunched


@torch.inference_mode()
def serve(engine: Channel[EngineToWorker], heartbeat: Heartbeat) -> None:
    """Ends by raising: ChannelClosed when the engine hangs up, or whatever went wrong."""
    engine.send(device_facts())
    heartbeat.enter("waiting")
    load = engine.take()
    assert isinstance(load, Load)
    try:
        runner, loaded = Startup(load, engine, heartbeat).run()
        gc.freeze()  # or a full collection would walk all of torch in the middle of a stream
        heartbeat.enter("serving")
        engine.send(loaded)
        _run_steps(engine, runner, heartbeat)
    except torch.OutOfMemoryError as error:
        raise InspanError(
            Cause.GPU_OUT_OF_MEMORY,
            ". ".join(str(error).split(". ")[:3]).rstrip(".") + ".",
            "Lower --gpu-memory-utilization, --max-num-batched-tokens or --max-num-seqs.",
        ) from None


def _run_steps(engine: Channel[EngineToWorker], runner: Runner, heartbeat: Heartbeat) -> None:
    pending: deque[PendingResult] = deque()
    orders: deque[EngineToWorker] = deque()

    def report_steps(every: bool = False) -> None:
        while pending and (every or pending[0].download.has_arrived):
            engine.send(runner.collect(pending.popleft()))

    def next_order(kind: type[_Order]) -> _Order:
        orders.extend(engine.receive())
        while not orders:
            if pending:  # a timed wait on a socket lasts at least a millisecond
                time.sleep(_POLL_SECONDS)
                engine.flush()
            else:
                wait([engine], None)
            report_steps()
            orders.extend(engine.receive())
        order = orders.popleft()
        assert isinstance(order, kind)
        return order

    def await_masks() -> Masks:
        report_steps(every=True)  # they may follow from these tokens
        return next_order(Masks)

    while True:
        plan = next_order(StepPlan)
        # These may hold up this thread for longer than the watchdog allows an earlier step.
        report_steps(every=runner.waits_for_earlier_stage or bool(plan.images or plan.adapters))
        heartbeat.steps += 1
        pending.append(runner.launch(plan, await_masks))
        report_steps()
