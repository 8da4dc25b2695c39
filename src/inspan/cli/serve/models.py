"""Which models a command line names, and which flags each of them gets."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from inspan.cli.serve.flags import FLAGS
from inspan.core.errors import bad_setting
from inspan.core.settings import Settings
from inspan.server.options import ServerOptions

Flags = dict[str, Any]
_NAMES = "served_model_name"
_SHARE = "gpu_memory_utilization"  # outside `models` it is for all of them together


def is_for_one_model(name: str) -> bool:
    """Or it is the whole server's. Those that Inspan does not honour are sorted later."""
    if name in Settings.__struct_fields__:
        return name != "request_limits"
    return name == _NAMES or name not in FLAGS or FLAGS[name].section in ("Chat", "Speculation")


def with_models(named: list[str], typed: Flags, filed: Flags) -> Flags:
    """The command line wins over a model's entry in the file, and that over the rest of the file.

    Models that the command line names are the only ones, and keep the flags of their entries.
    """
    if "models" in filed and "model" in filed:
        raise bad_setting("--config has both `model` and `models`.", "Move it into the list.")
    common = {name: value for name, value in filed.items() if name not in ("model", "models")}
    entries = filed.get("models", [{"model": filed["model"]}] if "model" in filed else [])
    if named:
        entries = [one for name in named for one in _entries_of(name, entries)]
    if not entries:
        raise bad_setting("No model is named.", "Put it first: `inspan serve MODEL [flags]`.")
    if len(entries) == 1:
        return common | entries[0] | typed
    common |= typed
    overruled = typed.keys() - {_SHARE}
    models = [{k: v for k, v in entry.items() if k not in overruled} for entry in entries]
    common["models"] = _with_names(models, common.pop(_NAMES, []))
    return common


def require_distinct_names(models: Sequence[tuple[Settings, ServerOptions]]) -> None:
    from inspan.front.model.adapters import lora_modules  # only now, to keep the start quick

    names = [
        name
        for settings, own in models
        for name in {*own.model_names, *["*"] * own.takes_any_name, *lora_modules(settings)}
    ]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise bad_setting(
            f"Two models are called {repeated[0]!r}.",
            "Give each its own --served-model-name, and give --lora-modules to only one.",
        )


def _entries_of(model: str, entries: list[Flags]) -> list[Flags]:
    return [entry for entry in entries if entry["model"] == model] or [{"model": model}]


def _with_names(models: list[Flags], names: list[str]) -> list[Flags]:
    """Names outside `models` go to the models in order, and `*` to the first."""
    proper = [name for name in names if name != "*"]
    if proper and len(proper) != len(models):
        raise bad_setting(
            f"There are {len(models)} models, and --served-model-name has {len(proper)} names.",
            "Give one for each, in their order, or name each in the `models` of --config.",
        )
    for model, name in zip(models, proper, strict=False):
        model.setdefault(_NAMES, [name])
    if "*" in names:
        models[0][_NAMES] = [*models[0].get(_NAMES, []), "*"]
    return models
