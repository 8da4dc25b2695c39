"""The files of the LoRA adapters that the engine's requests use."""

from pathlib import Path
from weakref import WeakValueDictionary

from msgspec.structs import replace

from inspan.core.errors import Cause, Fault
from inspan.core.model.lora import Adapter, reopen_adapter
from inspan.core.protocol.request import Output, Request
from inspan.core.protocol.step import StepPlan


class AdapterFiles:
    """The front may unload one as soon as it has aborted a request, before a worker has read it.

    So the engine holds each file too, until no request or step in flight has it.
    """

    def __init__(self) -> None:
        self._held: WeakValueDictionary[bytes, Adapter] = WeakValueDictionary()

    def hold(self, requests: list[Request]) -> tuple[list[Request], list[Output]]:
        """Those that can run, and the ends of the rest."""
        held, failed = [], []
        for request in requests:
            if theirs := request.adapter:
                try:
                    own = self._held.get(theirs.digest) or reopen_adapter(theirs)
                except OSError as error:
                    seen = f"The engine cannot open the request's adapter: {error}."
                    fix = "Check that /proc is mounted, and the limit on open files."
                    fault = Fault(Cause.MODEL_NOT_FOUND.value, seen, fix)
                    failed.append(Output(request.id, [], fault=fault))
                    continue
                self._held[own.digest] = own
                request = replace(request, adapter=own)
            held.append(request)
        return held, failed


def with_contents(plan: StepPlan) -> StepPlan:
    """For workers that may be on other machines."""
    loads = [replace(load, content=Path(load.path).read_bytes()) for load in plan.adapters]
    return replace(plan, adapters=loads)
