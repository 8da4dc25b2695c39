"""logs.txt holds short logs under their causes, with a blank line between one and the next."""

import gzip
import io
import json
import re
import textwrap
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inspan.core.errors import Cause, InspanError
from inspan.diagnosis.logs.explain import explain
from inspan.diagnosis.logs.passages import decoded

_, *SECTIONS = re.split(r"(?m)^== (.*)\n", (Path(__file__).parent / "logs.txt").read_text())
LOGS = [
    (expected, log.strip("\n") + "\n")
    for expected, logs in zip(SECTIONS[::2], SECTIONS[1::2], strict=True)
    for log in logs.strip("\n").split("\n\n")
]
NO_CODE = "RuntimeError: HIP error: invalid device function\n"
MAGIC_NUMBERS = (b"\x1f\x8b", b"\x7fELF", b"PK", b"\xfd7z", b"(\xb5")
FILLER = "INFO 05-01 10:00:00 [model.py:541] Nothing of note happens on this line\n"


def explained(data):
    data = data.encode() if isinstance(data, str) else data
    return explain(decoded(io.BufferedReader(io.BytesIO(data))))


def answer(data):
    explanation = explained(data)
    return explanation.findings[0].cause if explanation.findings else explanation.verdict


def each_line(change):
    return lambda log: "".join(f"{change(line)}\n" for line in log.splitlines())


PASTES = {
    "colours": each_line(lambda line: re.sub(r"(\w+)", "\x1b[1;36m\\1\x1b[0m", line)),
    "colours through syslog": each_line(lambda line: re.sub(r"(\w+)", r"#033[32m\1#033[0m", line)),
    "crlf": lambda log: log.replace("\n", "\r\n"),
    "cr": lambda log: log.replace("\n", "\r"),
    "utf-16": lambda log: log.encode("utf-16"),
    "utf-16 with no mark": lambda log: log.encode("utf-16-le"),
    "gzip": lambda log: gzip.compress(log.encode()),
    "gzip of utf-16": lambda log: gzip.compress(log.encode("utf-16")),
    "compose": each_line(lambda line: f"llm-1  | {line}"),
    "kubectl": each_line(lambda line: f"[pod/llm-0/server] 2026-01-02T10:00:00.1Z {line}"),
    "slurm": each_line(lambda line: f"1: {line}"),
    "journald": each_line(lambda line: f"Jan 02 10:00:00 n1 server[77]: {line}"),
    "docker's json": each_line(lambda line: json.dumps({"log": line, "stream": "stderr"})),
    "markdown": lambda log: f"It fails:\n\n> ```\n{textwrap.indent(log, '> ')}> ```\n",
    "typographic quotes": lambda log: log.replace("'", "’").replace(" ", "\u00a0"),
    "wrapped at words": each_line(lambda line: textwrap.fill(line, 72)),
    "wrapped anywhere": each_line(lambda line: "\n".join(re.findall(".{1,80}", line))),
    "two ranks": each_line(lambda line: f"[rank0]: {line}\n[rank1]: {line}"),
}


@pytest.mark.parametrize(("expected", "log"), LOGS, ids=[expected for expected, _ in LOGS])
def test_a_log_gets_its_cause(expected, log):
    assert answer(log) == expected


@pytest.mark.parametrize("paste", PASTES)
def test_how_a_log_is_pasted_changes_nothing(paste):
    opening = f"{FILLER.strip()}, {'and it goes on ' * 20}\n"
    answers = [(expected, answer(PASTES[paste](opening + log)), log) for expected, log in LOGS]
    assert [each for each in answers if each[0] != each[1]] == []


@pytest.mark.parametrize("cause", sorted(set(Cause) - {Cause.NOT_READY, Cause.SHUT_DOWN}))
def test_inspans_own_errors_keep_their_cause_and_fix(cause):
    (finding,) = explained(f"inspan: {InspanError(cause, 'It broke.', 'Mend it.')}\n").findings
    assert (finding.cause, finding.fix) == (cause, "Mend it.")


def test_the_first_fault_comes_first_and_its_follow_ons_not_at_all():
    refused = "n2:9:9 [0] NCCL WARN Connect to 192.0.2.2<45> returned 113(No route to host)\n"
    no_room = "torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2.00 MiB.\n"
    causes = [finding.cause for finding in explained(no_room + refused + NO_CODE).findings]
    assert causes == ["gpu-out-of-memory", "gpu-arch-missing"]


@pytest.mark.parametrize(
    ("frame", "flag"),
    [("vllm/v1/worker.py", "--max-num-seqs"), ("sglang/srt/runner.py", "--mem-fraction-static")],
)
def test_the_fix_is_for_the_program_that_wrote_the_log(frame, flag):
    log = f'  File "/venv/{frame}"\ntorch.OutOfMemoryError: CUDA out of memory. Tried to allocate'
    assert flag in explained(log).findings[0].fix


def test_a_silent_hang_quotes_the_card_the_library_and_the_wait():
    log = next(log for expected, log in LOGS if expected == "collective-library-bug")
    assert [quote.line for quote in explained(log).findings[0].evidence] == [1, 2, 4]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(0, 30), st.integers(0, 2400))
def test_a_message_is_found_and_numbered_wherever_the_text_is_cut(lines, size):
    log = FILLER * lines + NO_CODE + FILLER * 20
    pieces = [log[:size], log[size : size + 40], log[size + 40 :]]
    (finding,) = explain(iter(pieces)).findings
    (quote,) = finding.evidence
    assert quote.line == lines + 1
    assert "invalid device function" in quote.text


def test_a_fault_after_a_long_and_healthy_life():
    request = 'INFO: 127.0.0.1:5 - "POST /v1/completions HTTP/1.1" 200 OK\n'
    prompt = f"INFO 05-01 10:00:00 Received request 1: prompt: {NO_CODE}"
    (finding,) = explained((request + prompt) * 5000 + NO_CODE).findings
    assert finding.evidence[0].line == 10_001


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_lines_are_numbered_through_a_long_file(line_end):
    (finding,) = explained((FILLER * 3000 + NO_CODE).replace("\n", line_end)).findings
    assert finding.evidence[0].line == 3001


def test_a_long_line_is_quoted_around_the_message():
    (finding,) = explained("bar|\r" * 2000 + NO_CODE.strip() + " x" * 2000 + "\n").findings
    assert "invalid device function" in finding.evidence[0].text
    assert len(finding.evidence[0].text) < 300


def test_a_log_that_was_rotated_under_its_writer_begins_with_zeros():
    assert answer(bytes(4096) + NO_CODE.encode()) == "gpu-arch-missing"


def test_a_library_is_refused_though_it_holds_the_messages():
    with pytest.raises(OSError, match="program"):
        answer(b"\x7fELF\x02\x01\x01\x00" + NO_CODE.encode())


def test_an_archive_that_is_cut_short_gives_what_it_has():
    numbered = "".join(f"{number} {FILLER}" for number in range(3000))
    assert answer(gzip.compress((NO_CODE + numbered).encode())[:-2000]) == "gpu-arch-missing"


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.binary().filter(lambda data: not data.startswith(MAGIC_NUMBERS)))
def test_noise_is_unknown(data):
    assert answer(data) == "unknown"
