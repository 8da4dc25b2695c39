"""Makes workers and engines misbehave when a prompt starts with one of the tokens in `Trigger`.

Python imports this in every process that has its folder on PYTHONPATH. SABOTAGE_FOLDER keeps what
must outlast a worker: which faults have had their one turn, and a trace of the steps.
"""

import enum
import os
import sys
import time
from pathlib import Path


class Trigger(enum.IntEnum):
    ALWAYS_CRASH = 901
    HANG_LAST_RANK = 902
    HANG_COLLECTIVE = 903
    OUT_OF_MEMORY = 904
    NAN = 905
    SPIN_KERNEL = 906
    HANG_ENGINE = 907
    WRITE_ANYWHERE = 908


SPIN_SECONDS = 40


def first_time(name):
    try:
        Path(os.environ["SABOTAGE_FOLDER"], name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def hang_here():
    time.sleep(600)


def misbehave(runner, trigger):
    import torch

    shard = runner._shard
    name = f"{trigger}-{shard.stage}-{shard.rank}"
    if trigger == Trigger.ALWAYS_CRASH:
        os._exit(13)
    elif trigger == Trigger.HANG_LAST_RANK and shard.rank == shard.ranks - 1 and first_time(name):
        hang_here()
    elif trigger == Trigger.HANG_COLLECTIVE and first_time(name):
        runner._links.begun += 1
        hang_here()
    elif trigger == Trigger.OUT_OF_MEMORY and first_time(name):
        raise torch.OutOfMemoryError("HIP out of memory. Tried to allocate 1.00 GiB")
    elif trigger == Trigger.NAN:
        runner._decoder._embedding = runner._decoder._embedding.clone()  # a keeper's is read-only
        runner._decoder._embedding[trigger] = float("nan")
    elif trigger == Trigger.SPIN_KERNEL and first_time(name):
        if torch.cuda.is_available():
            torch.cuda._sleep(SPIN_SECONDS * 2 * 10**9)  # in clock cycles
        while not torch.cuda.is_available():
            pass
    elif trigger == Trigger.WRITE_ANYWHERE and first_time(name):
        runner._decoder.caching[0]._cache.keys[:64] = 1
        os._exit(13)


def sabotage_worker():
    from inspan.worker.step.runner import Runner

    launch, forward, capture = Runner.launch, Runner._forward, Runner.capture

    def launch_badly(runner, plan, *more):
        for admission in plan.admissions:
            misbehave(runner, admission.tokens[0])
        return launch(runner, plan, *more)

    def forward_slowly(runner, *arguments, **named):
        """Slowly enough that a signal lands in the middle of a stream."""
        began = time.monotonic()
        time.sleep(float(os.environ.get("SABOTAGE_STEP_SECONDS", 0)))
        result = forward(runner, *arguments, **named)
        with Path(os.environ["SABOTAGE_FOLDER"], f"stage{runner._shard.stage}").open("a") as trace:
            print(began, time.monotonic(), file=trace)
        return result

    def capture_badly(runner, size):
        if os.environ.get("SABOTAGE_CAPTURE"):
            hang_here()
        capture(runner, size)

    Runner.launch, Runner._forward, Runner.capture = launch_badly, forward_slowly, capture_badly


def sabotage_engine():
    from inspan.scheduler.scheduler import Scheduler

    add = Scheduler.add

    def add_badly(scheduler, request, *more, **named):
        if request.prompt[0] == Trigger.HANG_ENGINE and first_time("engine"):
            hang_here()
        add(scheduler, request, *more, **named)

    Scheduler.add = add_badly


def on_audit(event, arguments):
    # Waits for the process's own imports, so that its path is set.
    if event == "import" and arguments[0] == "inspan.worker.start.startup":
        sabotage_worker()
    elif event == "import" and arguments[0] == "inspan.engine.supervisor":
        sabotage_engine()


if "SABOTAGE_FOLDER" in os.environ and sys.orig_argv[-1] in ("inspan.worker", "inspan.engine"):
    sys.addaudithook(on_audit)
if "SABOTAGE_SHARING" in os.environ and sys.orig_argv[-1] == "inspan.keeper.probe":
    os._exit(13)
