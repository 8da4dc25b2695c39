"""`inspan bench --tune`: measure the kernels' tiles on this machine's GPU, in a child process."""

import contextlib

from inspan.core.deadline import Deadline
from inspan.core.errors import Cause, Fault, InspanError
from inspan.core.ipc.channel import ChannelClosed, wait
from inspan.core.protocol.messages import Load, Model, Notice, Progress
from inspan.core.settings import checked_settings
from inspan.engine.launcher import LocalLauncher
from inspan.engine.rank_group import RankGroup
from inspan.front.display import StartupDisplay, tell
from inspan.front.model.served_model import open_model

_SILENCE_SECONDS = 600.0  # a first compile on a slow machine


def tune_tiles(model: str, types: dict[str, str]) -> None:
    """`types` are the settings that choose kernels, as the model will be served."""
    shape_only = {"load_format": "dummy", "skip_tokenizer_init": True, "language_model_only": True}
    settings = checked_settings({"model": model, "model_impl": "vllm", **types, **shape_only})
    served = open_model(settings, tell)
    found = Model(str(served.folder), served.spec)
    group: RankGroup[Progress | Notice | Fault] = RankGroup(
        LocalLauncher(settings, 0), "inspan.worker.tuning.tune", Progress | Notice | Fault, {}
    )
    try:
        group.send_to_all(Load(settings, found, group.placement(0, 1), {}))
        with contextlib.closing(StartupDisplay()) as display, contextlib.suppress(ChannelClosed):
            _relay(group, display)
        ending = group.processes[0].stop(grace_seconds=30)
    finally:
        group.stop()
    if ending != "exited with status 0":
        fix = "Nothing was saved. Run `inspan doctor`, and look for a GPU fault in `dmesg`."
        raise InspanError(Cause.WORKER_DIED, f"The tuning process {ending}.", fix)


def _relay(group: RankGroup[Progress | Notice | Fault], display: StartupDisplay) -> None:
    deadline = Deadline("the tuning to go on", _SILENCE_SECONDS)
    while not deadline.passed:
        wait(group.channels, deadline.remaining)
        for message in group.channels[0].receive():
            deadline = Deadline(deadline.waiting_for, deadline.seconds)
            if isinstance(message, Fault):
                raise message.error()
            if isinstance(message, Progress):
                display.progress(message)
            else:
                tell(message.text)
    raise InspanError(
        Cause.WORKER_STALLED, f"Inspan {deadline}.", "Look for a GPU fault in `dmesg`."
    )
