"""Turning what the user typed into a checkpoint's path, downloading from the hub if need be."""

import os
from pathlib import Path

from inspan.checkpoint import hub
from inspan.checkpoint.config import GENERATION_FILE
from inspan.checkpoint.gguf.sets import is_gguf, models_among, parts, pick
from inspan.checkpoint.layouts import open_checkpoint
from inspan.checkpoint.mistral import CONSOLIDATED_INDEX_FILE, PARAMS_FILE
from inspan.checkpoint.weight_files import INDEX_FILE, PICKLED_FILE, PICKLED_INDEX_FILE, entry_file
from inspan.core.errors import Cause, InspanError, bad_setting
from inspan.core.settings import Settings

_CONFIG_FILE = "config.json"
_SMALL_FILES = [
    _CONFIG_FILE,
    PARAMS_FILE,
    GENERATION_FILE,
    "tokenizer.json",
    "tekken.json",
    "vocab.json",
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    INDEX_FILE,
    CONSOLIDATED_INDEX_FILE,
]


def split_name(model: str) -> tuple[str, str]:
    """The folder or repository, and the GGUF type or file in it that is asked for, if any."""
    if _exists(model):
        return model, ""
    place, colon, wanted = model.rpartition(":")
    if colon and place and wanted:
        return place, wanted
    owner, *rest = model.split("/", 2)
    if len(rest) == 2 and owner and not _exists(owner) and model.lower().endswith(".gguf"):
        return f"{owner}/{rest[0]}", rest[1]
    return model, ""


def is_from_hub(model: str) -> bool:
    return not _exists(split_name(model)[0])


def is_hub_name(place: str) -> bool:
    is_path = place.startswith(("/", ".", "~")) or place.lower().endswith(".gguf")
    return bool(place) and not is_path and place.count("/") <= 1


def locate_checkpoint(settings: Settings) -> Path:
    """What `open_checkpoint` takes, in the layout that the settings ask for."""
    found = locate(settings.model, settings.revision, settings.download_dir)
    flags = f"--config-format {settings.config_format} and --load-format {settings.load_format}"
    asks_mistral = "mistral" in (settings.config_format, settings.load_format)
    asks_hf = settings.config_format == "hf"
    if asks_mistral and (asks_hf or settings.load_format in ("gguf", "pt")):
        raise bad_setting(f"{flags} name two layouts.", "Leave one out.")
    if is_gguf(found):
        if asks_mistral or settings.load_format in ("safetensors", "pt"):
            seen = f"{settings.model} is a GGUF model, and there is {flags}."
            raise bad_setting(seen, "Leave them out.")
        return found
    if asks_mistral or (not asks_hf and _is_better_as_mistral(found)):
        return found / PARAMS_FILE
    if settings.load_format == "gguf" or not (asks_hf or (found / _CONFIG_FILE).exists()):
        return _gguf_in(settings, found)
    return found


def locate(model: str, revision: str | None, cache: str | None = None) -> Path:
    """A GGUF file, or a folder with a model's small files, which show whether to refuse it."""
    place, wanted = split_name(model)
    path = os.path.expanduser(place)  # os.path, since Path raises on names that cannot exist
    if not os.path.exists(path):
        if not is_hub_name(place):
            kind = "file" if place.lower().endswith(".gguf") else "folder"
            raise _not_a_model(f"There is no {kind} {place!r}.")
        if wanted:
            return _download_gguf(place, wanted, revision, cache)
        return hub.download(place, revision, _SMALL_FILES, cache, shows_bars=False)
    if revision is not None:
        raise bad_setting(
            f"--revision picks a version on the hub, but {place} is on this machine.",
            "Leave --revision out, or give the model's hub name.",
        )
    if os.path.isdir(path):
        folder = Path(path).resolve()
        return folder / pick(_files_in(folder), wanted, place) if wanted else folder
    if wanted or not os.path.isfile(path) or not is_gguf(Path(path)):
        raise _not_a_model(f"{place} is not a folder{'' if wanted else ' or a GGUF file'}.")
    # Not the file's own link, which in the hub's cache leads away from a set's other parts.
    return Path(path).parent.resolve() / parts(os.path.basename(path))[0]


