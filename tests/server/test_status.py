import json
import re
import socket

import openai
import pytest

from tests.public_surface import keys_in, pinned
from tests.server.support import CHAT, COMPLETIONS, USER, complete
from tests.serving import MODEL, TINY_CONTEXT, wait_until

IDLE = dict.fromkeys(
    ["running", "waiting", "preemptions", "pages_used", "window_pages_used", "states_used"], 0
)


def test_health_and_status_of_a_ready_server(server):
    assert server.http.get("/health").status_code == 200
    status = server.status()
    assert (status["state"], status["restarts"]) == ("ready", 0)
    (replica,) = status["replicas"]
    (worker,) = replica["workers"]
    assert (replica["transport"], worker["rank"]) == ("none", 0)
    assert worker["pid"] in [process.pid for process in server.descendants()]
    assert worker["host"] and worker["device"]
    assert replica["capacity"]["max_model_len"] == 256


def test_status_and_metrics_have_what_is_pinned(tiny_server):
    """But for what only an incident brings."""
    assert {
        key for key in pinned("status") if "incidents" not in key and "groups" not in key
    } <= keys_in(tiny_server.status())
    kinds = re.findall(r"# TYPE (\w+:\w+) (\w+)", tiny_server.http.get("/metrics").text)
    names = {name.removesuffix("_total") if kind == "counter" else name for name, kind in kinds}
    assert names | {"inspan:incidents"} == pinned("metric")


def test_models(server):
    (card,) = server.client.models.list()
    assert (card.id, card.max_model_len) == (MODEL, 256)
    assert server.client.models.retrieve(MODEL) == card
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("other")


def test_every_served_name_works_and_replies_use_the_first(tiny_server):
    assert [card.id for card in tiny_server.client.models.list()] == ["tiny", "alias"]
    assert complete(tiny_server, model="alias").model == "tiny"


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("route", [COMPLETIONS, CHAT])
def test_a_disconnect_aborts_the_request(tiny_server, route, stream):
    prompt = {"messages": [USER]} if route == CHAT else {"prompt": "Hello"}
    endless = {"n": 2, "max_tokens": TINY_CONTEXT - 100, "ignore_eos": True, "stream": stream}
    body = json.dumps(prompt | endless)
    with socket.create_connection(("127.0.0.1", tiny_server.port), timeout=30) as connection:
        head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        wait_until(lambda: tiny_server.occupancy()["running"] == 2, "the request to run")
        assert tiny_server.http.get("/health").status_code == 200
    wait_until(lambda: tiny_server.occupancy() == IDLE, "the request to be aborted", seconds=20)
    assert "Traceback" not in tiny_server.log


def test_an_offer_of_http2_is_declined_and_the_body_kept(tiny_server):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    response = tiny_server.http.post(COMPLETIONS, json={"prompt": "Hello"}, headers=offer)
    assert (response.status_code, response.http_version) == (200, "HTTP/1.1")


def test_a_client_may_leave_in_the_middle_of_its_body(tiny_server):
    with socket.create_connection(("127.0.0.1", tiny_server.port), timeout=30) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nContent-Length: 99\r\n\r\n{")
    assert tiny_server.http.get("/health").status_code == 200
    assert "Traceback" not in tiny_server.log
