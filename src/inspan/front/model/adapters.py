"""A model's LoRA adapters by name: finding them, and checking that each fits the model."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
from msgspec.structs import replace

from inspan.checkpoint import peft
from inspan.checkpoint.files import damaged
from inspan.checkpoint.peft import StoredModule
from inspan.checkpoint.tensors import FLOAT_TYPES, StoredTensor
from inspan.core.errors import Cause, InspanError, RequestError, bad_setting
from inspan.core.model.fallback import FALLBACK
from inspan.core.model.lora import Adapter, Factors, LoraSpec, write_adapter
from inspan.core.model.spec import ModelSpec
from inspan.core.settings import DEFAULT_LORA_RANK, DEFAULT_LORAS, MOST_LORA_RANK, Settings
from inspan.families import FAMILIES
from inspan.families.lora_targets import Target, lora_targets
from inspan.text.tokenizer import TOKENIZER_FILE

_OWN = ""  # the name of the adapter that was given in place of a model


class NamedAdapter(NamedTuple):
    source: str
    adapter: Adapter


class _Module(msgspec.Struct, forbid_unknown_fields=True):
    name: Annotated[str, msgspec.Meta(min_length=1)]
    path: Annotated[str, msgspec.Meta(min_length=1)]
    base_model_name: str | None = None


class Adapters:
    """`read` blocks, and is safe in any thread. A request keeps the adapter that it began with."""

    def __init__(self, settings: Settings, model: ModelSpec, own: str | None = None) -> None:
        if model.family == FALLBACK:
            seen = "LoRA needs a built-in family, and this model runs through transformers."
            raise InspanError(Cause.MODEL_UNSUPPORTED, seen, peft.MERGE)
        if model.pooling:
            seen = "LoRA adapters apply only to models that generate text."
            raise InspanError(Cause.MODEL_UNSUPPORTED, seen, peft.MERGE)
        self._settings = settings
        self._arrange = FAMILIES[model.family].arrange
        self._targets = lora_targets(model)
        self._allowed = _allowed_targets(self._targets, settings.lora_target_modules)
        sources = lora_modules(settings) | ({_OWN: own} if own else {})
        stored = {name: self._modules(source) for name, source in sources.items()}
        ranks = [module.a.shape[0] for modules in stored.values() for module in modules]
        parts: list[set[str]] = [set() for _ in model.layers]
        for target in map(self._targets.__getitem__, self._allowed):
            parts[target.layer].update(target.parts)
        is_only_own = own and len(sources) == 1
        self.spec = LoraSpec(
            settings.max_loras or (1 if is_only_own else DEFAULT_LORAS),
            settings.max_lora_rank or min(max([DEFAULT_LORA_RANK, *ranks]), MOST_LORA_RANK),
            tuple(map(frozenset, parts)),
        )
        self.by_name = {
            name: NamedAdapter(sources[name], self._write(modules))
            for name, modules in stored.items()
        }
        self.own = self.by_name.pop(_OWN).adapter if own else None

    def find(self, name: str) -> Adapter:
        if named := self.by_name.get(name):
            return named.adapter
        raise RequestError(f"No adapter is loaded under the name {name!r}.")

    def read(self, source: str) -> NamedAdapter:
        return NamedAdapter(source, self._write(self._modules(source)))

    def _modules(self, source: str) -> list[StoredModule]:
        return peft.read_modules(peft.locate_adapter(source, self._settings.download_dir))

    def _write(self, modules: list[StoredModule]) -> Adapter:
        path = modules[0].a.path
        try:
            fitted = [(module, *one) for module in modules for one in self._fit(module)]
            factors = (
                Factors(
                    *(target.layer, target.parts, b.shape[1], module.scale, FLOAT_TYPES[b.dtype]),
                    *(memoryview(_read(module.a)), memoryview(_read(b))),
                )
                for module, target, b in fitted
            )
            return write_adapter(len(fitted), factors)
        except OSError as error:
            raise InspanError(
                Cause.MODEL_NOT_FOUND,
                f"{path} could not be copied to a temporary file: {error.strerror}.",
                "Make room in $TMPDIR, or unload some adapters.",
            ) from None

    def _fit(self, module: StoredModule) -> list[tuple[Target, StoredTensor]]:
        """The matrices that it changes, each with its rows of B."""
        path, rank = module.a.path, module.a.shape[0]
        rows = self._arranged(module)
        if not rows or not rows.keys() <= self._allowed:
            if not _read(module.b).strip(b"\0"):  # never trained, as a tower's is by text
                return []
            if rows and rows.keys() <= self._targets.keys():
                seen = f"{path} changes {module.name}, which --lora-target-modules leaves out."
                raise bad_setting(seen, "Add it there, or leave the flag out.")
            raise peft.not_applied(path, f"changes {module.name}")
        if rank > self.spec.rank:
            raise bad_setting(
                f"{path} has the rank {rank}, and --max-lora-rank is {self.spec.rank}.",
                f"Start with --max-lora-rank {rank}." if rank <= MOST_LORA_RANK else peft.MERGE,
            )
        for name, b in rows.items():
            if (shape := (b.shape[0], module.a.shape[1])) != (own := self._targets[name].shape):
                problem = f"is for a {module.name} of {list(shape)}, and the model's is {list(own)}"
                raise damaged(path, problem, "Serve the model that the adapter was trained on.")
        return [(self._targets[name], b) for name, b in rows.items()]

    def _arranged(self, module: StoredModule) -> dict[str, StoredTensor]:
        """B has the matrix's rows, so the family can rename and split it as it does the matrix.

        A family may expect it transposed.
        """
        layout = module.b.shape[1:], module.b.steps
        for b in (module.b, module.b.transposed()):
            found = self._arrange({f"{module.name}.weight": b})
            if all((one.shape[1:], one.steps) == layout for one in found.values()):
                return {name.removesuffix(".weight"): tensor for name, tensor in found.items()}
        return {}


def open_adapters(
    settings: Settings, model: ModelSpec, own: str | None, notify: Callable[[str], None]
) -> Adapters | None:
    if own or settings.enable_lora or settings.lora_modules:
        return Adapters(settings, model, own)
    if settings.max_loras or settings.max_lora_rank or settings.lora_target_modules:
        notify("The LoRA flags have no effect without --enable-lora.")
    return None


def with_base_model(
    settings: Settings, notify: Callable[[str], None]
) -> tuple[Settings, str | None]:
    """If the model is an adapter's folder: the settings for its base, and that folder."""
    folder = Path(os.path.expanduser(settings.model))
    if not os.path.exists(folder / peft.CONFIG_FILE) or os.path.exists(folder / "config.json"):
        return settings, None
    config = peft.read_config(folder)
    if not (base := config.base_model_name_or_path):
        raise bad_setting(
            f"{folder} is a LoRA adapter, and does not name its base model.",
            f"Serve the base model, with --lora-modules NAME={settings.model}.",
        )
    notify(f"{settings.model} is a LoRA adapter of {base}.")
    own = replace(settings, model=base, revision=settings.revision or config.revision)
    if not settings.tokenizer and (folder / TOKENIZER_FILE).exists():
        own = replace(own, tokenizer=str(folder))
    return own, str(folder)


