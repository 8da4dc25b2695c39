"""Whether this torch will do, and why it has no GPU on a machine that has one."""

import re

from inspan.core.errors import Cause
from inspan.diagnosis import targets
from inspan.diagnosis.checks.notes import Notes
from inspan.diagnosis.machine.cards import Card, Closed
from inspan.diagnosis.probe_messages import TorchFacts
from inspan.diagnosis.recognise import first_line, recognise

INSTALL_TORCH = "Install PyTorch 2.9 or later, in the build for your card."
_OLDEST_TORCH = [2, 9]
_BUILDS = {"AMD": "ROCm", "NVIDIA": "CUDA", None: "CPU"}


def check_torch_version(version: str, notes: Notes) -> None:
    """Vendors' images hold versions such as 2.9.0a0+git1c57644, which count as 2.9."""
    if [int(number) for number in re.findall(r"\d+", version)[:2]] < _OLDEST_TORCH:
        notes.fault(Cause.VERSION_SKEW, f"PyTorch {version} is too old.", INSTALL_TORCH)


def check_access(cards: list[Card], torch: TorchFacts | None, notes: Notes) -> None:
    """`torch` is None if it cannot be imported."""
    if not cards or (torch and torch.gpus):
        return
    card = next((card for card in cards if torch and card.vendor == torch.vendor), cards[0])
    named = f"{card.name} ({card.target or card.slot.address})"
    if torch and card.vendor != torch.vendor:
        # A GPU that is there for the screen, or that this container was not given, is no fault.
        is_wanted = not targets.is_minor(card.target) and (not card.closed or card.closed.exists)
        notes.add(
            Cause.VERSION_SKEW,
            f"PyTorch {torch.versions['torch']} is a {_BUILDS[torch.vendor]} build, "
            f"so it cannot use this machine's {named}.",
            f"Install the {_BUILDS[card.vendor]} build of PyTorch.",
            is_fault=is_wanted,
        )
    elif card.closed:
        seen = f"The {named} cannot be used: {card.closed.path}: {card.closed.reason}."
        notes.fault(Cause.GPU_NOT_ACCESSIBLE, seen, _how_to_open(card.closed))
    elif torch:
        seen = f"PyTorch cannot use the {named}: {first_line(torch.complaint)}"
        known = recognise(torch.complaint)
        cause, fix = (known.cause, known.fix) if known else (Cause.GPU_NOT_ACCESSIBLE, None)
        notes.fault(cause, seen, fix)


def _how_to_open(closed: Closed) -> str | None:
    if closed.group is None:
        return None
    return (
        f"Join group {closed.group}, which owns it: `usermod -aG {closed.group} $USER` and log in "
        f"again, or `--group-add {closed.group}` for a container."
    )
