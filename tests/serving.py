"""Running the real `inspan serve` on a free loopback port."""

import contextlib
import functools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import openai
import psutil

from inspan.checkpoint.locate import locate
from tests import forkserver

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INSPAN = [sys.executable, "-m", "inspan"]
TINY_CONTEXT = 1 << 18  # so long that no test sees a request fill it
START_SECONDS = 240
STOP_SECONDS = 30
REQUEST_SECONDS = 120


@functools.cache
def model_folder():
    """MODEL's config and tokenizer."""
    return locate(MODEL, None)


def write_tiny_model(folder, **generation_config):
    """MODEL's tokenizer on a network that starts at once, for use with `--load-format dummy`."""
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        shutil.copyfile(model_folder() / name, folder / name)
    config = json.loads((model_folder() / "config.json").read_text()) | {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "max_position_embeddings": TINY_CONTEXT,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps(generation_config))
    return folder


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, what, seconds=60):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.05)
    return value


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def descendants(pid):
    """With the workers that were forked for them."""
    found = psutil.Process(pid).children(recursive=True)
    for parent in [pid, *(process.pid for process in found)]:
        for fork in forkserver.forks_of(parent):
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [psutil.Process(fork), *psutil.Process(fork).children(recursive=True)]
    return found


def environment(**changes):
    return {key: value for key, value in os.environ.items() if key != "INSPAN_HOST"} | changes


class Server:
    """`http` and `client` (the official SDK) talk to it. `log` is all that it has printed."""

    def __init__(self, arguments, env, log_path, prefix=()):
        self.port = free_port()
        self.url = f"http://{env.get('INSPAN_HOST', '127.0.0.1')}:{self.port}"
        self._log_path = log_path
        inspan = [*prefix, *INSPAN] if prefix else forkserver.inspan_command()
        with log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [*inspan, "serve", *map(str, arguments), "--port", str(self.port)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment(**env),
                start_new_session=True,
            )
        self.http = httpx.Client(base_url=self.url, timeout=REQUEST_SECONDS, trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key="unused",
            timeout=REQUEST_SECONDS,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    @property
    def log(self):
        return self._log_path.read_text(errors="replace")

    def status(self):
        """None until it answers."""
        assert self.process.poll() is None, f"the server ended:\n{self.log}"
        try:
            return self.http.get("/status").json()
        except httpx.TransportError:
            return None

    def occupancy(self):
        return self.status()["replicas"][0]["occupancy"]

    def wait_until_ready(self):
        wait_until(lambda: self.status() and "Ready in" in self.log, "ready", START_SECONDS)

    def descendants(self):
        return descendants(self.process.pid)

    @contextlib.contextmanager
    def worker_paused(self):
        worker = psutil.Process(self.status()["replicas"][0]["workers"][0]["pid"])
        worker.suspend()
        try:
            yield worker
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.resume()

    def is_connected_to(self, client):
        connections = psutil.Process(self.process.pid).net_connections()
        return any(connection.raddr == client.getsockname() for connection in connections)

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)  # a terminal signals the whole group

    def wait_for_exit(self):
        return self.process.wait(STOP_SECONDS)

    def stop(self):
        self.http.close()
        self.client.close()
        self.process.send_signal(signal.SIGINT)
        try:
            self.wait_for_exit()
        except subprocess.TimeoutExpired:
            for process in [*self.descendants(), self.process]:
                process.kill()
            raise


@contextlib.contextmanager
def serving(model=MODEL, *flags, env=None, wait=True, prefix=()):
    """Without a keeper unless the flags have `--keeper`, since a spare doubles a start's cost."""
    flags = flags if "--keeper" in flags else (*flags, "--no-keeper")
    with tempfile.TemporaryDirectory() as folder:
        server = Server([model, *flags], env or {}, Path(folder, "log"), prefix)
        try:
            if wait:
                server.wait_until_ready()
            yield server
        finally:
            server.stop()
