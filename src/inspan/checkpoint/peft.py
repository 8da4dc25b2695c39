"""A LoRA adapter as the PEFT library saves it, and the refusal of all that is not plain LoRA."""

import math
import os
import re
import reprlib
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import re2

from inspan.checkpoint import hub
from inspan.checkpoint.files import damaged, read_json
from inspan.checkpoint.locate import current_snapshot, is_hub_name
from inspan.checkpoint.tensors import FLOAT_TYPES, StoredTensor
from inspan.checkpoint.weight_files import read_header
from inspan.core.abandon import stop_if_abandoned
from inspan.core.errors import Cause, InspanError

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
_PICKLED_FILE = "adapter_model.bin"
MERGE = "Merge the adapter into the model with PEFT's merge_and_unload, and serve that."
_FACTOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<which>[AB])\.weight")
_LOOKS_AROUND = re.compile(r"\(\?<?[=!]")  # which RE2 cannot
_Rank = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
_Alpha = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]
_Matcher = Callable[[str], object]
# These matter only to training, or only beside an option that is refused.
_WITHOUT_EFFECT = {
    *("auto_mapping", "peft_version", "inference_mode", "runtime_config", "lora_dropout"),
    *("fan_in_fan_out", "megatron_core", "qalora_group_size", "ensure_weight_tying"),
    *("eva_config", "corda_config", "loftq_config", "lora_ga_config", "astra_config"),
    "layers_pattern",
}
# Any other option must be off. The other ways to initialise change the base model's weights.
_ALLOWED: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "mica", "nora"),
}


class PeftConfig(msgspec.Struct, frozen=True):
    """The options that are applied, with PEFT's defaults."""

    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: _Rank = 8
    lora_alpha: _Alpha = 8
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, _Alpha] | None = None
    target_modules: str | list[str] | None = None
    exclude_modules: str | list[str] | None = None
    layers_to_transform: int | list[int] | None = None


class StoredModule(NamedTuple):
    name: str
    scale: float
    a: StoredTensor  # [rank, inputs]
    b: StoredTensor  # [outputs, rank]


def locate_adapter(source: str, cache: str | None) -> Path:
    """A folder, or a repository on the hub, which is downloaded."""
    if os.path.isdir(path := os.path.expanduser(source)):
        return Path(path)
    if not is_hub_name(source) or os.path.exists(path):
        fix = f"Give the folder that holds {CONFIG_FILE}, or a name on the hub."
        raise InspanError(Cause.MODEL_NOT_FOUND, f"There is no folder {source!r}.", fix)
    try:
        snapshot = current_snapshot(source, None, cache)
        snapshot.fetch([CONFIG_FILE, WEIGHTS_FILE])
    except hub.HubError:
        for snapshot in hub.cached_snapshots(source, None, cache):
            if (snapshot.folder / WEIGHTS_FILE).exists():
                return snapshot.folder
        raise
    return snapshot.folder


def read_config(folder: Path) -> PeftConfig:
    path = folder / CONFIG_FILE
    options = read_json(path)
    known = {*_WITHOUT_EFFECT, *PeftConfig.__struct_fields__}
    if refused := [
        f"{name} = {reprlib.repr(value)}"
        for name, value in options.items()
        if value and name not in known and value not in _ALLOWED.get(name, ())
    ]:
        raise not_applied(path, f"has {' and '.join(refused)}")
    try:
        return msgspec.convert(options, PeftConfig)
    except msgspec.ValidationError as error:
        raise damaged(path, f"is not as PEFT writes it: {error}") from None


