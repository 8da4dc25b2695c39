"""A server as it is set up for others to use: TLS, a key, a proxy's prefix and one allowed site."""

import os
import re
import signal
import socket
import ssl

import anthropic
import httpx
import openai
import openapi_spec_validator
import pytest
import trustme

from inspan import InspanError
from inspan.server.listener import listen_at_path
from tests.server.support import CHAT, COMPLETIONS, USER, error_of, read_metrics
from tests.serving import REQUEST_SECONDS, START_SECONDS, serving, wait_until, write_tiny_model

KEY, OTHER_KEY = "open-sesame", "second-secret"
BEARER = {"authorization": f"Bearer {KEY}"}
SITE = "https://chat.example"
OPEN = {"/health", "/live", "/ping", "/metrics"}


@pytest.fixture(scope="module")
def deployed(tmp_path_factory):
    folder = write_tiny_model(tmp_path_factory.mktemp("deployed"))
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    issued = authority.issue_cert("127.0.0.1")
    issued.private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    (folder / "flags.yaml").write_text(
        f"""
        load-format: dummy
        served-model-name: [tiny, "*"]
        ssl-certfile: {folder}/server.pem
        ssl-ca-certs: {folder}/ca.pem
        ssl-cert-reqs: 2
        api-key: [{KEY}, {OTHER_KEY}]
        root-path: llm/
        allowed-origins: [{SITE}]
        enable-request-id-headers: true
        enable-log-requests: true
        max-logprobs: 64
        scheduling-policy: fcfs
        override-generation-config: {{max_new_tokens: 3}}
        chat-template: "{{{{ messages[-1].content }}}}"
        async-scheduling: true
        """
    )
    tls = ssl.create_default_context(cafile=folder / "ca.pem")
    issued.configure_cert(tls)
    with serving(folder, "--config", folder / "flags.yaml", wait=False) as server:
        wait_until(lambda: "Ready in" in server.log or server.process.poll(), "it", START_SECONDS)
        assert "Ready in" in server.log, server.log
        server.http.close()
        server.url, server.tls, server.folder = server.url.replace("http", "https"), tls, folder
        server.http = client(server, tls)
        yield server


def client(server, tls):
    return httpx.Client(base_url=server.url, verify=tls, timeout=REQUEST_SECONDS, trust_env=False)


def test_the_start_says_what_was_set_aside_and_where_it_listens(deployed):
    assert deployed.log.startswith("--async-scheduling is not needed. ")
    assert deployed.url in deployed.log


def test_a_client_needs_a_certificate(deployed):
    anonymous = ssl.create_default_context(cafile=deployed.folder / "ca.pem")
    with client(deployed, anonymous) as http, pytest.raises(httpx.TransportError):
        http.get("/live")


def test_every_route_but_the_probes_needs_the_key(deployed):
    paths = deployed.http.get("/openapi.json").json()["paths"]
    assert {"/invocations", "/tokenize", "/scale_elastic_ep", "/v1/messages", *OPEN} <= set(paths)
    for path, operations in paths.items():
        for method, operation in operations.items():
            response = deployed.http.request(method, path)
            assert response.status_code == (200 if path in OPEN else 401), path
            assert ("security" in operation) == (path not in OPEN)
            assert ("www-authenticate" in response.headers) == (path not in OPEN)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (BEARER, 200),
        ({"authorization": f"bearer  {OTHER_KEY}"}, 200),
        ({"x-api-key": KEY, "authorization": "Bearer another-services"}, 200),
        ({"authorization": KEY}, 401),
        ({"authorization": f"Bearer {KEY[:-1]}"}, 401),
        ({"x-api-key": f"{KEY}x"}, 401),
        ({"x-api-key": ""}, 401),
        ({"x-api-key": b"\xff"}, 401),
    ],
)
def test_how_a_key_is_sent(deployed, headers, status):
    for path in ("/v1/models", "/llm/v1/models"):  # a proxy may strip the prefix or keep it
        assert deployed.http.get(path, headers=headers).status_code == status
    assert KEY[:-1] not in deployed.log
    assert OTHER_KEY not in deployed.log


