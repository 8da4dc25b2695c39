"""Reading server-sent events from bytes that may be cut anywhere."""


class EventStream:
    def __init__(self) -> None:
        self._unfinished_line = b""
        self._data_lines: list[bytes] = []

    def feed(self, received: bytes) -> list[bytes]:
        """The data of each event that these bytes complete."""
        *lines, self._unfinished_line = (self._unfinished_line + received).split(b"\n")
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data_lines.append(line[5:].strip())
            elif self._data_lines and line in (b"", b"\r"):
                if data := b"\n".join(self._data_lines):
                    events.append(data)
                self._data_lines.clear()
        return events
