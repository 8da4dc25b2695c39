"""Running `inspan serve`, or llama.cpp's server, on loopback for a benchmark."""

import contextlib
import http.client
import json
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import psutil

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


def serving(
    model: str, flags: Sequence[str], env: Mapping[str, str] = {}
) -> contextlib.AbstractContextManager[Server]:
    command = [*INSPAN, "serve", model, *flags]
    return _running(command, env, lambda server: server.status().get("state") == "ready")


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
