"""Turning what the user typed into a checkpoint's path, downloading from the hub if need be."""

import contextlib
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from inspan.checkpoint import hub
from inspan.checkpoint.config import GENERATION_FILE, QUANTISER_FILES
from inspan.checkpoint.gguf.remote import fetch_companions
from inspan.checkpoint.gguf.sets import (
    is_gguf,
    models_among,
    parts,
    pick,
)
from inspan.checkpoint.layouts import open_checkpoint
from inspan.checkpoint.mistral import CONSOLIDATED_INDEX_FILE, PARAMS_FILE
from inspan.checkpoint.modules import MODULES_FILE, folders_with_weights, module_configs
from inspan.checkpoint.weight_files import (
    ENTRY_FILES,
    INDEX_FILE,
    PICKLED_FILE,
    SINGLE_FILE,
    entry_file,
    files_of,
)
from inspan.core.errors import Cause, InspanError, bad_setting
from inspan.core.settings import Settings

_CONFIG_FILE = "config.json"
_SMALL_FILES = [
    _CONFIG_FILE,
    PARAMS_FILE,
    GENERATION_FILE,
    *QUANTISER_FILES,
    "tokenizer.json",
    "tekken.json",
    "vocab.json",
    "merges.txt",
    "tiktoken.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "preprocessor_config.json",
    "processor_config.json",
    MODULES_FILE,
    INDEX_FILE,
    CONSOLIDATED_INDEX_FILE,
]
_TOKENIZERS = [
    ["tokenizer.json", "tokenizer_config.json"],
    ["vocab.json", "merges.txt"],
    ["tekken.json"],
    ["tiktoken.model", "tokenizer_config.json"],
]
Notify = Callable[[str], None]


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


def locate_checkpoint(settings: Settings, notify: Notify = lambda _: None) -> Path:
    """What `open_checkpoint` takes, in the layout that the settings ask for.

    From the hub only the small files have come, which for a GGUF model is none.
    """
    if not is_from_hub(settings.model):
        return _in_layout(settings, _on_disk(settings.model, settings.revision), None)
    try:
        snapshot = current_snapshot(settings.model, settings.revision, settings.download_dir)
        return _in_layout(settings, _fetch_start(settings.model, snapshot), snapshot)
    except hub.HubError as error:
        return cached_checkpoint(settings, error, notify)


def cached_checkpoint(settings: Settings, error: hub.HubError, notify: Notify) -> Path:
    """The latest whole copy, for when the hub has failed with that error."""

    def whole(snapshot: hub.Snapshot) -> Path:
        path = _in_layout(settings, _fetch_start(settings.model, snapshot), snapshot)
        if not (settings.skip_tokenizer_init or settings.tokenizer or is_gguf(path)):
            _require_tokenizer(snapshot)
        if (settings.load_format != "dummy" or is_gguf(path)) and not is_complete(path):
            raise snapshot.lacks("whole set of weights")
        return path

    return _from_cache(
        settings.model, settings.revision, settings.download_dir, whole, error, notify
    )


def locate(
    model: str, revision: str | None, cache: str | None = None, notify: Notify = lambda _: None
) -> Path:
    """A GGUF file, or a folder with a model's small files, which show whether to refuse it."""
    if not is_from_hub(model):
        return _on_disk(model, revision)
    try:
        return _fetch_part(model, current_snapshot(model, revision, cache))
    except hub.HubError as error:
        return _from_cache(model, revision, cache, partial(_fetch_part, model), error, notify)


def current_snapshot(model: str, revision: str | None, cache: str | None) -> hub.Snapshot:
    place = split_name(model)[0]
    if not is_hub_name(place):
        kind = "file" if place.lower().endswith(".gguf") else "folder"
        raise _not_a_model(f"There is no {kind} {place!r}.")
    return hub.current_snapshot(place, revision, cache)


def snapshot_of(model: str, path: Path) -> hub.Snapshot:
    """That in which a hub model was located, which pins all its files to one commit."""
    folder = next(above for above in (path, *path.parents) if above.parent.name == "snapshots")
    return hub.Snapshot.at(split_name(model)[0], folder)


def _in_layout(settings: Settings, found: Path, snapshot: hub.Snapshot | None) -> Path:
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
        return _gguf_in(settings, found, snapshot)
    return found


def _on_disk(model: str, revision: str | None) -> Path:
    place, wanted = split_name(model)
    path = os.path.expanduser(place)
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


