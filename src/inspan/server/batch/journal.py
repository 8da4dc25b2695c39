"""The results of a run so far, beside its output file, from which a later run goes on."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from inspan.core.errors import bad_setting

Outcome = Literal["answered", "failed"]
_VERSION = 1


class _Header(msgspec.Struct):
    inspan_batch: int
    models: list[str] = []


class _Record(msgspec.Struct):
    key: str
    outcome: Outcome
    result: msgspec.Raw


class _Place(NamedTuple):
    offset: int
    outcome: Outcome


class Journal:
    """A header, and then a record on each line. One that a kill has torn counts for nothing."""

    def __init__(self, output: Path, models: list[str]) -> None:
        self.path = output.with_name(f"{output.name}.partial")
        self.places: dict[str, _Place] = {}
        self._output = output
        with self._writing():
            self._file = self.path.open("a+b")
            try:
                self._lock()
                self._read(models)
                if output.exists():  # whose owner may have kept others out
                    shutil.copymode(output, self.path)
            except BaseException:
                self._file.close()
                raise

    def add(self, key: str, outcome: Outcome, result: bytes) -> None:
        record = msgspec.json.encode(_Record(key, outcome, msgspec.Raw(result)))
        with self._writing():
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(record + b"\n")
            self._file.flush()
        self.places[key] = _Place(offset, outcome)

    def sync(self) -> None:
        with self._writing():
            os.fsync(self._file.fileno())

    def publish(self, keys: Sequence[str]) -> None:
        """The output appears whole, in the order of `keys`, or stays as it was."""
        draft = self.path.with_name(f"{self.path.name}.new")
        with self._writing(), contextlib.ExitStack() as cleanup:
            cleanup.callback(draft.unlink, missing_ok=True)  # or it would keep a full disk full
            with draft.open("wb") as file:
                if self._output.exists():
                    shutil.copymode(self._output, draft)
                for key in keys:
                    self._file.seek(self.places[key].offset)
                    record = msgspec.json.decode(self._file.readline(), type=_Record)
                    file.write(bytes(record.result) + b"\n")
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._output)
        self.places = {}

    def close(self) -> None:
        with contextlib.suppress(OSError), self._file:  # a full disk has been reported
            if not self.places:
                self.path.unlink()

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            seen = f"Another run is writing {self._output}."
            raise bad_setting(seen, "Wait for it, or name another --output-file.") from None

    def _read(self, models: list[str]) -> None:
        self._file.seek(0)
        if first := self._file.readline():
            self._check_header(first, models)
        if not self._file.peek(1):
            self._file.truncate(0)
            self._file.write(msgspec.json.encode(_Header(_VERSION, models)) + b"\n")
            self._file.flush()
            return
        offset = len(first)
        for line in self._file:
            if not line.endswith(b"\n"):
                break
            with contextlib.suppress(msgspec.DecodeError, UnicodeError):
                record = msgspec.json.decode(line, type=_Record)
                self.places[record.key] = _Place(offset, record.outcome)
            offset += len(line)
        self._file.truncate(offset)

    def _check_header(self, line: bytes, models: list[str]) -> None:
        fix = "Delete it to start afresh, or name another --output-file."
        try:
            header = msgspec.json.decode(line, type=_Header)
        except (msgspec.DecodeError, UnicodeError):
            raise bad_setting(f"{self.path} is not from `inspan run-batch`.", fix) from None
        if header.inspan_batch != _VERSION:
            raise bad_setting(f"{self.path} is from a later release of Inspan.", fix)
        if header.models != models and self._file.peek(1):
            seen = f"{self.path} has the results of another model, {', '.join(header.models)}."
            raise bad_setting(seen, f"Name that model to go on. {fix}")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            seen = f"The results cannot be written beside {self._output}: {error.strerror}."
            raise bad_setting(seen, "Mend that, and run the same command again.") from None
