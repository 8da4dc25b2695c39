"""Whether the libraries have code that works on these cards, and are alike on every node."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

from inspan.core.errors import Cause
from inspan.diagnosis import targets
from inspan.diagnosis.checks.notes import Notes
from inspan.diagnosis.machine.bundles import UnreadableLibrary, needs_hostcall
from inspan.diagnosis.machine.cards import Card
from inspan.diagnosis.machine.host import Machine
from inspan.diagnosis.machine.libraries import Library

_HANGING_RCCL = r"librccl\.so\.1\.0\.7020[1-4]"
_MUST_MATCH = ("inspan", "nccl", "rccl")  # Ray itself insists on one Ray and one Python
_SHOULD_MATCH = ("torch", "triton")


def check_targets(
    libraries: list[Library], wanted: Collection[str], proven: Collection[str], notes: Notes
) -> None:
    """`proven` names the libraries that ran on every card, which has the last word."""
    for library in libraries:
        if library.unreadable:
            notes.unchecked.append(f"The targets of {library.path}: it {library.unreadable}.")
        if library.name in proven:
            continue
        for target in sorted(wanted):
            is_for_vendor = any(_is_amd(own) == _is_amd(target) for own in library.targets)
            if is_for_vendor and not targets.runs_on(library.targets, target):
                notes.fault(
                    Cause.GPU_ARCH_MISSING,
                    f"{library.name} has no code for {target}. "
                    f"{library.path} has {', '.join(library.targets)}.",
                    f"Install a build of {library.name}, or an image, made for {target}.",
                )


def check_rccl(machine: Machine, cards: list[Card], libraries: list[Library], notes: Notes) -> None:
    rccl = next((library for library in libraries if library.name == "RCCL"), None)
    if rccl:
        _check_protocol(machine, cards, rccl, notes)
    if lacking := [card.slot.address for card in cards if card.has_atomics is False]:
        seen = f"The path to the card at {', '.join(lacking)} has no PCIe atomics"
        if rccl and len(cards) > 1 and _calls_host(rccl):
            notes.fault(Cause.PCIE_ATOMICS_MISSING, f"{seen}, and {rccl.path} needs them.")
        else:
            notes.advise(Cause.PCIE_ATOMICS_MISSING, f"{seen}, which some builds of RCCL need.")


def _check_protocol(machine: Machine, cards: list[Card], rccl: Library, notes: Notes) -> None:
    gfx12 = [card for card in cards if (card.target or "").startswith("gfx120")]
    if len(gfx12) < 2 or machine.variables.get("NCCL_PROTO", "").lower() in ("simple", "^ll"):
        return
    if re.fullmatch(_HANGING_RCCL, Path(rccl.path).name):
        seen = f"{rccl.path} is known to hang between {gfx12[0].target} cards."
        notes.fault(Cause.COLLECTIVE_LIBRARY_BUG, seen)
    elif machine.versions.get("rccl") == "2.27.7":
        seen = f"Some builds of RCCL 2.27.7 hang between {gfx12[0].target} cards."
        notes.advise(Cause.COLLECTIVE_LIBRARY_BUG, seen)


def _calls_host(rccl: Library) -> bool:
    try:
        return needs_hostcall(Path(rccl.path))
    except UnreadableLibrary:
        return False


def _is_amd(target: str) -> bool:
    return not target.startswith(("sm_", "compute_"))


def check_versions(machines: Mapping[str, Machine], notes: Notes) -> None:
    for name in (*_MUST_MATCH, *_SHOULD_MATCH):
        hosts = defaultdict(list)
        for host, machine in machines.items():
            if name in machine.versions:
                hosts[machine.versions[name]].append(host)
        if len(hosts) > 1:
            each = "; ".join(f"{version} on {', '.join(its)}" for version, its in hosts.items())
            seen = f"The nodes differ in {name}: {each}."
            fix = "Use one image on every node."
            notes.add(Cause.VERSION_SKEW, seen, fix, is_fault=name in _MUST_MATCH)
