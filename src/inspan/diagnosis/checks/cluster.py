"""What must be alike on every node."""

from collections import defaultdict
from collections.abc import Mapping

from inspan.core.errors import Cause
from inspan.diagnosis.checks.notes import Notes
from inspan.diagnosis.machine.host import Machine

_MUST_MATCH = ("inspan", "nccl", "rccl")  # Ray itself insists on one Ray and one Python
_SHOULD_MATCH = ("torch", "triton")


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