def test_each_sdk_understands_a_wrong_key_and_works_with_the_right_one(deployed):
    request = {"model": "tiny", "messages": [USER], "max_tokens": 1}
    options = {"verify": deployed.tls, "trust_env": False}
    http = openai.DefaultHttpxClient(**options)
    with openai.OpenAI(base_url=f"{deployed.url}/v1", api_key="no", http_client=http) as sdk:
        with pytest.raises(openai.AuthenticationError) as raised:
            sdk.chat.completions.create(**request)
        assert raised.value.code == "invalid_api_key"
        assert sdk.with_options(api_key=KEY).chat.completions.create(**request).choices
    http = anthropic.DefaultHttpxClient(**options)
    with anthropic.Anthropic(base_url=deployed.url, api_key="no", http_client=http) as sdk:
        with pytest.raises(anthropic.AuthenticationError) as raised:
            sdk.messages.create(**request)
        assert raised.value.body["error"]["type"] == "authentication_error"
        assert sdk.with_options(api_key=KEY).messages.create(**request).usage.output_tokens == 1


@pytest.mark.parametrize(("site", "allowed"), [(SITE, SITE), ("https://other.example", None)])
def test_a_browser_asks_without_the_key(deployed, site, allowed):
    asking = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "x-api-key",
    }
    preflight = deployed.http.options(CHAT, headers={"origin": site, **asking})
    refusal = deployed.http.post(CHAT, headers={"origin": site})
    assert preflight.is_success == bool(allowed)
    for response in (preflight, refusal):
        assert response.headers.get("access-control-allow-origin") == allowed


def test_a_foreign_page_needs_a_valid_key(deployed):
    foreign = {"origin": "https://other.example"}
    for path in ("/status", "/metrics"):
        assert deployed.http.get(path, headers=foreign | {"x-api-key": "no"}).status_code == 403
        assert deployed.http.get(path, headers=foreign | BEARER).status_code == 200


def test_a_key_reaches_only_its_own_responses(deployed):
    other, route = {"x-api-key": OTHER_KEY}, "/v1/responses"
    endless = {"background": True, "max_output_tokens": 100_000, "ignore_eos": True}
    stored, running = (
        deployed.http.post(route, json={"input": "Hi"} | more, headers=BEARER).json()
        for more in ({"allowed_token_ids": [100]}, endless)
    )
    reference = {"input": [{"type": "item_reference", "id": stored["output"][0]["id"]}]}
    for method, path, body in [
        ("GET", f"{route}/{stored['id']}", None),
        ("POST", route, {"input": "On", "previous_response_id": stored["id"]}),
        ("POST", route, reference),
        ("GET", f"{route}/{running['id']}", None),
        ("POST", f"{route}/{running['id']}/cancel", None),
    ]:
        for headers, status in ((other, 404), (BEARER, 200)):
            response = deployed.http.request(method, path, json=body, headers=headers)
            assert response.status_code == status, (path, body)


def test_a_key_finds_only_its_own_prefixes(deployed):
    def cached(key, salt=""):
        body = {"prompt": " secret" * 40, "cache_salt": salt}
        reply = deployed.http.post(COMPLETIONS, json=body, headers={"x-api-key": key}).json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(KEY), cached(KEY)] == [0, 32]
    assert [cached(OTHER_KEY), cached(OTHER_KEY, "1:"), cached(OTHER_KEY)] == [0, 0, 32]


def test_max_logprobs_and_the_scheduling_policy_follow_the_flags(deployed):
    def answer(**fields):
        body = {"messages": [USER], "logprobs": True, "max_tokens": 1} | fields
        return deployed.http.post(CHAT, json=body, headers=BEARER)

    (entry,) = answer(top_logprobs=64).json()["choices"][0]["logprobs"]["content"]
    assert len(entry["top_logprobs"]) == 64
    assert "--max-logprobs is 64" in error_of(answer(top_logprobs=65), 400)["message"]
    assert "--scheduling-policy fcfs" in error_of(answer(priority=1), 400)["message"]


def test_a_star_admits_any_models_name_and_is_not_listed(deployed):
    body = {"model": "a-subagents-model", "messages": [USER], "max_tokens": 1}
    assert deployed.http.post("/v1/messages", json=body, headers=BEARER).json()["model"] == "tiny"
    listed = deployed.http.get("/v1/models", headers=BEARER).json()["data"]
    assert [card["id"] for card in listed] == ["tiny"]


