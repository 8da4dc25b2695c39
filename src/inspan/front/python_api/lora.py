"""Asking `LLM` for a LoRA adapter."""

import os
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from inspan.checkpoint.peft import CONFIG_FILE, WEIGHTS_FILE
from inspan.core.errors import RequestError
from inspan.core.model.lora import Adapter
from inspan.front.model.adapters import Adapters

_MOST_KEPT = 16  # beyond those that the slots hold


@dataclass(frozen=True)
class LoRARequest:
    """`lora_path` is a folder or a name on the hub. Without one, `lora_name` is in `lora_modules`.

    An adapter is known by its weights, so the name and the id need not be unique.
    """

    lora_name: str
    lora_int_id: int = 1
    lora_path: str | os.PathLike[str] = ""
    base_model_name: str | None = None
    load_inplace: bool = False  # read it again, even if its files look the same


GivenLoras = LoRARequest | Sequence[LoRARequest | None] | None


def one_for_each(given: GivenLoras, prompts: int) -> Sequence[LoRARequest | None]:
    if isinstance(given, LoRARequest | None):
        return [given] * prompts
    fits = isinstance(given, Sequence) and len(given) == prompts
    if not (fits and all(isinstance(one, LoRARequest | None) for one in given)):
        message = "`lora_request` must be a LoRARequest, or have one or None for each prompt."
        raise RequestError(message, "lora_request")
    return given


class RecentAdapters:
    """One is read again if its files have changed, as they do while it is being trained."""

    def __init__(self, adapters: Adapters | None) -> None:
        self._adapters = adapters
        self._kept: OrderedDict[str, tuple[object, Adapter]] = OrderedDict()

    def find(self, requests: Sequence[LoRARequest | None]) -> list[Adapter | None]:
        found = {one: self._find(one) for one in dict.fromkeys(requests) if one}
        return [found[one] if one else None for one in requests]

    def _find(self, request: LoRARequest) -> Adapter:
        if not (adapters := self._adapters):
            raise RequestError("`lora_request` needs LLM(..., enable_lora=True).", "lora_request")
        if not (source := os.fspath(request.lora_path)):
            return adapters.find(request.lora_name)
        version = _version(Path(os.path.expanduser(source)))
        known, adapter = self._kept.pop(source, (None, None))
        if adapter is None or request.load_inplace or version not in (None, known):
            adapter, known = adapters.read(source).adapter, version
        self._kept[source] = known, adapter
        if len(self._kept) > adapters.spec.slots + _MOST_KEPT:
            self._kept.popitem(last=False)
        return adapter


def _version(folder: Path) -> object:
    """None if the files are not here."""
    try:
        stats = [(folder / name).stat() for name in (CONFIG_FILE, WEIGHTS_FILE)]
    except OSError:
        return None
    return [(one.st_ino, one.st_size, one.st_mtime_ns, one.st_ctime_ns) for one in stats]
