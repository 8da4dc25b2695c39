"""`inspan run-batch`."""

import asyncio
import codecs
import contextlib
import json
import signal
import subprocess
from types import SimpleNamespace
from unittest import mock

import pytest

from inspan.cli.main import main
from inspan.core.errors import InspanError
from inspan.server.batch.calls import Caller
from inspan.server.batch.journal import Journal
from inspan.server.batch.lines import Line, Lines
from tests.forkserver import inspan_command
from tests.server.support import CHAT, USER
from tests.serving import START_SECONDS, wait_until, write_tiny_model


def line(custom_id, url="/v1/completions", **body):
    call = {"custom_id": custom_id, "method": "POST", "url": url, "body": body}
    return json.dumps(call, ensure_ascii=False)


def read(path):
    with contextlib.closing(Lines(str(path))) as lines:
        return [(one.key, one.call()) for one in lines]


def test_a_killed_run_goes_on_and_a_bad_line_fails_alone(tmp_path):
    source, output, journal = (tmp_path / name for name in ("in", "out", "out.partial"))
    model = write_tiny_model(tmp_path)
    flags = "--load-format dummy --dtype float32 --no-keeper --served-model-name tiny"
    command = [*inspan_command(), "run-batch", "-i", source, "-o", output, "--model", model]
    command += [*flags.split(), "--max-num-queued-reqs", "3", "--kv-cache-memory-bytes", "64M"]
    quick = [line(f"q{i}", prompt="Hi", max_tokens=i + 1, ignore_eos=True) for i in range(8)]
    rest = [
        line("chat", CHAT, messages=[USER], max_tokens=2),
        line("hot", prompt="Hi", temperature=-1),
        line("other", prompt="Hi", model="other"),
        line("stream", prompt="Hi", stream=True),
        line("route", "/sleep"),
        '{"custom_id": "torn',
        line("later", "/v1/responses", input="Hi", background=True),
        line("response", "/v1/responses", input="Hi", max_output_tokens=2),
        quick[0],
    ]
    endless = line("endless", prompt="Hi", max_tokens=100_000, ignore_eos=True)
    source.write_text("\n".join([endless, *quick]))
    output.write_text("an earlier run's")
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as run:
        try:
            wait_until(
                lambda: run.poll() or (journal.exists() and journal.read_text().count("\n") == 9),
                "the quick lines",
                START_SECONDS,
            )
        finally:
            run.send_signal(signal.SIGKILL)
    assert output.read_text() == "an earlier run's"
    kept = [json.loads(text)["result"] for text in journal.read_text().splitlines()[1:]]
    journal.write_bytes(journal.read_bytes()[:-20])  # as if the kill had come in a write

    source.write_text("\n".join([*rest, *quick]))
    ended = subprocess.run(command, capture_output=True, text=True, timeout=START_SECONDS)
    assert ended.returncode == 0, ended.stderr
    assert "7 of 17 lines are done" in ended.stderr
    assert "17 of 17 lines are done, and 6 failed" in ended.stderr
    assert "with 400" in ended.stderr and "with 429" not in ended.stderr
    results = [json.loads(text) for text in output.read_text().splitlines()]
    names = ["chat", "hot", "other", "stream", "route", None, "later", "response", "q0"]
    names += [f"q{i}" for i in range(8)]
    assert [result["custom_id"] for result in results] == names
    assert [result in results for result in kept] == [True] * 7 + [False]
    statuses = [result["response"] and result["response"]["status_code"] for result in results]
    assert statuses == [200, 400, 404, None, None, None, None, *[200] * 10]
    assert [bool(result["error"]) for result in results] == [s != 200 for s in statuses]
    assert "Line 6" in results[5]["error"]["message"]
    assert results[7]["response"]["body"]["usage"]["output_tokens"] == 2
    lengths = [result["response"]["body"]["usage"]["completion_tokens"] for result in results[9:]]
    assert lengths == list(range(1, 9))
    assert not journal.exists()


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", "\r").rstrip().encode(),
        lambda text: ("\n" + text.replace("\n", "  \n\n\ufeff")).encode(),
    ],
)
def test_a_file_as_it_was_saved_is_read_as_a_clean_one(tmp_path, save):
    text = line("a", prompt="Tromsø\u2028😀") + "\n" + line("b", prompt="x") + "\n"
    (tmp_path / "clean").write_bytes(text.encode())
    (tmp_path / "saved").write_bytes(save(text))
    assert read(tmp_path / "saved") == read(tmp_path / "clean")
    assert json.loads(bytes(read(tmp_path / "saved")[0][1].body)) == {"prompt": "Tromsø\u2028😀"}


