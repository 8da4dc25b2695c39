"""The lines of a batch file, and of its results."""

import hashlib
import io
import json
import tempfile
import uuid
from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import msgspec

from inspan.core.errors import RequestError, bad_setting


class Call(msgspec.Struct):
    custom_id: str | int
    url: str
    body: msgspec.Raw
    method: Literal["POST", "post"] = "POST"


class _Named(msgspec.Struct):
    custom_id: str | int | None = None


class _Body(msgspec.Struct):
    stream: Any = None
    background: Any = None


class Line(NamedTuple):
    number: int
    key: str  # the same in every run, even if other lines have changed
    data: bytes

    def call(self) -> Call:
        try:
            self.data.decode()
            call = msgspec.json.decode(self.data, type=Call)
            body = msgspec.json.decode(call.body, type=_Body)
        except UnicodeError:
            raise RequestError(f"Line {self.number} is not in UTF-8. Save the file so.") from None
        except (msgspec.DecodeError, RecursionError) as error:
            raise RequestError(
                f"Line {self.number} must be one JSON object with a `custom_id`, a `url` and an "
                f"object as its `body`. {error!s:.200}."
            ) from None
        if body.stream or body.background:
            name = "stream" if body.stream else "background"
            raise RequestError(f"Line {self.number} has `{name}`, and a batch takes whole replies.")
        return call

    def result(self, status: int | None, body: bytes, error: dict[str, Any] | None) -> bytes:
        """`status` is None if the line reached no route."""
        try:
            custom_id = msgspec.json.decode(self.data, type=_Named).custom_id
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            custom_id = None
        digits = uuid.uuid4().hex
        response = status and {
            "status_code": status,
            "request_id": f"req_{digits}",
            "body": msgspec.Raw(body),
        }
        fields = {"custom_id": custom_id, "response": response, "error": error}
        return msgspec.json.encode({"id": f"batch_req_{digits}", **fields})


class Lines:
    """A copy of the input, which may be a pipe, or be edited during the run."""

    def __init__(self, path: str) -> None:
        self.keys: list[str] = []
        self._numbers: list[int] = []
        try:
            self._copy = tempfile.TemporaryFile()  # noqa: SIM115
            self._copy.writelines(self._read(path))
            self._copy.flush()
        except OSError as error:
            seen = f"{path} cannot be copied to the temporary folder: {error.strerror}."
            raise bad_setting(seen, "Make room there, or set TMPDIR to another.") from None
        self._require_a_call(path)

    def __iter__(self) -> Iterator[Line]:
        self._copy.seek(0)
        return map(Line, self._numbers, self.keys, self._copy)

    def close(self) -> None:
        self._copy.close()

    def _read(self, path: str) -> Iterator[bytes]:
        repeats: Counter[str] = Counter()
        for number, line in enumerate(_text_lines(path), 1):
            # Files that were joined have a byte-order mark each.
            if data := line.lstrip("\ufeff").strip().encode(errors="surrogateescape"):
                digest = hashlib.sha256(data).hexdigest()[:32]
                repeats[digest] += 1
                self.keys.append(f"{digest}-{repeats[digest]}")
                self._numbers.append(number)
                yield data + b"\n"

    def _require_a_call(self, path: str) -> None:
        """Or a model would be loaded for a file of another kind."""
        first_problem = ""
        for line in self:
            try:
                line.call()
                return
            except RequestError as error:
                first_problem = first_problem or str(error)
        self.close()
        seen = f"{path} has no request. {first_problem}".rstrip()
        raise bad_setting(seen, "Write one on each line, in OpenAI's batch format.")


def _text_lines(path: str) -> Iterator[str]:
    try:
        with open(path, "rb") as file:
            encoding = json.detect_encoding(file.peek(4)[:4])
            with io.TextIOWrapper(file, encoding, "surrogateescape") as text:
                yield from text
    except (OSError, UnicodeError) as error:
        seen = f"{path} cannot be read: {getattr(error, 'strerror', error)}."
        raise bad_setting(seen, "Give --input-file a JSON Lines file in UTF-8.") from None
