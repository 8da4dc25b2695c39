"""The engine's loop: take requests, keep the worker fed, and report what it makes."""

from inspan.core.channel import Channel, ChannelClosed, wait
from inspan.core.deadline import Deadline
from inspan.core.errors import Cause, Fault, InspanError
from inspan.core.messages import (
    Abort,
    FrontToEngine,
    Load,
    Occupancy,
    Progress,
    Ready,
    Report,
    Submit,
    WorkerToEngine,
)
from inspan.core.process import Child
from inspan.core.step import StepResult
from inspan.scheduler.scheduler import Scheduler

STEPS_IN_FLIGHT = 2  # the device runs one while the next is planned and launched
# Both allow for the slowest honest case: a cold network disk, a large model on a small CPU.
START_PHASE_SECONDS = 600.0
STEP_SECONDS = 600.0


class Engine:
    def __init__(self, front: Channel[FrontToEngine], worker: Child[WorkerToEngine]) -> None:
        self._front = front
        self._worker = worker
        self._deadline: Deadline | None = None
        self._reported = Occupancy()

    def run(self) -> None:
        """Ends by raising: ChannelClosed when the front hangs up, or InspanError."""
        scheduler = self._start()
        while True:
            self._wait()
            self._turn(scheduler)

    def _start(self) -> Scheduler:
        while True:
            self._wait()
            for order in self._front.receive():
                assert isinstance(order, Load)
                self._worker.channel.send(order)
                self._deadline = Deadline("the worker to start", START_PHASE_SECONDS)
            for message in self._from_worker():
                self._front.send(message)
                if isinstance(message, Progress):
                    self._deadline = Deadline(f"progress in {message.phase}", START_PHASE_SECONDS)
                elif isinstance(message, Ready):
                    self._deadline = None
                    return Scheduler(message.capacity)
            self._check_deadline()

    def _turn(self, scheduler: Scheduler) -> None:
        for order in self._front.receive():
            if isinstance(order, Submit):
                for request in order.requests:
                    scheduler.add(request)
            elif isinstance(order, Abort):
                for request_id in order.request_ids:
                    scheduler.abort(request_id)

        results = [message for message in self._from_worker() if isinstance(message, StepResult)]
        outputs = [output for result in results for output in scheduler.complete(result)]
        # The worker hears first, so that it never waits while the front is told.
        while scheduler.steps_in_flight < STEPS_IN_FLIGHT and (plan := scheduler.plan()):
            self._worker.channel.send(plan)
        occupancy = scheduler.occupancy
        if results or occupancy != self._reported:
            self._front.send(Report(outputs, occupancy, stepped=bool(results)))
            self._reported = occupancy

        if not scheduler.steps_in_flight:
            self._deadline = None
        elif results or self._deadline is None:
            self._deadline = Deadline("a step to end", STEP_SECONDS)
        self._check_deadline()

    def _wait(self) -> None:
        seconds = self._deadline.remaining if self._deadline else None
        wait([self._front, self._worker.channel], seconds)

    def _check_deadline(self) -> None:
        if self._deadline and self._deadline.passed:
            raise InspanError(
                Cause.WORKER_STALLED,
                f"The engine {self._deadline} (worker pid {self._worker.pid}).",
                "Look for a GPU fault in `dmesg`, and start again; try --enforce-eager.",
            )

    def _from_worker(self) -> list[WorkerToEngine]:
        try:
            messages = self._worker.channel.receive()
        except ChannelClosed:
            raise InspanError(
                Cause.WORKER_DIED,
                f"The worker (pid {self._worker.pid}) {self._worker.stop(grace_seconds=2)}.",
                "Start again. Signal 9 often means that the host ran out of memory: see `dmesg`.",
            ) from None
        for message in messages:
            if isinstance(message, Fault):
                raise message.error()
        return messages