@pytest.mark.parametrize(
    ("content", "output", "words"),
    [
        (b"", "out", "has no request"),
        (json.dumps([json.loads(line("a"))], indent=1).encode(), "out", "Line 1 must be"),
        (line("Tromsø").encode("cp1252"), "out", "not in UTF-8"),
        (line("a").encode(), "in", "would replace"),
        (line("a").encode(), ".", "not a plain file"),
        (line("a").encode(), "no/folder", "cannot be written"),
    ],
)
def test_a_mistake_is_found_before_a_model_loads(
    tmp_path, capsys, monkeypatch, content, output, words
):
    monkeypatch.setattr("inspan.cli.serve.start_log", lambda given: None)
    (tmp_path / "in").write_bytes(content)
    assert main(["run-batch", "-i", f"{tmp_path}/in", "-o", f"{tmp_path}/{output}", "none"]) == 2
    assert words in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_a_full_queue_fails_a_line_only_if_no_other_can_have_filled_it(monkeypatch):
    monkeypatch.setattr("inspan.server.batch.calls._RETRY_SECONDS", 0)

    async def outcomes(*statuses):
        """The first call ends just before the second, which it has crowded out."""
        caller, left = Caller(SimpleNamespace()), list(statuses)

        async def post(call):
            await asyncio.sleep(0)
            return left.pop(0), b'{"error": {}}'

        caller._post = post
        calls = [caller.answer(Line(1, "", line(name).encode())) for name in "ab"]
        return [outcome for outcome, _ in await asyncio.gather(*calls)]

    assert asyncio.run(outcomes(200, 429, 200)) == ["answered", "answered"]
    assert asyncio.run(outcomes(200, 429, 429)) == ["answered", "failed"]


def test_a_read_only_output_or_a_full_temporary_folder_is_named(tmp_path, capsys, monkeypatch):
    for name in ("in", "out"):
        (tmp_path / name).write_text(line("a"))
    monkeypatch.setattr("os.access", lambda *_: False)  # root may write any file
    assert main(["run-batch", "-i", f"{tmp_path}/in", "-o", f"{tmp_path}/out", "none"]) == 2
    assert "read-only" in capsys.readouterr().err
    with open("/dev/full", "wb", buffering=0) as full:
        monkeypatch.setattr("tempfile.TemporaryFile", lambda: full)
        with pytest.raises(InspanError, match="temporary folder: No space"):
            read(tmp_path / "in")


def test_a_full_disk_at_the_end_keeps_the_results_private_and_leaves_no_draft(tmp_path):
    output = tmp_path / "out"
    output.touch(0o600)
    with contextlib.closing(Journal(output, ["m"])) as journal:
        journal.add("a-1", "answered", b"{}")
        with (
            mock.patch("os.fsync", side_effect=OSError(28, "No space")),
            pytest.raises(InspanError, match="No space"),
        ):
            journal.publish(["a-1"])
    modes = {path.name: path.stat().st_mode & 0o777 for path in tmp_path.iterdir()}
    assert modes == {"out": 0o600, "out.partial": 0o600}


def test_a_journal_is_for_one_run_of_one_model(tmp_path):
    output, path = tmp_path / "out", tmp_path / "out.partial"
    first_version = (
        b'{"inspan_batch":1,"models":["m"]}\n{"key":"a-1","outcome":"answered","result":{"id":1}}\n'
    )
    path.write_bytes(first_version)
    with pytest.raises(InspanError, match="another model"):
        Journal(output, ["other"])
    with contextlib.closing(Journal(output, ["m"])) as journal:
        with pytest.raises(InspanError, match="Another run"):
            Journal(output, ["m"])
        journal.publish(["a-1"])
    assert output.read_text() == '{"id":1}\n'
    path.write_bytes(first_version.replace(b":1,", b":2,"))
    with pytest.raises(InspanError, match="later release"):
        Journal(output, ["m"])
