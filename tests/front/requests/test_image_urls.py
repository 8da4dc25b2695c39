"""Every host here is a mock on loopback. A forbidden one must never see a request."""

import asyncio
import base64

import pytest

from inspan import InspanError, RequestError
from inspan.core.limits import Limits
from inspan.front.requests.image_urls import Fetcher, is_data_url, read_data_url
from tests.image_host import image_host
from tests.serving import free_port

FILE = bytes(range(250, 256)) * 30 + b"!"


@pytest.fixture(scope="module")
def hosts():
    with image_host() as allowed, image_host() as forbidden:
        allowed.files = forbidden.files = {"/a": FILE, "/large": bytes(1001)}
        yield allowed, forbidden


def fetch(url, *domains, **limits):
    return asyncio.run(Fetcher(domains, Limits(image_bytes=1000, **limits)).fetch(url))


def test_a_named_host_is_fetched_from_and_so_are_its_redirects(hosts):
    host = hosts[0]
    assert fetch(f"{host.url}/a", host.address) == FILE
    assert fetch(f"{host.url}/to?/to?{host.url}/a", "127.0.0.1") == FILE
    assert fetch(f"HTTP://LocalHost:{host.server_port}/a", " LOCALHOST ") == FILE


@pytest.mark.parametrize(
    "url",
    [
        "http://{other}/a",
        "http://{own}@{other}/a",
        "http://{other}/a#@{own}",
        "http://{own}/to?http://{other}/a",
        "http://{own}/to?//{other}/a",
        "http://{own}/to?/to?http://{other}/a",
        "http://localhost:{port}/forbidden",
        "http://{own}/to?http://localhost:{port}/forbidden",
    ],
)
def test_no_other_host_sees_a_request(hosts, url):
    own, other = hosts
    with pytest.raises(RequestError, match="--allowed-media-domains"):
        fetch(url.format(own=own.address, other=other.address, port=own.server_port), own.address)
    assert not other.asked and "/forbidden" not in own.asked


def test_nothing_is_fetched_by_default_nor_through_a_proxy(hosts, monkeypatch):
    own, other = hosts
    with pytest.raises(RequestError, match="--allowed-media-domains"):
        fetch(f"{other.url}/a")
    monkeypatch.setenv("http_proxy", other.url)
    monkeypatch.setenv("no_proxy", "")
    assert fetch(f"{own.url}/a", own.address) == FILE
    assert not other.asked


def test_only_the_web_is_reached(hosts, tmp_path):
    own, other = hosts
    (tmp_path / "a").write_bytes(FILE)
    local = (tmp_path / "a").as_uri()
    for url in (local, str(tmp_path / "a"), f"ftp://{other.address}/a", f"{own.url}/to?{local}"):
        with pytest.raises(RequestError, match="valid http, https or data URL"):
            fetch(url, "127.0.0.1")
    for url in ("", "http://", "http://[", "http://127.0.0.1:port/", "\ud800"):
        with pytest.raises(RequestError, match="valid http, https or data URL"):
            fetch(url)
    assert not other.asked


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("/large", "image_bytes"),
        ("/endless", "image_bytes"),
        ("/loop", "redirects more than 5"),
        ("/absent", "status 404"),
    ],
)
def test_a_host_that_misbehaves_is_left(hosts, path, words):
    with pytest.raises(RequestError, match=words):
        fetch(hosts[0].url + path, "127.0.0.1")


def test_a_silent_host_meets_the_deadline(hosts):
    with pytest.raises(RequestError, match="fetch_seconds"):
        fetch(f"{hosts[0].url}/silent", "127.0.0.1", fetch_seconds=0.2)


def test_a_failure_names_the_host_but_not_the_secrets_in_its_url():
    with pytest.raises(RequestError, match=r"from 127\.0\.0\.1 failed") as raised:
        fetch(f"http://me:secret@127.0.0.1:{free_port()}/a?key=secret", "127.0.0.1")
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    "domain", ["", "*", "*.a.test", "https://a.test", "a.test/b", "a,b", "a:b"]
)
def test_an_entry_that_would_match_nothing_is_refused(domain):
    with pytest.raises(InspanError, match="--allowed-media-domains cannot have"):
        Fetcher([domain], Limits())


def test_data_urls_as_clients_write_them():
    for data in (base64.b64encode, base64.encodebytes, base64.urlsafe_b64encode):
        for header in ("data:image/png;base64", " DATA:image/jpg;charset=utf-8;BASE64"):
            for url in (f"{header},{data(FILE).decode()}", f"{header}, {data(FILE).decode()[:-2]}"):
                assert is_data_url(url) and read_data_url(url) == FILE
    for url in ("data:image/svg+xml,<svg/>", "data:;base64,A", "data:;base64,é"):
        with pytest.raises(RequestError, match="base64"):
            read_data_url(url)
