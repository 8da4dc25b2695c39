"""Requests that are too large, clients that stall, and more of them than the server takes."""

import asyncio
import concurrent.futures
import contextlib
import json
import resource
import socket
import string
import threading

import aiohttp
import pytest

from inspan.core.abandon import in_thread
from inspan.text.chat_template import ChatTemplate
from tests.scripted_model import cue
from tests.server.support import (
    CHAT,
    COMPLETIONS,
    QUEUE,
    STRICT_LIMITS,
    USER,
    complete,
    error_of,
    events,
)
from tests.serving import REQUEST_SECONDS, wait_until

BODY_BYTES = STRICT_LIMITS["body_bytes"]
LONG = {"prompt": "a", "max_tokens": 500, "ignore_eos": True, "stream": True}


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def described(length):
    return {"type": "string", "description": "a" * length}


@contextlib.contextmanager
def connected(server, start=b""):
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.settimeout(REQUEST_SECONDS)
        client.connect(("127.0.0.1", server.port))
        client.sendall(start)
        yield client


def head(length, route=COMPLETIONS):
    framing = f"Content-Length: {length}" if length else "Transfer-Encoding: chunked"
    return f"POST {route} HTTP/1.1\r\nHost: localhost\r\n{framing}\r\n\r\n".encode()


def posted(body):
    return head(len(json.dumps(body))) + json.dumps(body).encode()


def all_until_closed(client):
    received = bytearray()
    with contextlib.suppress(ConnectionResetError):
        while piece := client.recv(1 << 16):
            received += piece
    return received


def load(server):
    return server.http.get("/load").json()["server_load"]


@pytest.mark.parametrize(
    ("limit", "status", "within", "beyond"),
    [
        ("body_bytes", 413, {"user": "a" * (BODY_BYTES - 100)}, {"user": "a" * BODY_BYTES}),
        ("json_depth", 400, {"user": nested(31)}, {"user": nested(32)}),
        ("json_values", 413, {"user": [0] * 49_000}, {"user": [0] * 50_000}),
        ("json_values", 413, {"user": [[]] * 5000}, {"user": [[]] * 6000}),
        ("prompt_bytes", 400, {}, {"prompt": "é" * 5001}),
        ("choices", 400, {"n": 1200}, {"n": 1201}),
        ("choices", 400, {"n": 3, "prompt": ["a"] * 400}, {"n": 4, "prompt": ["a"] * 400}),
        ("stop_strings", 400, {"stop": ["a"] * 300}, {"stop": ["a"] * 301}),
        ("stop_characters", 400, {"stop": "a" * 50}, {"stop": "a" * 51}),
        ("schema_bytes", 400, {"guided_json": described(1900)}, {"guided_json": described(2000)}),
    ],
    ids=lambda part: part if isinstance(part, str) else "",
)
def test_each_limit_is_where_the_flag_puts_it(strict, limit, status, within, beyond):
    route = f"{COMPLETIONS}/render"
    assert strict.http.post(route, json={"prompt": "a"} | within).status_code == 200
    response = strict.http.post(route, json={"prompt": "a"} | beyond)
    assert f"`{limit}` of --request-limits" in error_of(response, status)["message"]


def test_the_default_limits_refuse_the_absurd_while_a_stream_goes_on(scripted):
    absurd = [
        (b'{"prompt": "%b"}' % (b"word " * 4_000_000), 400, "prompt_bytes"),
        (b'{"prompt": %b}' % (b"[" * 200_000 + b"]" * 200_000), 400, "json_depth"),
        (b'{"prompt": %b}' % (b"[" * 500 + b"]" * 500), 400, "json_depth"),
        (b'{"prompt": [%b[]]}' % (b"[]," * 3_000_000), 413, "json_values"),
        (b'{"prompt": "a", "n": 10000000}', 400, "choices"),
        (b'{"prompt": "a", "n": 1024, "max_tokens": 4000, "logprobs": 20}', 400, "queued_bytes"),
        (b'{"prompt": "%b", "n": 64, "prompt_logprobs": 20}' % (b"a" * 4000), 400, "queued_bytes"),
    ]
    expected = complete(scripted, cue("calls"), max_tokens=40).choices[0].text
    stream = complete(scripted, cue("calls"), max_tokens=40, stream=True)
    for body, status, limit in absurd:
        assert limit in error_of(scripted.http.post(COMPLETIONS, content=body), status)["message"]
    with connected(scripted, head(300 << 20)) as client:  # refused before a byte of it is sent
        assert client.recv(12) == b"HTTP/1.1 413"
    assert "".join(chunk.choices[0].text for chunk in stream) == expected


