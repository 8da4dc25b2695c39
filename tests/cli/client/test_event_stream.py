import pytest

from inspan.cli.client.replies import EventStream

STREAM = ": ping\n\nevent: message\ndata: é\n\ndata:a\ndata: b\n\ndata:\n\ndata: cut off\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_events_are_the_same_however_the_bytes_are_cut(line_end):
    raw = STREAM.replace("\n", line_end).encode()
    for size in range(1, len(raw) + 1):
        stream = EventStream()
        events = [e for at in range(0, len(raw), size) for e in stream.feed(raw[at : at + size])]
        assert events == ["é".encode(), b"a\nb"]
