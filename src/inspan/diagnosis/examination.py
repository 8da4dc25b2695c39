"""All that `doctor` finds out on one machine."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from inspan.core.errors import Cause, InspanError
from inspan.diagnosis import targets
from inspan.diagnosis.checks.access import check_access, check_torch_version
from inspan.diagnosis.checks.code import check_rccl, check_targets
from inspan.diagnosis.checks.links import check_interfaces, check_peers, check_rdma
from inspan.diagnosis.checks.notes import Notes
from inspan.diagnosis.checks.visibility import cards_in_use, check_override, posed_target
from inspan.diagnosis.machine.host import Machine, read_machine
from inspan.diagnosis.machine.libraries import Library, find_libraries, read_library
from inspan.diagnosis.probe_messages import Gpu, TorchFacts
from inspan.diagnosis.probing import Prober, ProbeResult, run_probes
from inspan.diagnosis.recognise import first_line, recognise

_PROVES = {"tensor": "torch", "matrix product": "rocBLAS"}
_FAILS_FOR = {"Triton kernel": Cause.TRITON_UNUSABLE, "peer copy": Cause.P2P_BROKEN}


class Examination(msgspec.Struct, frozen=True):
    machine: Machine
    gpus: tuple[Gpu, ...]  # as torch sees them
    libraries: list[Library]
    probes: list[ProbeResult]
    notes: Notes


def examine(files: Sequence[str], probe: bool, notify: Callable[[str], None]) -> Examination:
    """`files` are more libraries to read."""
    notes = Notes()
    torch, probes = None, []
    with contextlib.closing(Prober()) as prober:
        try:
            torch = prober.start()
            probes = run_probes(prober, torch, notify) if probe else []
        except InspanError as error:
            known = recognise(error.seen) if error.cause == Cause.WORKER_DIED else None
            notes.fault(Cause(known.cause if known else error.cause), error.seen, error.fix)
    if not probes:
        reason = "PyTorch does not work" if probe else "--no-probes was given"
        notes.unchecked.append(f"Whether code runs on the devices: {reason}.")
    libraries = find_libraries(torch.loaded if torch else (), os.environ)
    libraries += [read_library(Path(file)) for file in files]
    return judge(read_machine(), torch, libraries, probes, notes)


def judge(
    machine: Machine,
    torch: TorchFacts | None,
    libraries: list[Library],
    probes: list[ProbeResult],
    notes: Notes,
) -> Examination:
    """Causes come before what follows from them."""
    gpus = torch.gpus if torch else ()
    if torch:
        machine = msgspec.structs.replace(machine, versions=machine.versions | torch.versions)
        check_torch_version(torch.versions["torch"], notes)
    cards = cards_in_use(machine, notes)
    check_override(machine, cards, notes)
    check_access(cards, torch, notes)

    reported = {gpu.target for gpu in gpus}
    wanted = {target for target in reported if not targets.is_minor(target)} or reported
    wanted = wanted or {target for card in cards if (target := posed_target(machine, card))}
    check_targets(libraries, wanted, _proven(probes), notes)
    check_rccl(machine, cards, libraries, notes)
    check_peers(machine, cards, notes)
    check_interfaces(machine, notes)
    check_rdma(machine, bool(cards), notes)
    _judge_probes(probes, gpus, notes)
    return Examination(machine, gpus, libraries, probes, notes)


def _proven(probes: list[ProbeResult]) -> set[str]:
    results: defaultdict[str, set[str]] = defaultdict(set)
    for each in probes:
        if each.probe.gpus:
            results[each.probe.name].add(each.outcome.result)
    return {library for name, library in _PROVES.items() if results[name] == {"passed"}}


def _judge_probes(probes: list[ProbeResult], gpus: tuple[Gpu, ...], notes: Notes) -> None:
    """Cards that fail in the same way share a finding."""
    alike = defaultdict(list)
    for each in probes:
        if each.outcome.result != "passed":
            alike[each.probe.name, each.outcome].append(each.probe)
    for (name, outcome), (first, *others) in alike.items():
        on = f" ({gpus[first.gpus[0]].target})" if len(first.gpus) == 1 else ""
        which = f"{first}{on}{f' and {len(others)} more' if others else ''}"
        if outcome.result == "skipped":
            notes.unchecked.append(f"The {which}: {outcome.detail}.")
            continue
        known = recognise(outcome.detail)
        words = [first_line(outcome.detail), *(q.text for q in (known.evidence if known else ()))]
        seen = f"The {which} failed. {' '.join(dict.fromkeys(words))}"
        if name in _FAILS_FOR and not (known and known.cause == Cause.GPU_OUT_OF_MEMORY):
            notes.fault(_FAILS_FOR[name], seen)
        elif known:
            notes.fault(known.cause, seen, known.fix)
        else:
            notes.fault(Cause.GPU_FAULTY, seen)