def fetch_weights(model: str, path: Path, cache: str | None = None) -> None:
    """Complete a checkpoint that was located."""
    if not is_from_hub(model):
        return
    checkpoint = open_checkpoint(path)
    folder = checkpoint.folder

    def fetch(names: list[str]) -> None:
        if missing := [name for name in names if not (folder / name).exists()]:
            # A snapshot's folder is named after its commit, which pins weights to the config.
            hub.download(model, folder.name, missing, cache, shows_bars=True)

    fetch(checkpoint.files())
    if path == folder and not (folder / entry_file(folder)).exists():  # it has no safetensors
        fetch([PICKLED_INDEX_FILE, PICKLED_FILE])
        if (folder / PICKLED_INDEX_FILE).exists():
            fetch(checkpoint.files())


def fetch_copy(settings: Settings, theirs: Path) -> Path:
    """This machine's copy of the hub checkpoint that another machine has at `theirs`."""
    snapshot = next(path for path in (theirs, *theirs.parents) if path.parent.name == "snapshots")
    repo, within = split_name(settings.model)[0], theirs.relative_to(snapshot)
    if within.suffix.lower() == ".gguf":
        files = parts(str(within))
        return hub.download(repo, snapshot.name, files, settings.download_dir, True) / within
    own = locate(repo, snapshot.name, settings.download_dir) / within
    if settings.load_format != "dummy":
        fetch_weights(repo, own, settings.download_dir)
    return own


def require_load_format(settings: Settings, path: Path) -> None:
    """Once the weights are here."""
    if path.is_dir() and settings.load_format in ("safetensors", "pt"):
        entry = entry_file(path)
        if entry.startswith(PICKLED_FILE) != (settings.load_format == "pt"):
            seen = f"--load-format is {settings.load_format}, and {path} is read from {entry}."
            raise bad_setting(seen, "Leave it out.")


def is_complete(path: Path) -> bool:
    checkpoint = open_checkpoint(path)
    return all((checkpoint.folder / name).exists() for name in checkpoint.files())


def _is_better_as_mistral(folder: Path) -> bool:
    """Mistral publishes both layouts together, and people often download one set of weights."""
    if not (folder / _CONFIG_FILE).exists():
        return (folder / PARAMS_FILE).exists()
    return is_complete(folder / PARAMS_FILE) and not is_complete(folder)


def _gguf_in(settings: Settings, folder: Path) -> Path:
    """Its only GGUF model, or else the folder itself if a config is given apart."""
    model, revision, cache = settings.model, settings.revision, settings.download_dir
    names = hub.list_files(model, revision, cache) if is_from_hub(model) else _files_in(folder)
    if models_among(names) or settings.load_format == "gguf":
        return locate(f"{model}:{pick(names, '', model)}", revision, cache)
    if settings.hf_config_path:
        return folder
    raise _not_a_model(f"{model} has no {_CONFIG_FILE}, {PARAMS_FILE} or GGUF file.")


def _download_gguf(repo: str, wanted: str, revision: str | None, cache: str | None) -> Path:
    first = pick(hub.list_files(repo, revision, cache), wanted, repo)
    return hub.download(repo, revision, parts(first), cache, shows_bars=True) / first


def _files_in(folder: Path) -> list[str]:
    """A split set often has a folder of its own."""
    return [str(path.relative_to(folder)) for depth in ("*", "*/*") for path in folder.glob(depth)]


def _exists(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name))


def _not_a_model(seen: str) -> InspanError:
    fix = "Give a model's folder or GGUF file (in a container, mount it), or a hub name."
    return InspanError(Cause.MODEL_NOT_FOUND, seen, fix)
