"""`doctor`'s look at a model: the checks of a start, with nothing kept from the hub."""

import contextlib
import tempfile
from collections.abc import Iterator

from inspan.checkpoint import hub
from inspan.checkpoint.layouts import open_checkpoint
from inspan.checkpoint.locate import (
    is_complete,
    is_from_hub,
    locate_checkpoint,
    split_name,
)
from inspan.core.errors import Cause, InspanError
from inspan.core.settings import Settings
from inspan.diagnosis.checks.notes import Notes, size
from inspan.front.model.served_model import check_without_weights, open_model


def check_model(model: str, notes: Notes) -> int | None:
    """The size of its weight files, if they are here and sound."""
    try:
        if local := _complete_copy(model):
            checkpoint = open_checkpoint(open_model(Settings(model=local), lambda _: None).folder)
            weights = [name for name in checkpoint.files() if not name.endswith(".json")]
            return sum((checkpoint.folder / name).stat().st_size for name in weights)
        with _throwaway_hub_cache():
            settings = Settings(model=model)
            check_without_weights(settings, locate_checkpoint(settings))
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


@contextlib.contextmanager
def _throwaway_hub_cache() -> Iterator[None]:
    from huggingface_hub import constants

    usual = constants.HF_HUB_CACHE
    with tempfile.TemporaryDirectory() as constants.HF_HUB_CACHE:
        try:
            yield
        finally:
            constants.HF_HUB_CACHE = usual
