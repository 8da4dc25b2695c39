"""`inspan doctor`: examine this machine, or every node of a Ray cluster."""

import argparse
import functools
import os
import shlex
import socket
import tempfile
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from inspan.cli.doctor.layout import Host, advise_flags
from inspan.cli.doctor.links import try_transports
from inspan.cli.doctor.model import ModelFacts, check_fit, check_model
from inspan.cli.doctor.report import Report
from inspan.cli.findings_text import as_json
from inspan.cli.terminal import print_result
from inspan.core.errors import Cause, InspanError, bad_setting
from inspan.core.host_memory import host_memory
from inspan.diagnosis.checks.code import check_versions
from inspan.diagnosis.checks.notes import Notes
from inspan.diagnosis.examination import Examination, examine
from inspan.diagnosis.finding import Finding
from inspan.diagnosis.probing import scratch_caches
from inspan.front.display import tell
from inspan.scheduler.offload import pinnable_bytes

_NODE_SECONDS = 600.0  # each probe there has a deadline of its own


class _Visit(NamedTuple):
    node: Examination
    memory: int  # the host's
    pinnable: int  # of that, for weights that its cards cannot hold
    model: ModelFacts | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help="also check this model's files and size")
    add(
        "--distributed-executor-backend",
        choices=("mp", "uni", "ray"),
        help="ray examines every node of the cluster (default: this machine)",
    )
    add(
        "--library",
        action="append",
        default=[],
        metavar="FILE",
        help="also read this library's GPU targets; may be repeated",
    )
    add("--no-probes", action="store_true", help="run no code on the GPUs")
    add("--json", action="store_true", help="print one JSON object")
    add("--report", type=Path, metavar="FILE", help="write Markdown for a bug report")


def run(args: argparse.Namespace) -> int:
    on_ray = args.distributed_executor_backend == "ray"
    _check_paths(args.library, args.report)
    libraries = [os.path.abspath(file) for file in args.library]
    # Other nodes have another working folder.
    model = os.path.abspath(args.model) if args.model and os.path.exists(args.model) else args.model
    visit = functools.partial(_visit, model, libraries, not args.no_probes)
    notes = Notes()
    visits = _visit_cluster(visit, notes) if on_ray else {socket.gethostname(): visit()}
    nodes = {host: visited.node for host, visited in visits.items()}
    for host, node in nodes.items():
        _gather(node.notes, notes, host if on_ray else None)
    check_versions({host: node.machine for host, node in nodes.items()}, notes)
    facts = _judge_model(model, list(visits.values()), notes) if model is not None else None
    with tempfile.TemporaryDirectory(prefix="inspan-doctor-") as scratch:
        if not on_ray:  # other nodes would make the folder again, and keep it
            os.environ.update(scratch_caches(scratch))
        transports = try_transports(list(nodes.values()), on_ray, notes, tell)

    report = Report(nodes, transports, notes, facts)
    print_result(as_json(report.as_data()) if args.json else report.as_text())
    if args.report:
        _write(args.report, report.as_markdown())
    return 1 if notes.findings else 0


def _visit(model: str | None, libraries: list[str], probe: bool) -> _Visit:
    node = examine(libraries, probe, tell)
    facts = check_model(model, node.notes) if model is not None else None
    free, total = host_memory()
    has_bus = any(not gpu.is_integrated for gpu in node.gpus)
    return _Visit(node, total, pinnable_bytes(free, total) * has_bus, facts)


def _judge_model(model: str, visits: list[_Visit], notes: Notes) -> ModelFacts:
    """Nodes that lack the model have said so, and the one that knows most speaks for all."""
    known = [visit.model for visit in visits if visit.model and visit.model.runs]
    if not known:
        return ModelFacts()
    facts = max(known, key=lambda facts: facts.weights or 0)
    gpus = [gpu.memory for visit in visits for gpu in visit.node.gpus]
    hosts = [visit.memory for visit in visits if not visit.node.machine.cards]
    pinnable = sum(visit.pinnable for visit in visits) * (facts.runs == "native")
    facts = replace(facts, fits=check_fit(facts.weights, gpus, hosts, notes, pinnable))
    if not facts.fits:
        return facts
    nodes = [visit.node for visit in visits]
    found = [Host(n.gpus, any(port.is_active for port in n.machine.rdma_ports)) for n in nodes]
    words = ["inspan", "serve", model, *advise_flags(facts, found)]
    return replace(facts, command=shlex.join(words))


def _visit_cluster(visit: "functools.partial[_Visit]", notes: Notes) -> dict[str, _Visit]:
    from inspan.engine.cluster.nodes import run_on_every_node

    visits = {}
    try:
        for host, _, result in run_on_every_node(visit, _NODE_SECONDS):
            if isinstance(result, InspanError):
                notes.findings.append(
                    Finding(Cause(result.cause), result.seen, result.fix, host=host)
                )
            else:
                visits[host] = result
    except InspanError as error:
        if error.cause == Cause.BAD_SETTING:
            raise
        notes.fault(Cause(error.cause), error.seen, error.fix)
    return visits


def _gather(own: Notes, everyones: Notes, host: str | None) -> None:
    everyones.findings += [replace(finding, host=host) for finding in own.findings]
    everyones.advice += [replace(advice, host=host) for advice in own.advice]
    everyones.unchecked += [f"{host}: {what}" if host else what for what in own.unchecked]


def _check_paths(libraries: list[str], report: Path | None) -> None:
    for file in libraries:
        if not os.path.isfile(file):
            seen = f"--library {file} is not a file."
            raise bad_setting(seen, "Give the path of a shared library.")
    if report and (os.path.isdir(report) or not os.path.isdir(report.parent)):
        raise _unwritable(report, "it is a folder, or its folder does not exist")


def _write(report: Path, markdown: str) -> None:
    try:
        report.write_text(markdown, encoding="utf-8", errors="replace")
    except OSError as error:
        raise _unwritable(report, error.strerror) from None
    tell(f"Wrote {report}. Tokens and keys are removed; host names and paths are not.")


def _unwritable(report: Path, reason: str | None) -> InspanError:
    seen = f"--report {report} cannot be written: {reason}."
    return bad_setting(seen, "Name a file in a folder that you may write to.")
