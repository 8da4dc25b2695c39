"""Running `inspan serve`, or a peer's server, on loopback for a benchmark."""

import contextlib
import http.client
import json
import os
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import tokenizers
from offline import VLLM_ENVIRONMENT

INSPAN = [sys.executable, "-m", "inspan"]
START_SECONDS, STOP_SECONDS = 600, 30


@dataclass
class Server:
    process: psutil.Popen
    port: int
    ready_seconds: float = 0.0

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def status(self, route: str = "/status") -> Any:
        """Empty until the server answers."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=5)
        with contextlib.suppress(OSError), contextlib.closing(connection):
            connection.request("GET", route)
            return json.load(connection.getresponse())
        return {}


def write_model(shape: Path, folder: Path) -> None:
    """The shape with a tokenizer of made-up words, so that the server has text to make."""
    shutil.copy(shape / "config.json", folder)
    size = json.loads((shape / "config.json").read_text())["vocab_size"]
    words = tokenizers.models.WordLevel({f"w{token}": token for token in range(size)}, "w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }} w1")


def is_settled(status: Any) -> bool:
    """Ready, and with no spare whose start would take from the cores and the card."""
    spares = [replica["spare"]["state"] for replica in status.get("replicas", ())]
    return status.get("state") == "ready" and "starting" not in spares


@contextlib.contextmanager
def serving(model: str, flags: Sequence[str], env: Mapping[str, str] = {}) -> Iterator[Server]:
    command = [*INSPAN, "serve", model, *flags]
    with _running(command, env, lambda server: server.status().get("state") == "ready") as server:
        wait_until_settled(server)
        yield server


def wait_until_settled(server: Server) -> None:
    deadline = time.monotonic() + START_SECONDS
    while not is_settled(server.status()):
        if server.process.poll() is not None or time.monotonic() > deadline:
            sys.exit("The server has ended, or did not settle.")
        time.sleep(0.05)


def vllm_serving(
    model: str, flags: Sequence[str], env: Mapping[str, str] = {}
) -> contextlib.AbstractContextManager[Server]:
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", model, *flags]
    return _running(
        command, {**VLLM_ENVIRONMENT, **env}, lambda server: server.status("/v1/models")
    )


def llama_cpp_serving(
    program: str, model: str, flags: Sequence[str], env: Mapping[str, str] = {}
) -> contextlib.AbstractContextManager[Server]:
    command = [program, "--model", model, *flags]
    return _running(command, env, lambda server: server.status("/health").get("status") == "ok")


@contextlib.contextmanager
def _running(
    command: list[str], env: Mapping[str, str], is_ready: Callable[[Server], bool]
) -> Iterator[Server]:
    """Its log is shown only if something goes wrong."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryFile("a+") as log:
        start = time.perf_counter()
        server = Server(
            psutil.Popen(command, stdout=log, stderr=log, env={**os.environ, **env}), port
        )
        try:
            while not is_ready(server):
                if server.process.poll() is not None or time.perf_counter() > start + START_SECONDS:
                    sys.exit("The server did not start.")
                time.sleep(0.05)
            server.ready_seconds = time.perf_counter() - start
            yield server
        except BaseException:
            log.seek(0)
            sys.stderr.write(log.read())
            raise
        finally:
            with contextlib.suppress(psutil.Error):
                server.process.send_signal(signal.SIGINT)
                server.process.wait(STOP_SECONDS)
            with contextlib.suppress(psutil.Error):
                server.process.kill()