def lora_modules(settings: Settings) -> dict[str, str]:
    """Each name's source."""
    sources: dict[str, str] = {}
    for module in _parsed(settings.lora_modules):
        if module.name in sources:
            raise bad_setting(f"--lora-modules has {module.name!r} twice.", "Rename one.")
        sources[module.name] = module.path
    return sources


def _parsed(given: object) -> list[_Module]:
    """A list with mappings in a --config file comes as one piece of JSON."""
    if isinstance(given, list | tuple):
        return [module for one in given for module in _parsed(one)]
    try:
        if isinstance(given, str) and given.lstrip().startswith(("{", "[")):
            return _parsed(msgspec.json.decode(given))
        if isinstance(given, str):
            name, _, path = given.partition("=")
            return [msgspec.convert({"name": name, "path": path}, _Module)]
        return [msgspec.convert(given, _Module)]
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        fix = """Write NAME=FOLDER, or '{"name": "NAME", "path": "FOLDER"}'."""
        raise bad_setting(f"--lora-modules cannot have {given!r}.", fix) from None


def _allowed_targets(targets: dict[str, Target], suffixes: tuple[str, ...]) -> set[str]:
    """vLLM's names for its joined matrices stand for their parts."""
    joined = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
    allowed = set() if suffixes else set(targets)
    for suffix in suffixes:
        endings = tuple(f".{one}" for one in joined.get(suffix, [suffix]))
        if not (own := {name for name in targets if name.partition("[")[0].endswith(endings)}):
            known = sorted({name.partition("[")[0].rpartition(".")[2] for name in targets})
            seen = f"--lora-target-modules has {suffix!r}, which no adapter can change here."
            raise bad_setting(seen, f"Use any of: {', '.join(known)}.")
        allowed |= own
    return allowed


def _read(tensor: StoredTensor) -> bytes:
    with tensor.path.open("rb") as file:
        values = os.pread(file.fileno(), tensor.size, tensor.offset)
    if len(values) < tensor.size:
        raise damaged(tensor.path, "became shorter while it was being read")
    return values
