"""The modules that sentence-transformers lists beside a model, and the files that they have."""

import re
from pathlib import Path
from typing import NamedTuple

import msgspec

from inspan.checkpoint.files import damaged, read_text

MODULES_FILE = "modules.json"
PIPELINE_FILE = "config_sentence_transformers.json"
TRANSFORMER_FILES = [f"sentence_{name}_config.json" for name in ("bert", "roberta", "xlm-roberta")]
_OWN_PACKAGE = "sentence_transformers."
_FOLDER_NAME = re.compile(r"(\w[\w.-]*)?")


class Module(NamedTuple):
    kind: str  # its class, with the package only if that is not sentence-transformers
    folder: str


class _Entry(msgspec.Struct):
    type: str
    path: str


def read_modules(folder: Path) -> list[Module]:
    """None, for a model that sentence-transformers did not save."""
    if not (path := folder / MODULES_FILE).exists():
        return []
    try:
        entries = msgspec.json.decode(read_text(path), type=list[_Entry])
    except msgspec.DecodeError as error:
        raise damaged(path, f"is not a list of modules: {error}") from None
    modules = []
    for entry in entries:
        if not _FOLDER_NAME.fullmatch(entry.path):
            raise damaged(path, f"names {entry.path!r}, which is no folder beside it")
        is_own = entry.type.startswith(_OWN_PACKAGE)
        modules.append(Module(entry.type.rpartition(".")[2] if is_own else entry.type, entry.path))
    return modules


def module_configs(folder: Path) -> list[str]:
    """Their names, whether or not they exist."""
    own = [f"{module.folder}/config.json" for module in read_modules(folder) if module.folder]
    return [PIPELINE_FILE, *TRANSFORMER_FILES, *own] if (folder / MODULES_FILE).exists() else []


def folders_with_weights(folder: Path) -> list[str]:
    return [module.folder for module in read_modules(folder) if module.kind == "Dense"]
