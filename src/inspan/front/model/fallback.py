"""Choosing between a built-in family and transformers, which this process never imports."""

import importlib.metadata
from collections.abc import Callable
from pathlib import Path

from inspan.checkpoint.config import Config
from inspan.checkpoint.locate import is_from_hub, snapshot_of
from inspan.checkpoint.quantisation import is_quantised
from inspan.core.deadline import Deadline
from inspan.core.errors import Cause, Fault, InspanError
from inspan.core.ipc.channel import ChannelClosed
from inspan.core.ipc.process import Child
from inspan.core.model.fallback import Measured, Survey, refusal
from inspan.core.model.spec import ModelSpec
from inspan.core.settings import Settings
from inspan.families import read_spec
from inspan.families.drafters import ASSISTANTS
from inspan.families.foreign_keys import refuse_foreign_keys, unread_keys, within_first_chunk

_SURVEY_SECONDS = 300.0  # to import torch and transformers from a cold network disk
_LEAST_VERSION = 5
_LEAVE_OUT = "Leave it out, or use a model of a built-in family."


def choose_spec(
    settings: Settings, path: Path, config: Config, notify: Callable[[str], None]
) -> ModelSpec:
    if config.get("model_type", str, "") in ASSISTANTS:
        seen = f"{settings.model} is a drafter, and makes no text alone."
        raise InspanError(Cause.MODEL_UNSUPPORTED, seen, "Serve its model, with --spec-model.")
    refuse_foreign_keys(config)
    return within_first_chunk(config, _find_spec(settings, path, config, notify), notify)


def _find_spec(
    settings: Settings, path: Path, config: Config, notify: Callable[[str], None]
) -> ModelSpec:
    why = "--model-impl is transformers."
    if settings.model_impl != "transformers":
        try:
            spec = read_spec(config)
        except InspanError as error:
            if error.cause != Cause.MODEL_UNSUPPORTED or settings.model_impl == "vllm":
                raise
            why = error.seen.replace("Inspan does", "Inspan's own code does")
        else:
            if settings.trust_remote_code:
                notify("--trust-remote-code is not needed. A built-in family runs no remote code.")
            if path.is_dir() and (unread := unread_keys(config)):
                notify(f"Like transformers, Inspan ignores the config's {', '.join(unread)}.")
            has_tower = config.has("vision_config") or config.has("audio_config")
            if has_tower and settings.max_images and not spec.vision:
                notify("Only text is served: Inspan does not run this model's towers.")
            return spec
    try:
        _check_settings(settings, path, config)
        _require_transformers()
        if settings.trust_remote_code and config.has("auto_map") and is_from_hub(settings.model):
            snapshot = snapshot_of(settings.model, path)
            snapshot.fetch(name for name in snapshot.names() if name.endswith(".py"))
        found = _survey(settings, path)
    except InspanError as error:
        raise InspanError(error.cause, f"{why} {error.seen}", error.fix) from None
    notify(
        f"{why} The model runs through transformers on Inspan's attention and cache, "
        "without graphs, and so more slowly than a built-in family."
    )
    for note in found.notes:
        notify(note)
    return found.spec


def _check_settings(settings: Settings, path: Path, config: Config) -> None:
    if not path.is_dir():
        raise refusal("it is a GGUF file or in Mistral's format", "Use its Hugging Face layout.")
    if is_quantised(config):
        raise refusal("the checkpoint is quantised", "Use the model's 16-bit checkpoint.")
    if settings.replica_size > 1:
        flag = "tensor" if settings.tensor_parallel_size > 1 else "pipeline"
        fix = "Run it on one GPU. --data-parallel-size puts a copy on each of several."
        raise refusal(f"--{flag}-parallel-size needs a built-in family", fix)
    if settings.quantization:
        raise refusal("--quantization needs a built-in family", _LEAVE_OUT)
    if settings.hf_config_path:
        raise refusal("--hf-config-path needs a built-in family", _LEAVE_OUT)
    if config.has("vision_config"):
        fix = "Pass --language-model-only to serve its text alone."
        raise refusal("images need a built-in family", fix)


def _require_transformers() -> None:
    fix = "Install the extra `inspan[transformers]`: `pip install '.[transformers]'` in a clone."
    try:
        version = importlib.metadata.version("transformers")
    except importlib.metadata.PackageNotFoundError:
        raise refusal("that package is not installed", fix) from None
    if int(version.partition(".")[0]) < _LEAST_VERSION:
        raise refusal(f"version {version} is installed, and {_LEAST_VERSION} is needed", fix)


def _survey(settings: Settings, folder: Path) -> Measured:
    child: Child[Measured] = Child("inspan.worker.fallback", Measured | Fault)
    deadline = Deadline("transformers to read the model's config and code", _SURVEY_SECONDS)
    fix = "Check that `python -c 'import torch, transformers'` works."
    try:
        return child.ask(Survey(settings, str(folder)), deadline)
    except TimeoutError:
        raise InspanError(Cause.WORKER_STALLED, f"Inspan {deadline}.", fix) from None
    except ChannelClosed:
        seen = f"The process that reads it with transformers {child.stop(grace_seconds=1)}."
        raise InspanError(Cause.WORKER_DIED, seen, fix) from None
    finally:
        child.stop(grace_seconds=0)
