"""`doctor`'s look at a model: the checks of a start, with nothing kept from the hub."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec

from inspan.checkpoint import hub
from inspan.checkpoint.layouts import open_checkpoint
from inspan.checkpoint.locate import (
    is_complete,
    is_from_hub,
    locate_checkpoint,
    snapshot_of,
    split_name,
)
from inspan.core.errors import Cause, InspanError
from inspan.core.model.fallback import FALLBACK
from inspan.core.model.spec import ModelSpec, NgramsSpec
from inspan.core.settings import Settings
from inspan.diagnosis.checks.notes import Notes, size
from inspan.families.qwen4 import stays_on_disk
from inspan.front.model.adapters import with_base_model
from inspan.front.model.served_model import check_without_weights, open_model, spec_of_config
from inspan.scheduler.offload_room import most_weights, usual_room_for_weights

Runs = Literal["native", "transformers"] | None


class ModelFacts(msgspec.Struct, frozen=True):
    runs: Runs = None
    weights: int | None = None  # the bytes of its files, less any table that stays in them
    fits: bool | None = None
    has_experts: bool = False
    takes_stages: bool = True
    command: str | None = None  # that serves it on what was found


def check_model(model: str, notes: Notes) -> ModelFacts:
    try:
        model = with_base_model(Settings(model=model), lambda _: None)[0].model
    except InspanError as error:
        notes.fault(Cause(error.cause), error.seen, error.fix)
        return ModelFacts()
    local = _complete_copy(model)
    settings = Settings(model=local or model)
    with _throwaway_hub_cache():
        try:
            if local:
                served = open_model(settings, lambda _: None)
                return _facts(served.spec, _size_here(served.folder))
            path = locate_checkpoint(settings)
            spec = check_without_weights(settings, path)
            notes.unchecked.append(f"The weights of {model}, which are not downloaded yet.")
            blocks = (block for layer in spec.layers for block in layer.blocks) if spec else ()
            if any(isinstance(block, NgramsSpec) for block in blocks):
                return _facts(spec, None)  # only the files say how much of them is its table
            return _facts(spec, _size_on_hub(model, path))
        except InspanError as error:
            notes.fault(Cause(error.cause), error.seen, error.fix)
            if error.cause == Cause.MODEL_UNSUPPORTED or isinstance(error, hub.HubError):
                return ModelFacts()
        with contextlib.suppress(InspanError):  # the fault may lie in a file other than the config
            path = locate_checkpoint(settings)
            return _facts(spec_of_config(settings, path), None)
    return ModelFacts()


def check_fit(
    weights: int | None, gpus: list[int], hosts: list[int], notes: Notes, pinnable: int = 0
) -> bool | None:
    """Against every GPU and what their hosts can pin, or else the hosts that have no card."""
    memories = gpus or hosts
    if not (weights and memories):
        unknown = "the cards' memory" if weights else "the size of its weights"
        notes.unchecked.append(f"Whether the model fits: {unknown} is unknown.")
        return None
    cause, kind = (Cause.GPU_OUT_OF_MEMORY, "GPU") if gpus else (Cause.HOST_OUT_OF_MEMORY, "host")
    taken, total, largest = f"The weights take {size(weights)}", sum(memories), max(memories)
    on_cards = sum(map(usual_room_for_weights, gpus))
    if pinnable and on_cards < weights <= most_weights(on_cards, pinnable):
        seen = f"{taken}, and the GPUs have room for {size(on_cards)}."
        ranks = f" with --tensor-parallel-size {len(gpus)}" * (len(gpus) > 1)
        fix = f"It serves{ranks}, with the rest in host memory. A smaller quantisation is faster."
        notes.advise(cause, seen, fix)
        return True
    if weights >= total:
        beside = f", beside {size(pinnable)} that the host can spare" * bool(pinnable)
        seen = f"{taken}, and there is {size(total)} of {kind} memory in all{beside}."
        notes.fault(cause, seen, "Use a smaller or quantised model.")
    elif weights >= largest:
        seen = f"{taken}, and the largest {kind} has {size(largest)}."
        notes.advise(cause, seen, f"Pass --tensor-parallel-size {weights // largest + 1} or more.")
    return weights < total


def _facts(spec: ModelSpec | None, weights: int | None) -> ModelFacts:
    if spec is None:
        return ModelFacts(weights=weights)
    runs: Runs = "transformers" if spec.family == FALLBACK else "native"
    takes_stages = not (runs == "transformers" or spec.is_encoder or spec.has_images_in_every_layer)
    return ModelFacts(runs, weights, has_experts=spec.has_experts, takes_stages=takes_stages)


def _weight_files(path: Path) -> list[Path]:
    checkpoint = open_checkpoint(path)
    return [checkpoint.folder / name for name in checkpoint.files() if not name.endswith(".json")]


def _size_here(path: Path) -> int:
    tensors = open_checkpoint(path).tensors()
    tables = sum(tensor.size for name, tensor in tensors.items() if stays_on_disk(name))
    return sum(file.stat().st_size for file in _weight_files(path)) - tables


def _size_on_hub(model: str, path: Path) -> int | None:
    snapshot = snapshot_of(model, path)
    return snapshot.size(str(file.relative_to(snapshot.folder)) for file in _weight_files(path))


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
