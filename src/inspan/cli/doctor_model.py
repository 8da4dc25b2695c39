"""`doctor`'s look at a model: the checks of a start, with nothing kept from the hub."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from inspan.checkpoint.tensors import weight_files
from inspan.core.errors import Cause, InspanError
from inspan.core.settings import Settings
from inspan.diagnosis.checks.notes import Notes, size
from inspan.front.served_model import open_model


def check_model(model: str, notes: Notes) -> int | None:
    """The size of its weight files, if they are here and sound."""
    try:
        if local := _complete_folder(model):
            folder = open_model(Settings(model=local), lambda _: None).folder
            return sum((folder / name).stat().st_size for name in weight_files(folder))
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


def _complete_folder(model: str) -> str | None:
    if os.path.exists(os.path.expanduser(model)):
        return model
    from huggingface_hub import try_to_load_from_cache  # slow to import

    with contextlib.suppress(ValueError):  # not a hub name, which `open_model` will say
        if isinstance(config := try_to_load_from_cache(model, "config.json"), str):
            folder = Path(config).parent
            if all((folder / name).exists() for name in weight_files(folder)):
                return str(folder)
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