@pytest.mark.parametrize("route", [CHAT, "/tokenize", "/v1/messages", "/v1/responses"])
def test_too_many_messages_are_refused_before_the_template_runs(scripted, route):
    body = {"input" if "responses" in route else "messages": [USER] * 10_001, "max_tokens": 1}
    response = scripted.http.post(route, json=body)
    assert response.status_code == 400
    assert "`messages` of --request-limits" in response.json()["error"]["message"]


def test_choices_with_no_limit_end_where_they_would_not_fit(strict):
    body = {"messages": [USER], "n": 200, "logprobs": True, "top_logprobs": 20, "ignore_eos": True}
    choices = strict.http.post(CHAT, json=body).json()["choices"]
    assert {(c["finish_reason"], len(c["logprobs"]["content"])) for c in choices} == {("length", 4)}


def test_a_template_stops_when_nobody_waits_for_it():
    loops = "{% for a in range(9999) %}{% for b in range(99999) %}{{ mark() }}" + "{% endfor %}" * 2
    begun, ending = threading.Event(), concurrent.futures.Future()

    def render():
        try:
            ChatTemplate(loops, {}).render([], False, {"mark": begun.set})
        except BaseException as error:  # its own deadline would be a RequestError
            ending.set_result(type(error))

    async def leave():
        waiting = asyncio.create_task(in_thread(render))
        await asyncio.to_thread(begun.wait, REQUEST_SECONDS)
        waiting.cancel()

    asyncio.run(leave())
    assert ending.result(0) is asyncio.CancelledError


