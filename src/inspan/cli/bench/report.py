"""A measurement as figures, under the names that `vllm bench serve` saves them by."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from inspan.cli.bench.load import Measurement, Timeline
from inspan.cli.bench.workload import Workload
from inspan.cli.terminal import one_line
from inspan.core.errors import InspanError

Report = dict[str, Any]
_TOTALS = {
    "completed": "Completed requests",
    "failed": "Failed requests",
    "duration": "Duration (s)",
    "total_input_tokens": "Input tokens",
    "cached_input_tokens": "  from the server's cache",
    "total_output_tokens": "Output tokens",
    "request_throughput": "Requests/s",
    "output_throughput": "Output tokens/s",
    "total_token_throughput": "Total tokens/s",
}
_LATENCIES = {
    "ttft": "Time to first token",
    "itl": "Time between tokens",
    "tpot": "Time per output token",
    "e2el": "Whole request",
}
_BUSY_CLIENT_SHARE = 0.9
_FAILURES_SHOWN = 5


def summarise(measurement: Measurement, workload: Workload, percentiles: list[float]) -> Report:
    """Failed requests add to `failed` and to the duration, and to nothing else."""
    usages = [timeline.usage for timeline in measurement.completed]
    inputs = sum(usage.prompt_tokens for usage in usages)
    outputs = sum(usage.completion_tokens for usage in usages)
    details = [usage.prompt_tokens_details for usage in usages if usage.prompt_tokens_details]
    seconds = measurement.seconds
    report: Report = {
        "model_id": measurement.model,
        "seed": workload.seed,
        "num_prompts": workload.requests,
        "max_concurrency": workload.concurrency,
        "request_rate": workload.rate if math.isfinite(workload.rate) else None,
        "completed": len(usages),
        "failed": measurement.failures.total(),
        "duration": seconds,
        "total_input_tokens": inputs,
        "cached_input_tokens": sum(d.cached_tokens or 0 for d in details) if details else None,
        "total_output_tokens": outputs,
        "request_throughput": len(usages) / seconds,
        "output_throughput": outputs / seconds,
        "total_token_throughput": (inputs + outputs) / seconds,
        "client_cpu_share": measurement.client_cpu_seconds / seconds,
    }
    columns = _columns(percentiles)
    for metric, samples in _latencies(measurement.completed).items():
        figures = _milliseconds(samples, percentiles)
        report |= {f"{c}_{metric}_ms": figure for c, figure in zip(columns, figures, strict=True)}
        for name, measure in (("median", np.median), ("std", np.std)):
            report[f"{name}_{metric}_ms"] = 1000 * float(measure(samples)) if samples else None
    report["errors"] = [
        {"count": count, "cause": fault.cause, "message": fault.seen}
        for fault, count in measurement.failures.most_common()
    ]
    return report


def as_table(report: Report, percentiles: list[float], metrics: list[str]) -> str:
    columns = _columns(percentiles)
    lines = [f"{one_line(report['model_id'])}, seed {report['seed']}", ""]
    lines += [_row(label, [report[key]]) for key, label in _TOTALS.items()]
    lines += ["", _row("Latency (ms)", columns)]
    for metric in metrics:
        figures = [report[f"{column}_{metric}_ms"] for column in columns]
        lines.append(_row(_LATENCIES[metric], figures))
    if report["completed"] and report["client_cpu_share"] > _BUSY_CLIENT_SHARE:
        lines += ["", "This client kept a whole core busy, so the server may be faster than shown."]
    return "\n".join(lines)


def failure_error(measurement: Measurement) -> InspanError:
    kinds = measurement.failures.most_common()
    failed = measurement.failures.total()
    lines = [f"{failed} of {failed + len(measurement.completed)} requests failed:"]
    lines += [f"  {count} × {fault.seen}" for fault, count in kinds[:_FAILURES_SHOWN]]
    if len(kinds) > _FAILURES_SHOWN:
        lines.append(f"  and {len(kinds) - _FAILURES_SHOWN} other messages, which --json lists")
    commonest = kinds[0][0]
    return InspanError(commonest.cause, "\n".join(lines), commonest.fix)


def _latencies(timelines: list[Timeline]) -> dict[str, list[float]]:
    """`itl` is between chunks; `tpot` stays per token even where a chunk holds several."""
    samples: dict[str, list[float]] = {metric: [] for metric in _LATENCIES}
    for timeline in timelines:
        times = timeline.token_times or [timeline.ended]
        samples["ttft"].append(times[0] - timeline.sent)
        samples["itl"] += np.diff(times).tolist()
        if timeline.usage.completion_tokens > 1:
            samples["tpot"].append((times[-1] - times[0]) / (timeline.usage.completion_tokens - 1))
        samples["e2el"].append(timeline.ended - timeline.sent)
    return samples


def _columns(percentiles: list[float]) -> list[str]:
    return ["mean", *(f"p{percentile:g}" for percentile in percentiles)]


def _milliseconds(seconds: list[float], percentiles: list[float]) -> list[float | None]:
    if not seconds:
        return [None] * (1 + len(percentiles))
    return [1000 * float(s) for s in (np.mean(seconds), *np.percentile(seconds, percentiles))]


def _row(label: str, values: Sequence[str | float | None]) -> str:
    return f"{label:<26}" + "".join(f"{_cell(value):>12}" for value in values)


def _cell(value: str | float | None) -> str:
    if value is None or isinstance(value, str):
        return value or "-"
    return f"{value:,}" if isinstance(value, int) else f"{value:,.2f}"
