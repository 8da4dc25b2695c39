"""The parts of a model that flags can replace: tokenizer, chat template and sampling defaults."""

import os
from collections.abc import Callable
from pathlib import Path

import jinja2

from inspan.checkpoint.config import Config, GenerationDefaults, read_generation_defaults
from inspan.checkpoint.files import read_optional_json, read_text
from inspan.checkpoint.locate import locate
from inspan.core.errors import Cause, InspanError
from inspan.core.settings import Settings
from inspan.text.chat_template import ChatTemplate
from inspan.text.tokenizer import TOKENIZER_FILE, has_tokenizer, named_special_tokens

_GENERATION_FILE = "generation_config.json"
_SAMPLING_KEYS = set(GenerationDefaults.__struct_fields__) - {"eos_tokens"}


def tokenizer_folder(settings: Settings, model_folder: Path) -> Path:
    name = settings.tokenizer or settings.model
    if name == settings.model and not settings.tokenizer_revision:
        return model_folder
    if os.path.basename(name) == TOKENIZER_FILE:
        name = os.path.dirname(os.path.abspath(os.path.expanduser(name)))
    try:
        folder = locate(name, settings.tokenizer_revision, settings.download_dir)
    except InspanError as error:
        seen, fix = (
            t.replace("--revision", "--tokenizer-revision") for t in (error.seen, error.fix)
        )
        raise InspanError(error.cause, f"For the tokenizer: {seen}", fix) from None
    if not has_tokenizer(folder):
        raise _bad(f"--tokenizer {name} has no {TOKENIZER_FILE}.", "Name a model that has one.")
    return folder


def chat_template(settings: Settings, folder: Path) -> ChatTemplate | None:
    if not (source := settings.chat_template):
        return ChatTemplate.of_model(folder)
    path = os.path.expanduser(source)
    if os.path.exists(path):
        source = read_text(Path(path))
    elif "{" not in source:
        raise _bad(f"--chat-template {source} does not exist.", "Check the path.")
    if "{{" not in source and "{%" not in source:
        raise _bad("--chat-template has no Jinja in it.", "Give a file like chat_template.jinja.")
    try:
        return ChatTemplate(source, named_special_tokens(folder))
    except jinja2.TemplateSyntaxError as error:
        seen = f"--chat-template is broken at line {error.lineno}: {error.message}"
        raise _bad(seen, "Correct the template.") from None


def generation_defaults(
    settings: Settings, config: Config, notify: Callable[[str], None]
) -> GenerationDefaults:
    """The tokens that end an output are always the model's own."""
    source, overrides = settings.generation_config, settings.override_generation_config or {}
    if source == "auto" and not overrides:
        return read_generation_defaults(config)
    folder = config.path.parent if source == "auto" else Path(os.path.expanduser(source))
    path = folder if folder.suffix == ".json" else folder / _GENERATION_FILE
    if source not in ("auto", "vllm") and not os.path.isfile(path):
        raise _bad(
            f"--generation-config names no file: there is no {path}.",
            f"Use auto, vllm, or a folder with a {_GENERATION_FILE}.",
        )
    if unused := sorted(overrides.keys() - _SAMPLING_KEYS):
        notify(f"As in vLLM, --override-generation-config cannot set {', '.join(unused)}.")
    try:
        read_generation_defaults(config, Config(Path("--override-generation-config"), overrides))
    except InspanError as error:
        raise _bad(error.seen, error.fix) from None
    values = {} if source == "vllm" else read_optional_json(path)
    return read_generation_defaults(config, Config(path, values | overrides))


def _bad(seen: str, fix: str) -> InspanError:
    return InspanError(Cause.BAD_SETTING, seen, fix)
