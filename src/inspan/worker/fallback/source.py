"""Finding a model's class, in transformers or in the model's own files."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto import modeling_auto

from inspan.checkpoint.config import Config
from inspan.core.errors import InspanError
from inspan.core.model.fallback import refusal
from inspan.core.settings import Settings

_DECODERS = (
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
_AUTO_CLASS = "AutoModelForCausalLM"


@contextlib.contextmanager
def refusing_failures(doing: str) -> Iterator[None]:
    """Another's code may raise anything."""
    try:
        yield
    except (InspanError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:300].rstrip(".")
        fix = "Check config.json, upgrade transformers, or use a model of a built-in family."
        raise refusal(f"{doing} raised {type(error).__name__}: {reason}", fix) from error


class Source:
    """transformers' own class is preferred, since remote code is seldom kept up with it."""

    def __init__(self, folder: str, settings: Settings) -> None:
        transformers.logging.set_verbosity(logging.ERROR)
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        self._folder = folder
        self.stored = stored = Config.of_model(Path(folder)).overridden(settings.hf_overrides)
        built_in = _built_in_class(stored)
        remote = stored.get("auto_map", dict, {}).get(_AUTO_CLASS)
        if not (built_in or remote):
            name, *_ = stored.get("architectures", list[str], []) or [stored.get("model_type", str)]
            raise refusal(
                f"version {transformers.__version__} has no causal language model called {name}",
                "If it is one, upgrade transformers.",
            )
        if not (built_in or settings.trust_remote_code):
            fix = "Read that code, and pass --trust-remote-code if you trust it."
            raise refusal(f"it needs code from its own repository ({remote})", fix)
        with refusing_failures("reading its config and code"):
            self.config: Any = transformers.AutoConfig.from_pretrained(
                folder, trust_remote_code=not built_in
            )
            if settings.hf_overrides:  # built anew, since a config works values out from others
                kind = (
                    transformers.CONFIG_MAPPING[stored.get("model_type", str)]
                    if built_in
                    else type(self.config)
                )
                self.config = kind.from_dict(stored.as_dict(), name_or_path=folder)
            self._model_class: Any = (
                getattr(transformers, built_in)
                if built_in
                else get_class_from_dynamic_module(remote, folder)
            )
        if getattr(self._model_class, "config_class", None) is type(self.config.get_text_config()):
            self.config = self.config.get_text_config()

    def build(self, dtype: torch.dtype, torch_device: torch.device) -> Any:
        """With random weights."""
        with refusing_failures("building it"), torch_device:
            model = self._model_class._from_config(
                self.config, dtype=dtype, attn_implementation="eager"
            )
        return model.eval()

    def load(self, dtype: torch.dtype) -> tuple[Any, dict[str, Any]]:
        """On the host, with transformers' report of the tensors that did not fit."""
        with refusing_failures("loading its weights"):
            model, report = self._model_class.from_pretrained(
                self._folder,
                config=self.config,
                dtype=dtype,
                attn_implementation="eager",
                trust_remote_code=False,  # the class is chosen, and no other code is wanted
                ignore_mismatched_sizes=True,  # so that the report names them
                output_loading_info=True,
            )
        return model, report


def _built_in_class(stored: Config) -> str | None:
    model_type, named = stored.get("model_type", str), stored.get("architectures", list[str], [])
    known = (classes[model_type] for classes in _DECODERS if model_type in classes)
    return next((name for name in known if not named or name in named), None)