def read_modules(folder: Path) -> list[StoredModule]:
    config, path = read_config(folder), folder / WEIGHTS_FILE
    if not path.exists():
        raise InspanError(
            Cause.MODEL_NOT_FOUND,
            f"{folder} has no {WEIGHTS_FILE}.",
            f"An {_PICKLED_FILE} becomes one if PEFT loads it and calls save_pretrained.",
        )
    pairs: dict[str, dict[str, StoredTensor]] = {}
    for name, tensor in read_header(path).items():
        if not (match := _FACTOR.fullmatch(name)):
            raise not_applied(path, f"holds {name}")
        pairs.setdefault(match["module"], {})[match["which"]] = tensor
    if not pairs:
        raise damaged(path, "holds no tensor", "Save the adapter again.")
    try:
        rules = _Rules(config)
    except (re2.error, UnicodeError) as error:
        raise damaged(folder / CONFIG_FILE, f"has a bad pattern: {error}", MERGE) from None
    return [_module(rules, path, name, pair) for name, pair in sorted(pairs.items())]


def not_applied(path: Path, problem: str) -> InspanError:
    seen = f"{path} {problem}, which Inspan does not apply."
    return InspanError(Cause.MODEL_UNSUPPORTED, seen, MERGE)


class _Rules:
    """What the config says of each module. A client may have written its patterns, so RE2 runs
    them, whose time is linear.
    """

    def __init__(self, config: PeftConfig) -> None:
        self._config = config
        self._ranks, self._alphas = (
            [(_matcher(rf"(?:.*\.)?(?:{key})"), value) for key, value in (values or {}).items()]
            for values in (config.rank_pattern, config.alpha_pattern)
        )
        self._is_target = _among(config.target_modules)
        self._is_excluded = _among(config.exclude_modules)

    def rank_and_scale(self, name: str) -> tuple[int, float]:
        """The first pattern that matches the end of the name wins."""
        config = self._config
        rank = next((value for matches, value in self._ranks if matches(name)), config.r)
        alpha = next((value for matches, value in self._alphas if matches(name)), config.lora_alpha)
        return int(rank), alpha / (math.sqrt(rank) if config.use_rslora else rank)

    def left_out_by(self, name: str) -> str:
        """The option for which PEFT would not load a module that the file has, if any."""
        if self._is_target and not self._is_target(name):
            return "target_modules"
        if self._is_excluded and self._is_excluded(name):
            return "exclude_modules"
        targets, layers = self._config.target_modules, self._config.layers_to_transform
        layers = [layers] if isinstance(layers, int) else layers
        is_named_in_full = isinstance(targets, list) and name in targets
        if layers and not is_named_in_full and not any(f".{index}." in name for index in layers):
            return "layers_to_transform"
        return ""


def _module(rules: _Rules, path: Path, name: str, pair: dict[str, StoredTensor]) -> StoredModule:
    stop_if_abandoned()
    fix = f"Check that {CONFIG_FILE} and the weights are of the same adapter."
    if len(pair) < 2:
        raise damaged(path, f"has only one of lora_A and lora_B for {name}", fix)
    if option := rules.left_out_by(name):
        raise damaged(path, f"holds {name}, which {option} leaves out", fix)
    a, b, (rank, scale) = pair["A"], pair["B"], rules.rank_and_scale(name)
    if len(a.shape) != 2 or a.dtype != b.dtype or a.dtype not in FLOAT_TYPES:
        raise not_applied(path, f"holds {name} as {a.dtype} {list(a.shape)} and {b.dtype}")
    if a.shape[0] != rank or b.shape[1:] != (rank,):
        problem = f"holds {name} as {list(a.shape)} and {list(b.shape)}, and its rank is {rank}"
        raise damaged(path, problem, fix)
    return StoredModule(name, scale, a, b)


def _among(modules: str | list[str] | None) -> _Matcher | None:
    """None leaves the choice to the file, which holds just the modules that PEFT chose."""
    if not modules or modules == "all-linear":
        return None
    if isinstance(modules, list):
        endings = tuple(f".{module}" for module in modules)
        return lambda name: f".{name}".endswith(endings)
    return None if _LOOKS_AROUND.search(modules) else _matcher(modules)


def _matcher(pattern: str) -> _Matcher:
    options = re2.Options()
    options.log_errors = False
    matches: _Matcher = re2.compile(pattern, options).fullmatch
    return matches
