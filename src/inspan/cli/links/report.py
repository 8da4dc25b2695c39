"""What `inspan links` found, as JSON and as text."""

from typing import Any

import msgspec
import numpy as np

from inspan.cli.terminal import one_line
from inspan.core.model.spec import ModelSpec
from inspan.core.protocol.ranks import LinkRoute, describe_groups, describe_routes
from inspan.core.settings import DTYPE_BYTES
from inspan.diagnosis.probe_messages import DECODE_BYTES, TIMED_BYTES
from inspan.engine.ladder.report import Finding, LinkReport

Report = dict[str, Any]
_VERSION = 1


def report_of(found: LinkReport, spec: ModelSpec | None) -> Report:
    devices = []
    for rank, (where, found_there) in enumerate(zip(found.ranks, found.devices, strict=True)):
        gpus = found_there.facts.gpus
        devices.append(
            {
                "rank": rank,
                "host": where.host,
                "address": where.address,
                "device": f"gpu {where.device}" if gpus else "cpu",
                "name": dict(enumerate(gpus)).get(where.device or 0),
                "fault": msgspec.structs.asdict(found_there.fault) if found_there.fault else None,
            }
        )
    has_gpus = any(each.facts.gpus for each in found.devices)
    report: Report = {
        "version": _VERSION,
        "devices": devices,
        "transports": [_transport(tested, spec, has_gpus, found.stages) for tested in found.tested],
        "chosen": None,
        "groups": [],
    }
    if (routes := found.routes) is not None:
        report["chosen"] = _route(next(iter(routes.values()), LinkRoute()))
        report["groups"] = [{"ranks": group} | _route(route) for group, route in routes.items()]
    return report


def as_text(report: Report) -> str:
    rows = [
        [d["rank"], d["host"], d["address"], f"{d['device']} {d['name'] or ''}", _verdict(d)]
        for d in report["devices"]
    ]
    parts = [_table(["Rank", "Host", "Address", "Device", "Tensor"], rows)]
    transports = report["transports"]
    has_several = len({tuple(group) for row in transports for group in row["groups"]}) > 1
    names = [row["name"] + f" for {_groups(row)}" * has_several for row in transports]
    if transports:
        columns = {"latency_us": "8 KiB (µs)", "bandwidth_gb_per_s": "8 MiB (GB/s)"}
        if any(row["ms_per_token"] for row in transports):
            columns["ms_per_token"] = "Per token (ms)"
        rows = [
            [name, _verdict(t), *("-" if t[k] is None else f"{t[k]:.2f}" for k in columns)]
            for name, t in zip(names, transports, strict=True)
        ]
        parts.append(_table(["Transport", "Verdict", *columns.values()], rows))
    labelled = [(f"rank {device['rank']}", device) for device in report["devices"]]
    for label, row in [*labelled, *zip(names, transports, strict=True)]:
        if fault := row["fault"]:
            seen = one_line(fault["seen"])
            parts.append(f"{label}: [{fault['cause']}] {seen}\nFix: {fault['fix']}")
    return "\n\n".join([*parts, _conclusion(report)])


def _route(route: LinkRoute) -> Report:
    return {
        "transport": route.transport,
        "name": route.rungs[0].name,
        "bulk": route.bulk and {"name": route.bulk.name, "from_bytes": route.bulk_bytes},
    }


def _transport(tested: Finding, spec: ModelSpec | None, has_gpus: bool, stages: int) -> Report:
    verdict = tested.verdict
    row: Report = {
        "name": verdict.route.name,
        "groups": tested.groups,
        "transport": verdict.route.transport,
        "in_graph": verdict.route.in_graph,
        "environment": verdict.route.environment,
        "fault": msgspec.structs.asdict(verdict.fault) if verdict.fault else None,
    } | dict.fromkeys(("latency_us", "bandwidth_gb_per_s", "ms_per_token"))
    if seconds := verdict.seconds:
        row["latency_us"] = seconds[DECODE_BYTES] * 1e6
        row["bandwidth_gb_per_s"] = TIMED_BYTES[-1] / seconds[TIMED_BYTES[-1]] / 1e9
        if spec:
            size = spec.hidden_size * DTYPE_BYTES["float16" if has_gpus else "float32"]
            each = float(np.interp(size, list(seconds), list(seconds.values())))
            sums = (2 * len(spec.layers) + 1) / stages  # one is the embedding's
            row["ms_per_token"] = (sums if tested.is_stage else 1) * each * 1e3
    return row


def _verdict(row: Report) -> str:
    return row["fault"]["cause"] if row["fault"] else "ok"


def _groups(row: Report) -> str:
    return describe_groups(map(tuple, row["groups"]))


def _conclusion(report: Report) -> str:
    if report["chosen"] is None:
        return "These devices cannot serve together."
    if not report["groups"]:
        return "One device needs no transport."
    names = {}
    for chosen in report["groups"]:
        bulk = chosen["bulk"]
        rest = f", and {bulk['name']} from {bulk['from_bytes'] >> 10} KiB" if bulk else ""
        names[tuple(chosen["ranks"])] = chosen["name"] + rest
    return f"`inspan serve` would use {describe_routes(names)}."


def _table(heads: list[str], rows: list[list[Any]]) -> str:
    lines = [heads, *([one_line(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
