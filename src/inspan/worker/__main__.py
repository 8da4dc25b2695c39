"""The worker process."""

from inspan.core.ipc.channel import Channel
from inspan.core.ipc.heartbeat import Heartbeat
from inspan.core.ipc.process import run_child
from inspan.core.protocol.messages import EngineToWorker
from inspan.diagnosis.startup import broken_torch, diagnosed, require_recent_torch


def _serve(engine: Channel[EngineToWorker]) -> None:
    heartbeat = Heartbeat(engine)
    try:
        import torch
    except Exception as error:
        raise broken_torch(error) from None
    require_recent_torch(torch.__version__)
    from inspan.worker.loop import serve

    try:
        serve(engine, heartbeat)
    finally:
        heartbeat.beat()  # so that a fault is put down to the right step


if __name__ == "__main__":
    run_child("The worker", EngineToWorker, _serve, diagnosed)
