import gzip
import json
import os
import subprocess
import sys

import pytest

from tests.serving import INSPAN, environment

LOG = "starting\n\x1b]0;title\x07 █ RuntimeError: HIP error: invalid device function\n"


def run(*arguments, given=b"", **env):
    command = [*INSPAN, "explain", *map(str, arguments)]
    return subprocess.run(
        command, input=given, capture_output=True, env=environment(**env), timeout=60
    )


def test_json_from_a_gzip_on_standard_input():
    result = run("-", "--json", given=gzip.compress(LOG.encode("utf-16")))
    (finding,) = json.loads(result.stdout)["findings"]
    assert (result.returncode, finding["cause"]) == (0, "gpu-arch-missing")
    assert finding["evidence"][0]["line"] == 2


def test_text_quotes_the_line_safely_in_any_locale(tmp_path):
    (tmp_path / "log").write_text(LOG, encoding="utf-8")
    output = run(tmp_path / "log", PYTHONIOENCODING="ascii").stdout.decode()
    assert output.startswith("[gpu-arch-missing]")
    assert "line 2: \\x1b]0;title\\x07 ? RuntimeError" in output
    assert "\nFix: " in output


@pytest.mark.parametrize(
    ("log", "verdict", "words"),
    [
        (b"INFO: Application startup complete.", "healthy", b"Nothing is wrong"),
        (b"", "unknown", b"unknown"),
    ],
)
def test_no_findings_says_which_kind(log, verdict, words):
    report = json.loads(run("-", "--json", given=log).stdout)
    assert (report["findings"], report["verdict"]) == ([], verdict)
    assert words in run("-", given=log).stdout


def test_an_error_that_no_sign_knows_is_shown_with_its_place():
    frame = '[rank1]:   File "/v/site-packages/vllm/worker.py", line 9, in execute_model\n'
    output = run("-", given=f"{frame}[rank1]: ValueError: \x07odd\n".encode()).stdout.decode()
    place = "line 2, rank 1, during serving, raised by vllm in execute_model"
    assert f"First error: {place}\n  ValueError: \\x07odd\nNext: Search vllm's issues" in output


@pytest.mark.parametrize("name", ["absent", ".", "broken.gz"])
def test_a_file_that_cannot_be_read(tmp_path, name):
    (tmp_path / "broken.gz").write_bytes(b"\x1f\x8b" + b"not an archive" * 9)
    result = run(tmp_path / name)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 2)


def test_a_reader_that_has_left_is_no_fault():
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        command = [*INSPAN, "explain", "-"]
        result = subprocess.run(command, input=b"", stdout=pipe, stderr=subprocess.PIPE, timeout=60)
    assert (result.returncode, result.stderr) == (0, b"")


def test_torch_is_never_imported():
    script = "import sys; sys.modules['torch'] = None; from inspan.cli.main import main; main()"
    command = [sys.executable, "-c", script, "explain", "-"]
    result = subprocess.run(command, input=LOG.encode(), capture_output=True, timeout=60)
    assert b"gpu-arch-missing" in result.stdout
