"""How `inspan serve` starts and ends."""

import json
import os
import signal
import socket
import time

import openai
import pytest

from tests.serving import (
    START_SECONDS,
    TINY_CONTEXT,
    is_alive,
    serving,
    wait_until,
    write_tiny_model,
)

TINY = ["--load-format", "dummy", "--served-model-name", "tiny"]
ENDLESS = {
    "model": "tiny",
    "prompt": "Hello",
    "max_tokens": TINY_CONTEXT - 100,
    "extra_body": {"ignore_eos": True},
}
BLOCK_TRITON = """
import os, pathlib, sys
sys.modules["triton"] = None
pathlib.Path(__file__).with_name(f"blocked-{os.getpid()}").touch()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


def assert_ends_cleanly(server, processes, status):
    assert server.wait_for_exit() == status
    assert len(processes) >= 2
    wait_until(lambda: not any(map(is_alive, processes)), "the children to end", seconds=10)
    assert "Traceback" not in server.log


@pytest.mark.unaided
def test_ctrl_c_ends_open_streams_and_every_process(folder):
    with serving(folder, *TINY) as server:
        assert f"{server.url} (only this machine can reach it" in server.log
        assert "--host 0.0.0.0" in server.log
        processes = server.descendants()
        stream = server.client.completions.create(**ENDLESS, stream=True)
        next(stream)
        with socket.create_connection(("127.0.0.1", server.port), timeout=30) as stalled:
            stalled.sendall(b"POST /v1/completions HTTP/1.1\r\nContent-Length: 99\r\n\r\n{")
            server.status()
            server.press_ctrl_c()
            with pytest.raises(openai.APIError, match="shut-down"):
                list(stream)
            assert_ends_cleanly(server, processes, status=0)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_while_loading_it_says_so_and_can_be_stopped(number, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        hub = f"http://127.0.0.1:{silent_hub.getsockname()[1]}"
        env = {"HF_ENDPOINT": hub, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0", "no_proxy": "*"}
        with serving("some/model", env=env, wait=False) as server:
            assert wait_until(server.status, "/status to answer")["state"] == "starting"
            for response in (
                server.http.get("/health"),
                server.http.get("/v1/models"),
                server.http.post("/v1/completions", json={"prompt": "Hello"}),
            ):
                assert response.status_code == 503
                assert response.json()["error"]["code"] == "not-ready"
            wait_until(lambda: len(server.descendants()) >= 2, "the worker to start")
            processes = server.descendants()
            server.process.send_signal(number)
            assert_ends_cleanly(server, processes, status=0)


def test_an_unread_log_stops_nothing_and_sighup_waits_for_a_slow_reader(folder, tmp_path):
    os.mkfifo(pipe := tmp_path / "log")
    prefix = ["sh", "-c", 'exec "$@" 2<>"$0"', str(pipe)]  # open for reading, and never read
    with serving(folder, *TINY, "--enable-log-requests", prefix=prefix, wait=False) as server:
        wait_until(lambda: (server.status() or {}).get("state") == "ready", "it", START_SECONDS)
        for _ in range(100):  # each takes 2 KB of the log
            assert server.http.get("/" + "\N{ROCKET}" * 200, timeout=20).status_code == 404
        spaces = server.http.post("/tokenize", json={"prompt": " " * 64}).json()["tokens"]
        body = {"tokens": spaces * (400_000 // len(spaces))}
        with server.http.stream("POST", "/detokenize", json=body) as response:
            server.process.send_signal(signal.SIGHUP)
            wait_until(lambda: server.http.get("/health").status_code == 503, "the drain")
            time.sleep(2)
            assert len(json.loads(response.read())["prompt"]) == 64 * (400_000 // len(spaces))
        assert server.wait_for_exit() == 0


@pytest.mark.unaided
def test_a_killed_front_leaves_no_process(folder):
    with serving(folder, *TINY) as server:
        processes = server.descendants()
        server.process.kill()
        assert_ends_cleanly(server, processes, status=-signal.SIGKILL)


def test_it_serves_without_triton(folder, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BLOCK_TRITON)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    env = {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    with serving(folder, *TINY, env=env) as server:
        worker = server.status()["replicas"][0]["workers"][0]
        assert (tmp_path / f"blocked-{worker['pid']}").exists()
        reply = server.client.completions.create(**ENDLESS | {"max_tokens": 4})
        assert reply.usage.completion_tokens == 4


def test_flags_reach_the_engine_and_inspan_host_the_listener(folder):
    flags = (
        "--skip-tokenizer-init --dtype float32 --max-model-len 128 --max-num-seqs 3 --seed 1 "
        "--max-num-batched-tokens=48 --block-size 32 --num-gpu-blocks-override 10 --enforce-eager "
        "--no-enable-prefix-caching"
    )
    with serving(folder, *TINY, *flags.split(), env={"INSPAN_HOST": "127.0.0.2"}) as server:
        assert f"http://127.0.0.2:{server.port}" in server.log
        (replica,) = server.status()["replicas"]
        assert (replica["workers"][0]["dtype"], replica["workers"][0]["graphs"]) == ("float32", 0)
        assert replica["capacity"] == {
            "max_model_len": 128,
            "max_num_seqs": 3,
            "max_num_batched_tokens": 48,
            "page_size": 32,
            "pages": 10,
        }
        body = {"max_tokens": 3, "ignore_eos": True, "return_token_ids": True, "logprobs": 1}
        for _ in range(2):
            reply = server.http.post("/v1/completions", json=body | {"prompt": [5] * 40}).json()
            assert len(reply["choices"][0]["token_ids"]) == 3
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        assert server.http.post("/v1/completions", json={"prompt": "Hello"}).status_code == 400
