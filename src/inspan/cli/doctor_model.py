"""`doctor`'s look at a model: the checks of a start, with nothing kept from the hub."""

import contextlib
import tempfile
from collections.abc import Iterator

from inspan.checkpoint import hub
from inspan.checkpoint.gguf.sets import models_among, pick
from inspan.checkpoint.layouts import open_checkpoint
from inspan.checkpoint.locate import (
    is_complete,
    is_from_hub,
    is_hub_name,
    locate_checkpoint,
    split_name,
)
from inspan.core.errors import Cause, InspanError
from inspan.core.settings import Settings
from inspan.diagnosis.checks.notes import Notes, size
from inspan.front.served_model import open_model


def check_model(model: str, notes: Notes) -> int | None:
    """The size of its weight files, if they are here and sound."""
    try:
        if local := _complete_copy(model):
            checkpoint = open_checkpoint(open_model(Settings(model=local), lambda _: None).folder)
            weights = [name for name in checkpoint.files() if not name.endswith(".json")]
            return sum((checkpoint.folder / name).stat().st_size for name in weights)
        if not _is_gguf_on_hub(model):  # whose config comes only with its weights
            with _throwaway_hub_cache():
                open_model(Settings(model=model, load_format="dummy"), lambda _: None)
        notes.unchecked.append(f"The weights of {model}, which are not downloaded yet.")
    except InspanError as error:
        notes.fault(Cause(error.cause), error.seen, error.fix)
    return None


def check_fit(weights: int, memories: list[int], notes: Notes) -> None:
    """`memories` are those of every GPU that was found."""
    if not memories or weights <= max(memories):
        return
    if weights > sum(memories):
        seen = f"The weights take {size(weights)}, and the GPUs have {size(sum(memories))} in all."
        notes.fault(Cause.GPU_OUT_OF_MEMORY, seen, "Use a smaller or quantised model.")
    else:
        seen = f"The weights take {size(weights)}, and the largest GPU has {size(max(memories))}."
        fix = f"Pass --tensor-parallel-size {weights // max(memories) + 1} or more."
        notes.advise(Cause.GPU_OUT_OF_MEMORY, seen, fix)


def _complete_copy(model: str) -> str | None:
    repo, wanted = split_name(model)
    if not is_from_hub(model):
        return model
    for snapshot in hub.cached_snapshots(repo, None, None):
        local = f"{snapshot.folder}:{wanted}" if wanted else str(snapshot.folder)
        with contextlib.suppress(InspanError):
            if is_complete(locate_checkpoint(Settings(model=local))):
                return local
    return None


def _is_gguf_on_hub(model: str) -> bool:
    repo, wanted = split_name(model)
    if not is_hub_name(repo):  # which `open_model` will say
        return False
    with _throwaway_hub_cache():
        names = hub.current_snapshot(repo, None, None).names()
    if not wanted and ({"config.json", "params.json"} & set(names) or not models_among(names)):
        return False
    return bool(pick(names, wanted, repo))


@contextlib.contextmanager
def _throwaway_hub_cache() -> Iterator[None]:
    from huggingface_hub import constants

    usual = constants.HF_HUB_CACHE
    with tempfile.TemporaryDirectory() as constants.HF_HUB_CACHE:
        try:
            yield
        finally:
            constants.HF_HUB_CACHE = usual
