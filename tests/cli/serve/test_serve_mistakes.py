"""A start-up mistake gets a cause and a fix in a few lines."""

import errno
import socket
import subprocess

import pytest

import inspan
from inspan.server.listener import listen
from tests.forkserver import inspan_command
from tests.serving import START_SECONDS, environment, write_tiny_model


def run(*arguments):
    return subprocess.run(
        [*inspan_command(), *map(str, arguments)],
        env=environment(HF_HUB_OFFLINE="1"),
        capture_output=True,
        text=True,
        timeout=START_SECONDS,
    )


def assert_explained(result, cause, mention):
    assert result.returncode == (2 if cause == "bad-setting" else 1), result.stderr
    assert "Traceback" not in result.stderr
    _, found, explanation = result.stderr.partition(f"inspan: [{cause}] ")
    assert found, result.stderr
    assert mention in explanation
    assert explanation.splitlines()[-1].startswith("Fix: ")
    assert len(explanation.splitlines()) <= 4


@pytest.mark.parametrize(
    ("flags", "cause", "mention"),
    [
        ("--frobnicate", "bad-setting", "--frobnicate"),
        ("--dtype int3", "bad-setting", "float32"),
        ("--max-num-seqs many", "bad-setting", "--max-num-seqs"),
        ("--gpu-memory-utilization 1.5", "bad-setting", "--gpu-memory-utilization"),
        ("--port 70000", "bad-setting", "--port"),
        ("--max-model-len 9999999", "bad-setting", "--max-model-len"),
        ("--host not..valid", "wrong-interface", "--host"),
        ("", "model-not-found", "safetensors"),
        (
            "--load-format dummy --max-model-len 512 --num-gpu-blocks-override 2",
            "kv-cache-too-small",
            "--max-model-len",
        ),
    ],
)
def test_a_bad_flag(tmp_path, flags, cause, mention):
    result = run("serve", write_tiny_model(tmp_path), "--port", 0, *flags.split())
    assert_explained(result, cause, mention)


def test_a_missing_model(tmp_path):
    assert_explained(run("serve", tmp_path / "gone", "--port", 0), "model-not-found", "gone")


def test_a_port_in_use_is_found_before_the_model_is_looked_for(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        assert_explained(run("serve", tmp_path / "gone", "--port", port), "port-in-use", str(port))


def test_an_address_that_the_machine_lacks(monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EADDRNOTAVAIL, "Cannot assign requested address")

    monkeypatch.setattr(socket, "create_server", refuse)
    with pytest.raises(inspan.InspanError) as raised:
        listen("127.0.0.9", 0)
    assert raised.value.cause == "wrong-interface"


@pytest.mark.parametrize(
    ("arguments", "mention"), [([], "serve"), (["srve"], "serve"), (["serve"], "MODEL")]
)
def test_an_incomplete_command(arguments, mention):
    assert_explained(run(*arguments), "bad-setting", mention)


def test_version_and_help():
    assert run("--version").stdout == f"inspan {inspan.__version__}\n"
    assert "bench" in run("--help").stdout
    assert "--max-model-len" in run("serve", "--help").stdout