def test_a_body_of_unknown_length_is_refused_once_it_passes_the_limit(strict):
    piece = b"10000\r\n" + b" " * 0x10000 + b"\r\n"
    with connected(strict, head(None) + piece * (BODY_BYTES // 0x10000 + 1)) as client:
        assert client.recv(12) == b"HTTP/1.1 413"


def test_a_client_that_goes_on_sending_after_its_refusal_is_cut_off(scripted):
    with connected(scripted, head(1 << 50)) as client:
        with pytest.raises(ConnectionError):
            wait_until(lambda: client.sendall(b" "), "the connection to close")
        assert all_until_closed(client).startswith(b"HTTP/1.1 413")


def test_headers_without_end_are_cut_off(strict):
    with (
        connected(strict, b"GET /live HTTP/1.1\r\nLong: ") as client,
        pytest.raises(ConnectionError),
    ):
        for _ in range(1024):
            client.sendall(b"a" * 0x10000)


def test_anthropics_clients_get_its_name_for_a_large_body(strict):
    response = strict.http.post("/v1/messages", content=b" " * (BODY_BYTES + 1))
    assert (response.status_code, response.json()["error"]["type"]) == (413, "request_too_large")


def test_every_way_to_stall_meets_the_deadline(strict):
    starts = {
        "nothing": (b"", b""),
        "half the headers": (head(10)[:30], b""),
        "half the body": (head(10) + b"{", b"HTTP/1.1 408"),
        "part of a refused body": (head(BODY_BYTES + 1) + b"{", b"HTTP/1.1 413"),
        "all of a refused body": (head(BODY_BYTES + 1) + bytes(BODY_BYTES + 1), b"HTTP/1.1 413"),
    }
    # Each chunk has the long id, so they come to more than sockets hold.
    unread = posted(LONG | {"n": 64, "max_tokens": 120, "request_id": "a" * 1000})
    with contextlib.ExitStack() as stack:
        deaf = stack.enter_context(connected(strict, unread))
        clients = {k: stack.enter_context(connected(strict, v[0])) for k, v in starts.items()}
        assert complete(strict, "a").choices
        for name, client in clients.items():
            assert all_until_closed(client)[:12] == starts[name][1], name
        wait_until(lambda: not strict.is_connected_to(deaf), "the deaf client to be dropped")
        assert b"[DONE]" not in all_until_closed(deaf)
    wait_until(lambda: load(strict) == 0, "its choices to be aborted")


def test_a_full_queue_gets_429_until_there_is_room(strict):
    messages = [{"role": "system", "content": "Be brief."}, USER]
    short = {"messages": messages, "max_tokens": 1}
    with connected(strict, posted(LONG | {"n": QUEUE, "max_tokens": 40})):
        wait_until(lambda: load(strict) == QUEUE, "the queue to fill")
        for route, body in [(CHAT, short), ("/v1/responses", {"input": messages})]:
            response = strict.http.post(route, json=body | {"stream": True})
            assert "--max-num-queued-reqs" in error_of(response, 429)["message"]
        response = strict.http.post("/v1/messages", json=short)
        assert response.json()["error"]["type"] == "rate_limit_error"
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        assert strict.http.get("/health").status_code == 200
    wait_until(lambda: load(strict) == 0, "the queue to empty")
    assert events(strict.http.post(COMPLETIONS, json=LONG | {"max_tokens": 1}))


def test_what_would_never_fit_the_queue_is_not_told_to_come_back(strict):
    copies = {"n": 500, "prompt": "a" * 400}
    for change, words in [
        ({"n": QUEUE + 1, "prompt": "a", "max_tokens": 1}, "queued-reqs"),
        (copies, "queued_bytes"),
    ]:
        response = strict.http.post(COMPLETIONS, json=change)
        assert words in error_of(response, 400)["message"]


def test_a_batch_is_refused_before_it_is_tokenised(strict):
    long = "a" * (STRICT_LIMITS["prompt_bytes"] + 1)  # which tokenising would refuse first
    tool = {"type": "function", "function": {"name": "f", "description": long}}
    for route, body in [
        (COMPLETIONS, {"prompt": [long] * 16}),
        (COMPLETIONS, {"prompt": [long] * 2, "n": 8}),
        (f"{CHAT}/batch", {"messages": [[USER]] * 16, "tools": [tool]}),
        (f"{CHAT}/batch", {"messages": [[USER]] * 2, "tools": [tool], "n": 8}),
    ]:
        response = strict.http.post(route, json=body)
        assert "come to over 157,286 bytes" in error_of(response, 400)["message"]
    response = strict.http.post(COMPLETIONS, json={"prompt": [long] * 15})
    assert "`prompt_bytes`" in error_of(response, 400)["message"]


def test_bodies_that_never_end_keep_nobody_out(strict):
    unfinished = head(BODY_BYTES) + bytes(BODY_BYTES - 1)
    large = {"prompt": "a", "user": "a" * (BODY_BYTES - 100)}
    room = STRICT_LIMITS["queued_bytes"] // BODY_BYTES
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(connected(strict, unfinished)) for _ in range(room + 1)]
        # An eighth of the room is for such bodies, so the last of these refusals means all are in.
        assert {client.recv(12) for client in clients[: -(room // 8)]} == {b"HTTP/1.1 429"}
        for _ in range(room + 1):
            assert strict.http.post("/tokenize", json=large).status_code == 200


def test_a_probe_holds_no_body(strict):
    with connected(strict, head(BODY_BYTES, "/ping") + b"{") as client:
        assert client.recv(12) == b"HTTP/1.1 200"


def test_a_thousand_streams_lose_nothing(strict):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < 2048:
        pytest.skip("this process may not open enough files")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    letters = string.ascii_letters
    ids = strict.http.post("/tokenize", json={"prompt": letters}).json()["tokens"]

    async def stream(session, number):
        body = LONG | {"allowed_token_ids": [ids[number % 52]], "max_tokens": 5 + number % 7}
        async with session.post(COMPLETIONS, json=body) as response:
            *chunks, end = [line async for line in response.content if line.startswith(b"data")]
        assert end == b"data: [DONE]\n"
        return "".join(json.loads(chunk[6:])["choices"][0]["text"] for chunk in chunks)

    async def all_at_once():
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(strict.url, connector=connector) as session:
            with strict.worker_paused():
                streams = asyncio.gather(*(stream(session, number) for number in range(QUEUE)))
                await asyncio.to_thread(wait_until, lambda: load(strict) == QUEUE, "all to be open")
            return await streams

    assert asyncio.run(all_at_once()) == [letters[n % 52] * (5 + n % 7) for n in range(QUEUE)]
