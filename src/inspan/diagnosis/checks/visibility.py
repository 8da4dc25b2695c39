"""Which cards a process gets, and as what target, under the variables that change that."""

import re

from inspan.core.errors import Cause
from inspan.diagnosis import targets
from inspan.diagnosis.checks.notes import Notes
from inspan.diagnosis.machine.cards import Card
from inspan.diagnosis.machine.host import Machine

_ROCR, _HIP, _CUDA = (f"{name}_VISIBLE_DEVICES" for name in ("ROCR", "HIP", "CUDA"))
_OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"


def hides_every_gpu(machine: Machine) -> bool:
    """An empty list or -1 is the usual way to ask for the CPU."""
    values = [machine.variables[name] for name in (_ROCR, _HIP, _CUDA) if name in machine.variables]
    return any(not re.match(r"\s*(\d|GPU-|MIG-)", value) for value in values)


def cards_in_use(machine: Machine, notes: Notes | None = None) -> list[Card]:
    """The visible cards, less a processor's small GPU where there is a larger one."""
    cards = visible_cards(machine, notes)
    return [card for card in cards if not targets.is_minor(card.target)] or cards


def visible_cards(machine: Machine, notes: Notes | None = None) -> list[Card]:
    notes = notes or Notes()
    if hides_every_gpu(machine):
        return []
    variables = machine.variables
    amd = _reachable([card for card in machine.cards if card.vendor == "AMD"])
    nvidia = _reachable([card for card in machine.cards if card.vendor == "NVIDIA"])
    if any(targets.is_minor(card.target) for card in amd) and len(amd) == 1 and nvidia:
        amd = []
    if amd and {_HIP, _CUDA} <= variables.keys() and variables[_HIP] != variables[_CUDA]:
        seen = f"{_HIP} is {variables[_HIP]}, but {_CUDA} is {variables[_CUDA]}."
        notes.add(Cause.VISIBLE_DEVICES_CONFLICT, seen, is_fault=not nvidia)
    amd = _chosen(amd, _ROCR, machine, notes)
    amd = _chosen(amd, _HIP if _HIP in variables else _CUDA, machine, notes)
    return amd + _chosen(nvidia, _CUDA, machine, notes)


def posed_target(machine: Machine, card: Card) -> str | None:
    """The target whose code the runtime will look for."""
    _, value = _override(machine, card)
    return (value and targets.gfx_of_override(value)) or card.target


def check_override(machine: Machine, cards: list[Card], notes: Notes) -> None:
    for card in cards:
        name, value = _override(machine, card)
        if not value or not card.target:
            continue
        posed = targets.gfx_of_override(value)
        if posed is None:
            notes.fault(Cause.GFX_OVERRIDE_WRONG, f"{name}={value} is no version like 11.0.0.")
        elif posed != card.target:
            seen = f"{name}={value} passes a {card.target} card off as {posed}."
            if targets.are_siblings(posed, card.target):
                fix = "That often works. If GPU code faults, use a build for the card instead."
                notes.advise(Cause.GFX_OVERRIDE_WRONG, seen, fix)
            else:
                notes.fault(Cause.GFX_OVERRIDE_WRONG, seen)


def _override(machine: Machine, card: Card) -> tuple[str, str | None]:
    own = f"{_OVERRIDE}_{card.kfd_node}"
    name = own if own in machine.variables else _OVERRIDE
    return name, machine.variables.get(name) if card.vendor == "AMD" else None


def _reachable(cards: list[Card]) -> list[Card]:
    """A container may be given only some of the host's cards, and then counts only those."""
    return [card for card in cards if not card.closed] or cards


def _chosen(cards: list[Card], name: str, machine: Machine, notes: Notes) -> list[Card]:
    value = machine.variables.get(name, "")
    if not cards or not re.fullmatch(r"[0-9]+(,[0-9]+)*,?", value.replace(" ", "")):
        return cards  # unset, or a list of unique ids
    indexes = [int(index) for index in re.findall(r"[0-9]+", value)]
    if max(indexes) >= len(cards):
        is_filtered = name != _ROCR and cards[0].vendor == "AMD" and _ROCR in machine.variables
        source = f"{_ROCR}={machine.variables[_ROCR]} leaves" if is_filtered else "this machine has"
        seen = f"{name}={value} names GPU {max(indexes)}, and {source} only {len(cards)}."
        notes.fault(Cause.VISIBLE_DEVICES_CONFLICT, seen)
    elif len(set(indexes)) < len(indexes):
        notes.fault(Cause.VISIBLE_DEVICES_CONFLICT, f"{name}={value} names a GPU twice.")
    return [cards[index] for index in dict.fromkeys(indexes) if index < len(cards)]