def test_request_ids_and_the_log(deployed):
    assert (
        deployed.http.get("/live", headers={"x-request-id": "a1"}).headers["x-request-id"] == "a1"
    )
    assert len(deployed.http.get("/two%0Alines?key=hidden").headers["x-request-id"]) == 32
    wait_until(lambda: r"127.0.0.1 GET '/two\nlines' 404" in deployed.log, "the log")
    assert "hidden" not in deployed.log
    deployed.http.get("/status")
    wait_until(lambda: "with 401: 'This server needs an API key." in deployed.log, "the refusal")


def test_the_template_and_the_defaults_follow_the_flags(deployed):
    body = {"messages": [{"role": "user", "content": " a" * 40}], "ignore_eos": True}
    usage = deployed.http.post(CHAT, json=body, headers=BEARER).json()["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (40, 3)


def test_the_schema_is_valid_and_has_the_bodies(deployed):
    schema = deployed.http.get("/openapi.json").json()
    openapi_spec_validator.validate(schema)
    content = schema["paths"][COMPLETIONS]["post"]["requestBody"]["content"]
    name = content["application/json"]["schema"]["$ref"].rpartition("/")[2]
    assert schema["components"]["schemas"][name]["required"] == ["prompt"]
    assert schema["servers"] == [{"url": "/llm"}]


def test_the_schemas_examples_work(deployed):
    statuses = {}
    for path, operations in deployed.http.get("/openapi.json").json()["paths"].items():
        content = operations.get("post", {}).get("requestBody", {}).get("content", {})
        if content:
            example = content["application/json"]["example"]
            reply = deployed.http.post(path, json=example, headers=BEARER)
            if not re.search("embeddings|classify|score|rerank", path):
                statuses[path] = reply.status_code
            else:  # whose bodies are sound, but for another kind of model
                assert reply.json()["error"]["param"] == "model", reply.text
    assert CHAT in statuses
    assert statuses == dict.fromkeys(statuses, 200)


@pytest.mark.parametrize("page", ["/docs", "/redoc"])
def test_a_page_takes_everything_from_this_server(deployed, page):
    links = re.findall(r"""(?:href=|src=|url=|url: )["']([^"']+)""", deployed.http.get(page).text)
    assert "/llm/openapi.json" in links
    assert any(link.endswith(".js") for link in links)
    for link in links:
        assert link.startswith("/llm/")
        assert deployed.http.get(link).status_code == 200
        assert deployed.http.get(link.removeprefix("/llm")).status_code == 200


def test_a_restart_is_counted(deployed):
    before = read_metrics(deployed.http)
    assert (before["inspan:restarts_total"], before["inspan:transport_info{none}"]) == (0, 1)
    (worker,) = deployed.http.get("/status", headers=BEARER).json()["replicas"][0]["workers"]
    os.kill(worker["pid"], signal.SIGKILL)
    wait_until(lambda: read_metrics(deployed.http)["inspan:restarts_total"], "the restart")
    after = read_metrics(deployed.http)
    assert (after["inspan:incidents_total{worker-died}"], after["inspan:stalls_total"]) == (1, 0)
    assert after["vllm:generation_tokens_total"] == before["vllm:generation_tokens_total"]


def test_a_unix_socket_and_a_key_from_the_environment(tmp_path):
    path = tmp_path / "socket"
    with socket.socket(socket.AF_UNIX) as killed_server:
        killed_server.bind(str(path))
    flags = ["--load-format", "dummy", "--uds", path, "--disable-fastapi-docs"]
    transport = httpx.HTTPTransport(uds=str(path), retries=8)
    with (
        serving(write_tiny_model(tmp_path), *flags, env={"VLLM_API_KEY": KEY}, wait=False),
        httpx.Client(transport=transport, base_url="http://localhost", timeout=60) as http,
    ):
        assert http.get("/status").status_code == 401
        assert http.get("/status", headers=BEARER).status_code == 200
        assert http.get("/docs").status_code == http.get("/openapi.json").status_code == 404
        with pytest.raises(InspanError, match="port-in-use"), listen_at_path(str(path)):
            pass
    assert not path.exists()
