import pytest

from inspan.cli.client.remote_flags import api_root
from inspan.core.errors import InspanError


@pytest.mark.parametrize(
    ("url", "root"),
    [
        ("localhost:9", "http://localhost:9/v1"),
        ("http://[::1]:9/", "http://[::1]:9/v1"),
        ("https://localhost/v1/", "https://localhost/v1"),
        ("http://localhost/v1/chat/completions", "http://localhost/v1"),
        ("http://localhost/api/v3/completions", "http://localhost/api/v3"),
    ],
)
def test_the_usual_ways_to_write_a_url_are_understood(url, root):
    assert api_root(url) == root


@pytest.mark.parametrize(
    "url",
    ["", "http://", "ftp://localhost", "localhost:port", "localhost:99999", "[::1", "a..b", "a b"],
)
def test_a_malformed_url_is_refused_with_an_example(url):
    with pytest.raises(InspanError, match=r"bad-setting.*\nFix: Write it like http://"):
        api_root(url)


@pytest.mark.parametrize("url", ["http://me:secret@localhost", "http://localhost/v1?key=secret"])
def test_a_secret_in_a_url_is_refused_and_not_repeated(url):
    with pytest.raises(InspanError, match="--api-key") as caught:
        api_root(url)
    assert "secret" not in str(caught.value)
