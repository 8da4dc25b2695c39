"""The worker's loop: launch each plan as it comes, and report each step as it ends."""

import gc
from collections import deque

import torch

from inspan.core.channel import Channel, wait
from inspan.core.errors import Cause, InspanError
from inspan.core.messages import EngineToWorker, Load
from inspan.core.step import StepPlan
from inspan.worker.runner import Runner
from inspan.worker.sampler import PendingResult
from inspan.worker.startup import start

_POLL_SECONDS = 50e-6  # blocking on the device instead would leave the next plan unlaunched


@torch.inference_mode()
def serve(engine: Channel[EngineToWorker]) -> None:
    """Ends by raising: ChannelClosed when the engine hangs up, or whatever went wrong."""
    while not (orders := engine.receive()):
        wait([engine], None)
    (load,) = orders
    assert isinstance(load, Load)
    try:
        runner, ready = start(load, engine.send)
        gc.freeze()  # or a full collection would walk all of torch in the middle of a stream
        engine.send(ready)
        _run_steps(engine, runner)
    except torch.OutOfMemoryError as error:
        raise InspanError(
            Cause.GPU_OUT_OF_MEMORY,
            ". ".join(str(error).split(". ")[:3]) + ".",
            "Lower --gpu-memory-utilization, --max-num-batched-tokens or --max-num-seqs.",
        ) from None


def _run_steps(engine: Channel[EngineToWorker], runner: Runner) -> None:
    pending: deque[PendingResult] = deque()

    def report_ended_steps() -> None:
        while pending and pending[0].download.has_arrived:
            engine.send(pending.popleft().result())

    while True:
        wait([engine], _POLL_SECONDS if pending else None)
        report_ended_steps()
        for plan in engine.receive():
            assert isinstance(plan, StepPlan)
            pending.append(runner.launch(plan))
            report_ended_steps()