def fetch_weights(model: str, path: Path) -> None:
    """Complete a checkpoint that was located."""
    if not is_from_hub(model) or is_complete(path):
        return
    snapshot = snapshot_of(model, path)
    if not path.is_dir():
        checkpoint = open_checkpoint(path)
        within = checkpoint.folder.relative_to(snapshot.folder)
        snapshot.fetch([str(within / name) for name in checkpoint.files()], shows_bars=True)
        return
    for own in folders_with_weights(path):
        for name in (SINGLE_FILE, PICKLED_FILE):
            if not (path / own / entry_file(path / own)).exists():
                snapshot.fetch([f"{own}/{name}"])
    for entry in ENTRY_FILES:
        snapshot.fetch([entry], shows_bars=True)
        if (path / entry).exists():
            snapshot.fetch(files_of(path / entry), shows_bars=True)
        if is_complete(path):
            return


def fetch_copy(settings: Settings, theirs: Path) -> Path:
    """This machine's copy of the hub checkpoint that another machine has at `theirs`."""
    their_folder = snapshot_of(settings.model, theirs).folder
    within, commit = theirs.relative_to(their_folder), their_folder.name
    repo, cache = split_name(settings.model)[0], settings.download_dir
    if within.suffix.lower() == ".gguf":
        snapshot = hub.Snapshot.at(repo, hub.snapshot_folder(repo, commit, cache))
        snapshot.fetch(parts(str(within)), shows_bars=True)
        with contextlib.suppress(hub.HubError):  # the copies are compared afterwards
            listed = current_snapshot(repo, commit, cache)
            fetch_companions(listed, snapshot.folder / within, settings)
        return snapshot.folder / within
    own = locate(repo, commit, cache) / within
    if settings.load_format != "dummy":
        fetch_weights(repo, own)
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


def _gguf_in(settings: Settings, folder: Path, snapshot: hub.Snapshot | None) -> Path:
    """Its only GGUF model, or else the folder itself if a config is given apart."""
    model = settings.model
    names = snapshot.names() if snapshot else _files_in(folder)
    if models_among(names) or settings.load_format == "gguf":
        only = pick(names, "", model)
        return _fetch_start(f"{model}:{only}", snapshot) if snapshot else folder / only
    if settings.hf_config_path:
        return folder
    if "adapter_config.json" in names:
        fix = f"Serve its base model, with --lora-modules NAME={model}."
        raise InspanError(Cause.MODEL_NOT_FOUND, f"{model} is a LoRA adapter.", fix)
    raise _not_a_model(f"{model} has no {_CONFIG_FILE}, {PARAMS_FILE} or GGUF file.")


def _fetch_start(model: str, snapshot: hub.Snapshot) -> Path:
    if not (wanted := split_name(model)[1]):
        snapshot.fetch(_SMALL_FILES)
        snapshot.fetch(module_configs(snapshot.folder))
        return snapshot.folder
    return snapshot.folder / pick(snapshot.names(), wanted, snapshot.repo)


def _fetch_part(model: str, snapshot: hub.Snapshot) -> Path:
    path = _fetch_start(model, snapshot)
    if is_gguf(path):
        snapshot.fetch(parts(str(path.relative_to(snapshot.folder))), shows_bars=True)
    return path


def _from_cache(
    model: str,
    revision: str | None,
    cache: str | None,
    find: Callable[[hub.Snapshot], Path],
    error: hub.HubError,
    notify: Notify,
) -> Path:
    flaws = []
    for snapshot in hub.cached_snapshots(split_name(model)[0], revision, cache):
        try:
            path = find(snapshot)
        except InspanError as flaw:
            flaws.append(flaw)
            continue
        if not hub.is_offline():
            commit = snapshot.folder.name[:7]
            notify(f"Using the cached copy of {model} (commit {commit}): {error.seen}")
        return path
    if flaws:
        raise InspanError(
            error.cause, f"{error.seen} {flaws[0].seen}", f"{error.fix} {flaws[0].fix}"
        ) from None
    raise error from None


def _require_tokenizer(snapshot: hub.Snapshot) -> None:
    """Without a listing, a missing tokenizer more likely means a download that was cut short."""
    here = set(snapshot.names())
    if snapshot.listed is None and not any(map(here.issuperset, _TOKENIZERS)):
        raise snapshot.lacks("tokenizer")


def _files_in(folder: Path) -> list[str]:
    """A split set often has a folder of its own."""
    return [str(path.relative_to(folder)) for depth in ("*", "*/*") for path in folder.glob(depth)]


def _exists(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name))


def _not_a_model(seen: str) -> InspanError:
    fix = "Give a model's folder or GGUF file (in a container, mount it), or a hub name."
    return InspanError(Cause.MODEL_NOT_FOUND, seen, fix)
