"""Which sites may call a server without keys. test_deployment.py has one with keys."""

import pytest

from inspan.server.access import Access
from inspan.server.errors import HttpError
from inspan.server.options import ServerOptions
from tests.server.support import error_of

FOREIGN = [
    "https://site.example",
    "http://localhost.site.example",
    "http://127.0.0.1.site.example:8000",
    "http://192.0.2.1:8000",
    "null",
]


@pytest.mark.parametrize("origin", FOREIGN)
def test_a_foreign_page_can_do_nothing(scripted, origin):
    asking = {"origin": origin, "access-control-request-method": "POST"}
    routes = [("GET", "/status"), ("GET", "/metrics"), ("POST", "/scale_elastic_ep")]
    for method, path in [*routes, ("OPTIONS", "/tokenize")]:
        response = scripted.http.request(method, path, headers=asking, content=b"{}")
        assert "--allowed-origins" in error_of(response, 403)["message"]
        assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize("origin", ["http://localhost:3000", "http://127.0.0.1", "http://[::1]:1"])
def test_a_page_on_loopback_may_read(scripted, origin):
    response = scripted.http.get("/status", headers={"origin": origin})
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, origin)


def test_a_site_that_points_its_name_at_loopback_is_refused(scripted):
    host = f"site.example:{scripted.port}"
    for headers in ({"host": host}, {"host": host, "origin": f"http://{host}"}):
        response = scripted.http.get("/status", headers=headers)
        assert "--allowed-hosts" in error_of(response, 403)["message"]
    for host in ("LocalHost:1", "[::1]:8000", "host.docker.internal:8000"):
        assert scripted.http.get("/status", headers={"host": host}).status_code == 200


@pytest.mark.parametrize(
    ("options", "on_loopback", "host", "origin", "passes"),
    [
        ({}, False, "gpu.example:8000", "http://gpu.example:8000", True),
        ({}, False, "gpu.example:8000", "http://gpu.example:9000", False),
        ({"api_keys": ("k",)}, True, "llm.example", "", True),
        ({"allowed_hosts": ["LLM.example"]}, True, "llm.example:443", "", True),
        ({"allowed_hosts": ["llm.example"]}, True, "127.0.0.1:8000", "https://llm.example", True),
        ({"allowed_hosts": ["llm.example"]}, False, "other.example", "", False),
        ({"allowed_hosts": ["*"]}, True, "other.example", "", True),
        ({"allowed_hosts": ["*"]}, True, "localhost", "https://other.example", False),
        ({"allowed_origins": ["*"]}, True, "localhost", "https://other.example", True),
        ({"allowed_origins": ["https://a.example/"]}, True, "localhost", "https://a.example", True),
    ],
)
def test_what_the_flags_admit(options, on_loopback, host, origin, passes):
    access = Access(ServerOptions(model_names=("m",), **options), on_loopback)
    scope = {"method": "POST", "headers": [(b"host", host.encode()), (b"origin", origin.encode())]}
    try:
        access.check_site(scope)
    except HttpError as error:
        assert (error.status, passes) == (403, False)
    else:
        assert passes


def test_a_key_owns_the_same_prefixes_wherever_it_stands_in_the_list():
    """Or after a restart, a disk would show one key another's."""

    def owners(*keys):
        access = Access(ServerOptions(model_names=("m",), api_keys=keys), True)
        return {key: access.owner({"headers": [(b"x-api-key", key.encode())]}) for key in keys}

    first, second = owners("a", "b"), owners("c", "a")
    assert first["a"] == second["a"] and len({*first.values(), *second.values(), 0}) == 4
