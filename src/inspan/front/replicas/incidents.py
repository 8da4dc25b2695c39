"""The record of breakdowns: in the log, in memory for /status, and in files for a bug report."""

import itertools
import json
import os
from collections import deque
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import msgspec

from inspan.core.protocol.messages import Incident
from inspan.core.protocol.ranks import groups_in_json
from inspan.core.settings import Settings
from inspan.core.version import __version__
from inspan.front.display import tell

FORMAT_VERSION = 1
_KEYS = ("cause", "seen", "fix", "rank", "host", "pid", "phase", "stack")
_KEPT_IN_MEMORY = 20
_KEPT_ON_DISK = 100
_file_numbers = itertools.count(1)  # one fault can break several models in the same second


class Incidents:
    def __init__(self, settings: Settings) -> None:
        self.count = 0
        self.latest: deque[dict[str, Any]] = deque(maxlen=_KEPT_IN_MEMORY)
        self._settings = settings

    def record(self, incident: Incident, replica: int, remedy: str = "") -> None:
        now = datetime.now(timezone.utc)
        self.count += 1
        entry: dict[str, Any] = {"time": now.isoformat(timespec="seconds"), "replica": replica}
        entry |= {key: getattr(incident, key) for key in _KEYS} | {"remedy": remedy}
        entry["groups"] = [
            group | {"is_involved": group["ranks"] in incident.involved}
            for group in groups_in_json(incident.routes)
        ]
        self.latest.append(entry)
        lines = [f"[{incident.cause}] {incident.seen}", incident.stack, f"Fix: {incident.fix}"]
        try:
            name = f"{now:%Y%m%d-%H%M%S}-{os.getpid()}-{next(_file_numbers)}.json"
            lines.append(f"Saved as {self._save(name, entry)}.")
        except (OSError, RuntimeError) as error:  # RuntimeError: the user has no home
            lines.append(f"It could not be saved: {error}.")
        tell("\n".join(filter(None, [*lines, remedy])))

    def _save(self, name: str, entry: dict[str, Any]) -> Path:
        state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
        folder = Path(state, "inspan", "incidents")
        folder.mkdir(parents=True, exist_ok=True)
        for old in sorted(folder.glob("*.json"))[: 1 - _KEPT_ON_DISK]:
            old.unlink(missing_ok=True)
        header = {"version": FORMAT_VERSION, "inspan": __version__}
        content = {**header, **entry, "settings": msgspec.to_builtins(self._settings)}
        (folder / name).touch(0o600)  # the settings and stacks are the user's own
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")
        return folder / name
