"""Typed access to config.json and generation_config.json."""

import copy
import sys
from pathlib import Path
from typing import Annotated, Any

import msgspec

from inspan.checkpoint.config_changes import with_changes
from inspan.checkpoint.files import damaged, read_json, read_optional_json

GENERATION_FILE = "generation_config.json"
QUANTISER_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
Size = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=sys.float_info.max)]
_REQUIRED: Any = object()


class Config:
    """A JSON object whose wrong or missing values become errors that name the file and the key."""

    def __init__(self, path: Path, values: dict[str, Any], asked: set[str] | None = None) -> None:
        self.path = path
        self._values = values
        self._asked = set() if asked is None else asked  # shared with the configs made from it

    @classmethod
    def of_model(cls, folder: Path) -> "Config":
        """Some quantisers leave config.json as it was, and describe their work in another file."""
        values = read_json(folder / "config.json")
        for name, method in QUANTISER_FILES.items():
            if not values.get("quantization_config") and (folder / name).exists():
                values["quantization_config"] = {"quant_method": method} | read_json(folder / name)
        return cls(folder / "config.json", values)

    @classmethod
    def of_generation(cls, folder: Path) -> "Config":
        return cls.if_present(folder / GENERATION_FILE)

    @classmethod
    def if_present(cls, path: Path) -> "Config":
        return cls(path, read_optional_json(path))

    def get(self, key: str, value_type: Any, default: Any = _REQUIRED) -> Any:
        """A null counts as absent."""
        self._asked.add(key)
        value = self._values.get(key)
        if value is None:
            if default is _REQUIRED:
                raise damaged(self.path, f"has no {key!r}", "Add it, or download the file again.")
            return default
        try:
            return msgspec.convert(value, value_type)
        except msgspec.ValidationError as error:
            raise damaged(self.path, f"has a bad {key!r}: {error}", "Correct the value.") from None

    def has(self, key: str) -> bool:
        return self.get(key, Any, None) is not None

    def as_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self._values)

    def unread(self) -> list[str]:
        """The keys that turn something on, and that nothing has asked for."""
        return [key for key, value in self._values.items() if value and key not in self._asked]

    def overridden(self, changes: dict[str, Any]) -> "Config":
        if not changes:
            return self
        return Config(Path(f"{self.path} with --hf-overrides"), with_changes(self._values, changes))

    def with_defaults(self, **defaults: Any) -> "Config":
        """These fill only what the file leaves out: a null there turns a default off."""
        return Config(self.path, defaults | self._values, self._asked)

    def changed(self, /, **values: Any) -> "Config":
        return Config(self.path, self._values | values, self._asked)

    def section(self, key: str) -> "Config | None":
        values = self.get(key, dict, None)
        return Config(self.path, values, self._asked) if values else None


class GenerationDefaults(msgspec.Struct, frozen=True):
    """What a request gets for the sampling settings that it leaves out."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    max_new_tokens: int | None = None
    eos_tokens: frozenset[int] = frozenset()


def read_generation_defaults(
    model_config: Config, config: Config, sampling: Config | None = None
) -> GenerationDefaults:
    """`config` is the generation config. `sampling` takes its place, except for its end tokens."""
    eos_tokens: set[int] = set()
    for source in (model_config, model_config.section("text_config") or model_config, config):
        eos = source.get("eos_token_id", int | list[int], [])
        eos_tokens.update([eos] if isinstance(eos, int) else eos)
    config = sampling or config
    share = Annotated[float, msgspec.Meta(ge=0, le=1)]
    return GenerationDefaults(
        temperature=config.get("temperature", Annotated[float, msgspec.Meta(ge=0)], 1.0),
        top_k=config.get("top_k", int, 0),
        top_p=config.get("top_p", share, 1.0),
        min_p=config.get("min_p", share, 0.0),
        repetition_penalty=config.get("repetition_penalty", Positive, 1.0),
        max_new_tokens=config.get("max_new_tokens", Size, None),
        eos_tokens=frozenset(eos_tokens),
    )
