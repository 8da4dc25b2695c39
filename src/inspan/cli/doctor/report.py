"""`doctor`'s results: for a terminal, as JSON, and as Markdown for a bug report."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import msgspec
from rich.console import Console
from rich.table import Table
from rich.text import Text

from inspan.cli.doctor.links import TransportResult
from inspan.cli.doctor.model import ModelFacts
from inspan.cli.findings_text import describe
from inspan.cli.terminal import one_line, printable
from inspan.diagnosis.checks.notes import Notes, size
from inspan.diagnosis.examination import Examination
from inspan.diagnosis.machine.cards import Card
from inspan.diagnosis.machine.network import RdmaPort
from inspan.diagnosis.secrets import without_secrets

_FORMAT = 1


@dataclass(frozen=True)
class Report:
    nodes: dict[str, Examination]  # by host
    transports: list[TransportResult]
    notes: Notes  # of them all
    model: ModelFacts | None

    def as_data(self) -> dict[str, Any]:
        return {
            "version": _FORMAT,
            "model": self.model,
            **msgspec.structs.asdict(self.notes),
            "libraries": [
                {"host": host, **msgspec.to_builtins(library)}
                for host, node in self.nodes.items()
                for library in node.libraries
            ],
            "nodes": [
                {
                    "host": host,
                    **msgspec.structs.asdict(node.machine),
                    "gpus": node.gpus,
                    "probes": [
                        msgspec.structs.asdict(each.probe) | msgspec.structs.asdict(each.outcome)
                        for each in node.probes
                    ],
                }
                for host, node in self.nodes.items()
            ],
            "transports": self.transports,
        }

    def as_text(self) -> str:
        table = Table(box=None, pad_edge=False)
        for heading in ("", *self.nodes):
            table.add_column(Text(one_line(heading)), overflow="fold")
        for row in self._rows():
            table.add_row(*(Text(printable(cell)) for cell in row))
        console = Console()
        with console.capture() as drawn:
            console.print(table)
        return f"{drawn.get()}\n{self._conclusions()}"

    def as_markdown(self) -> str:
        rows = [["", *self.nodes], *self._rows()]
        lines = ["| " + " | ".join(map(_markdown_cell, row)) + " |" for row in rows]
        lines.insert(1, "|---" * len(rows[0]) + "|")
        conclusions = self._conclusions()
        fence = "```" + max(re.findall("`+", conclusions), key=len, default="")
        page = ["# `inspan doctor`", "", f"{fence}text", conclusions, fence, "", *lines, ""]
        return without_secrets("\n".join(page))

    def _rows(self) -> list[list[str]]:
        """One for each fact, with a cell for each node."""
        columns = [_facts(node) for node in self.nodes.values()]
        names = dict.fromkeys(name for column in columns for name in column)
        return [[name, *(column.get(name, "-") for column in columns)] for name in names]

    def _conclusions(self) -> str:
        notes, parts = self.notes, []
        if self.model and self.model.runs:
            parts.append(_model(self.model))
        if self.model and self.model.command:
            parts.append(f"To serve it:\n  {printable(self.model.command)}")
        if self.transports:
            results = [f"{t.name} {'passed' if t.passed else 'failed'}" for t in self.transports]
            parts.append(f"Transports: {', '.join(results)}.")
        if notes.unchecked:
            parts.append("\n  ".join(["Not checked:", *map(one_line, notes.unchecked)]))
        parts += [f"Advice: {describe(advice, with_mechanism=False)}" for advice in notes.advice]
        parts += map(describe, notes.findings)
        return "\n\n".join(parts if notes.findings else [*parts, "No fault was found."])


def _facts(node: Examination) -> dict[str, str]:
    machine = node.machine
    seen = Counter(f"{gpu.name} ({gpu.target})" for gpu in node.gpus)
    probes = Counter((each.probe.name, each.outcome.result) for each in node.probes)
    facts = {
        "cards": "\n".join(map(_card, machine.cards)) or "none",
        "torch sees": ", ".join(f"{count} x {gpu}" for gpu, count in seen.items()) or "no GPU",
        **machine.versions,
        "/dev/shm": "unknown" if machine.shm_free is None else f"{size(machine.shm_free)} free",
        "memlock": "no limit" if machine.memlock is None else size(machine.memlock),
        "RDMA": "\n".join(map(_port, machine.rdma_ports)) or "none",
        "variables": "\n".join(f"{name}={value}" for name, value in machine.variables.items()),
        "libraries": "\n".join(
            f"{library.path}: {library.unreadable or ' '.join(library.targets) or 'no GPU code'}"
            for library in node.libraries
        ),
        "probes": "\n".join(f"{name}: {count} {how}" for (name, how), count in probes.items()),
    }
    return {name: text for name, text in facts.items() if text}


def _model(model: ModelFacts) -> str:
    how = "on built-in layers" if model.runs == "native" else "through transformers"
    if model.weights is None or model.fits is None:
        return f"The model runs {how}."
    fit = "fit" if model.fits else "do not fit"
    return f"The model runs {how}, and its {size(model.weights)} of weights {fit} in memory."


def _card(card: Card) -> str:
    slot = card.slot
    parts = [
        f"{slot.address} {card.name}",
        card.target,
        card.memory and size(card.memory),
        slot.largest_bar and f"BAR {size(slot.largest_bar)}",
        slot.iommu and f"IOMMU {slot.iommu}",
        slot.acs_redirects and "ACS on",
        card.has_atomics is False and "no PCIe atomics",
        card.closed and f"cannot open {card.closed.path}",
    ]
    return ", ".join(part for part in parts if isinstance(part, str) and part)


def _port(port: RdmaPort) -> str:
    heading = f"{port.name} {port.link_layer}, {'up' if port.is_active else 'down'}"
    gids = [f"  GID {gid.index}: {gid.kind} {gid.address} {gid.interface}" for gid in port.gids]
    return "\n".join([heading, *gids])


def _markdown_cell(text: str) -> str:
    """As code, so that nothing in it is taken for markup."""
    lines = printable(text).replace("`", "'").replace("|", "\\|").splitlines()
    return "<br>".join(f"`{line.strip()}`" for line in lines if line.strip())
