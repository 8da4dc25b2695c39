"""The worker's loop: launch each plan as it comes, and report each step as it ends."""

import gc
import time
from collections import deque

import torch

from inspan.core.errors import Cause, InspanError
from inspan.core.ipc.channel import Channel, wait
from inspan.core.ipc.heartbeat import Heartbeat
from inspan.core.protocol.keeping import Park, Resume, Settled
from inspan.core.protocol.messages import EngineToWorker, Load
from inspan.core.protocol.step import Masks, StepPlan
from inspan.core.protocol.tiers import Transfer
from inspan.worker.probe.facts import device_facts
from inspan.worker.start.startup import Startup
from inspan.worker.step.results import PendingResult
from inspan.worker.step.runner import Runner

_POLL_SECONDS = 50e-6  # blocking on the device instead would leave the next plan unlaunched


@torch.inference_mode()
def serve(engine: Channel[EngineToWorker], heartbeat: Heartbeat) -> None:
    """Ends by raising: ChannelClosed when the engine hangs up, or whatever went wrong."""
    engine.send(device_facts())
    heartbeat.enter("waiting")
    load = engine.take()
    assert isinstance(load, Load)
    try:
        startup = Startup(load, engine, heartbeat)
        runner, loaded = startup.run()
        if not heartbeat.is_gpu:
            heartbeat.time_this_thread()
        gc.freeze()  # or a full collection would walk all of torch in the middle of a stream
        heartbeat.enter("serving")
        engine.send(loaded)
        _run_steps(engine, runner, startup, heartbeat)
    except torch.OutOfMemoryError as error:
        raise InspanError(
            Cause.GPU_OUT_OF_MEMORY,
            ". ".join(str(error).split(". ")[:3]).rstrip(".") + ".",
            "Lower --gpu-memory-utilization, --max-num-batched-tokens or --max-num-seqs.",
        ) from None


def _run_steps(
    engine: Channel[EngineToWorker], runner: Runner, startup: Startup, heartbeat: Heartbeat
) -> None:
    memory, mover = startup.memory, startup.mover
    pending: deque[PendingResult] = deque()
    orders: deque[EngineToWorker] = deque()

    def report_steps(every: bool = False) -> None:
        heartbeat.awaits_device = True
        while pending and (every or pending[0].download.has_arrived):
            engine.send(runner.collect(pending.popleft()))
        heartbeat.awaits_device = bool(pending)

    def next_order() -> EngineToWorker:
        orders.extend(engine.receive())
        while not orders:
            if pending:  # a timed wait on a socket lasts at least a millisecond
                time.sleep(_POLL_SECONDS)
                engine.flush()
            else:
                wait([engine], None)
            report_steps()
            orders.extend(engine.receive())
        return orders.popleft()

    def await_masks() -> Masks:
        report_steps(every=True)  # they may follow from these tokens
        while isinstance(masks := next_order(), Transfer) and mover:
            mover.submit(masks)
        assert isinstance(masks, Masks)
        return masks

    while True:
        plan = next_order()
        if not isinstance(plan, StepPlan):
            if isinstance(plan, Transfer) and mover:
                mover.submit(plan)
                continue
            assert isinstance(plan, Park | Resume)
            heartbeat.enter("loading")
            if mover:
                mover.abandon()
            memory.park() if isinstance(plan, Park) else memory.resume(plan)
            heartbeat.enter("serving")
            engine.send(Settled())
            continue
        # These may hold up this thread for longer than the watchdog allows an earlier step.
        report_steps(every=runner.waits_for_earlier_stage or bool(plan.images or plan.adapters))
        heartbeat.steps += 1
        heartbeat.awaits_device = False  # a launch may compile
        pending.append(runner.launch(plan, await_masks))
        report_steps()
