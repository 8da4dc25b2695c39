"""Naming the cause when a worker cannot start, or a library raises inside one."""

import traceback
from collections.abc import Callable

from inspan.core.errors import Cause, InspanError
from inspan.diagnosis.checks.access import INSTALL_TORCH, check_access, check_torch_version
from inspan.diagnosis.checks.notes import Notes
from inspan.diagnosis.checks.visibility import cards_in_use, check_override
from inspan.diagnosis.machine.host import Machine, read_machine
from inspan.diagnosis.probe_messages import TorchFacts
from inspan.diagnosis.recognise import first_line, recognise


def broken_torch(error: Exception) -> InspanError:
    message = f"{type(error).__name__}: {error}"
    known = recognise(message)
    cause = known.cause if known else Cause.MISSING_MODULE
    is_its_own = cause in (Cause.MISSING_MODULE, Cause.VERSION_SKEW)
    fix = known.fix if known and not is_its_own else INSTALL_TORCH
    return InspanError(cause, f"torch cannot be imported: {first_line(message)}", fix)


def require_recent_torch(version: str) -> None:
    notes = Notes()
    check_torch_version(version, notes)
    if notes.findings:
        raise notes.findings[0].error()


def require_no_idle_gpu(machine: Machine, torch: TorchFacts, notify: Callable[[str], None]) -> None:
    """Before serving on the CPU, which nobody with a GPU wants unless they hid it."""
    notes = Notes()
    cards = cards_in_use(machine, notes)
    check_override(machine, cards, notes)
    check_access(cards, torch, notes)
    if notes.findings:
        first = notes.findings[0]
        fix = f"{first.fix} To serve on the CPU instead, set CUDA_VISIBLE_DEVICES=-1."
        raise InspanError(first.cause, first.seen, fix)
    for advice in notes.advice:
        notify(f"Serving on the CPU. {advice.seen}")


def diagnosed(error: Exception, machine: Callable[[], Machine] = read_machine) -> Exception:
    """An InspanError if the catalogue knows the message, or else the error itself."""
    message = f"{type(error).__name__}: {error}"
    known = None if isinstance(error, InspanError) else recognise(message)
    if known is None:
        return error
    seen = f"{known.seen} {known.evidence[0].text}"
    if known.cause in (Cause.GPU_MEMORY_FAULT, Cause.TRITON_KERNEL_FAILED):
        traceback.print_exception(error)  # which names the kernel
    if known.cause == Cause.GPU_ARCH_MISSING:
        here, notes = machine(), Notes()
        cards = cards_in_use(here)
        check_override(here, cards, notes)
        if notes.findings:
            wrong = notes.findings[0]
            return InspanError(wrong.cause, f"{wrong.seen} {known.evidence[0].text}", wrong.fix)
        if names := sorted({card.target for card in cards if card.target}):
            seen = f"A library has no code for {' or '.join(names)}. {known.evidence[0].text}"
    return InspanError(known.cause, seen, known.fix)
