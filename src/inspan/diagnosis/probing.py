"""Running GPU code in a child process, which may hang or abort without harm to this one."""

import itertools
import os
import tempfile
from collections.abc import Callable
from typing import Any

import msgspec

from inspan.core.deadline import Deadline
from inspan.core.errors import Cause, Fault, InspanError
from inspan.core.ipc.channel import ChannelClosed
from inspan.core.ipc.process import Child
from inspan.diagnosis import targets
from inspan.diagnosis.probe_messages import PROBE_MODULE, Describe, Outcome, Probe, TorchFacts

_IMPORT_SECONDS = 120.0  # from a cold network disk
_OUTPUT_BYTES = 4000


class ProbeResult(msgspec.Struct, frozen=True):
    probe: Probe
    outcome: Outcome


def scratch_caches(folder: str) -> dict[str, str]:
    """Variables that keep compiled kernels out of the user's caches."""
    return dict.fromkeys(("TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "AMD_COMGR_CACHE_DIR"), folder)


class Prober:
    """After any failure the child is replaced, as a GPU error spoils the calls that follow."""

    def __init__(self, module: str = PROBE_MODULE, probe_seconds: float = 45.0) -> None:
        self._module, self._probe_seconds = module, probe_seconds
        self._scratch = tempfile.TemporaryDirectory(prefix="inspan-doctor-")
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `close`)
        self._child: Child[Any] | None = None

    def start(self) -> TorchFacts:
        """Raises InspanError if torch does not load."""
        env, log = scratch_caches(self._scratch.name), self._output.fileno()
        self._child = Child(self._module, TorchFacts | Outcome | Fault, env, log=log)
        answer = self._ask(Describe(), Deadline("torch to load and list the GPUs", _IMPORT_SECONDS))
        if isinstance(answer, TorchFacts):
            return answer
        raise InspanError(
            Cause.WORKER_DIED,
            f"PyTorch does not start: {answer.detail}",
            "Check `dmesg` for the driver's messages, or reinstall PyTorch.",
        )

    def run(self, probe: Probe) -> Outcome:
        if self._child is None:
            self.start()
        outcome: Outcome = self._ask(probe, Deadline(f"the {probe}", self._probe_seconds))
        if outcome.result == "failed":
            self._stop()
        return outcome

    def close(self) -> None:
        self._stop()
        self._output.close()
        self._scratch.cleanup()

    def _ask(self, question: Describe | Probe, deadline: Deadline) -> Any:
        assert self._child
        printed_before = self._printed()
        try:
            return self._child.ask(question, deadline)
        except TimeoutError:
            what = f"It hung: Inspan {deadline}."
        except ChannelClosed:
            what = f"Its process {self._stop(grace_seconds=5)}."
        end = self._printed()
        start = max(printed_before, end - _OUTPUT_BYTES)
        printed = os.pread(self._output.fileno(), end - start, start).decode(errors="replace")
        return Outcome("failed", f"{what}\n{printed}".strip())

    def _printed(self) -> int:
        return os.fstat(self._output.fileno()).st_size

    def _stop(self, grace_seconds: float = 0) -> str:
        if self._child is None:
            return "had ended"
        child, self._child = self._child, None
        return child.stop(grace_seconds)


def run_probes(
    prober: Prober, torch: TorchFacts, notify: Callable[[str], None]
) -> list[ProbeResult]:
    results: list[ProbeResult] = []

    def passes(probe: Probe) -> bool:
        results.append(ProbeResult(probe, prober.run(probe)))
        return results[-1].outcome.result != "failed"

    if not torch.gpus and passes(Probe("tensor", ())):
        passes(Probe("matrix product", ()))
    major = [index for index, gpu in enumerate(torch.gpus) if not targets.is_minor(gpu.target)]
    working = []
    for index in major or range(len(torch.gpus)):
        if passes(Probe("tensor", (index,))):
            working.append(index)
            passes(Probe("matrix product", (index,)))
            passes(Probe("Triton kernel", (index,)))
    if len(working) > 1:
        notify("Copying between the GPUs. If the machine freezes now, the cause is p2p-broken.")
    for pair in itertools.permutations(working, 2):
        if not passes(Probe("peer copy", pair)):
            break  # the other pairs would each take as long to hang
    return results
