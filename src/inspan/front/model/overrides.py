"""The parts of a model that flags can replace: config, tokenizer, template and sampling."""

import os
from collections.abc import Callable
from pathlib import Path

import jinja2

from inspan.checkpoint.config import (
    GENERATION_FILE,
    Config,
    GenerationDefaults,
    read_generation_defaults,
)
from inspan.checkpoint.files import read_text
from inspan.checkpoint.gguf import GgufCheckpoint
from inspan.checkpoint.layouts import Checkpoint
from inspan.checkpoint.locate import Notify, locate
from inspan.checkpoint.mistral import PARAMS_FILE
from inspan.core.errors import InspanError, RequestError, bad_setting
from inspan.core.settings import Settings
from inspan.families import FAMILIES
from inspan.text import mistral_chat
from inspan.text.chat_template import ChatTemplate
from inspan.text.tekken import TEKKEN_FILE
from inspan.text.tokenizer import TOKENIZER_FILE, Tokenizer, has_tokenizer

_SAMPLING_KEYS = set(GenerationDefaults.__struct_fields__) - {"eos_tokens"}


def model_config(settings: Settings, checkpoint: Checkpoint, notify: Notify) -> Config:
    if not (name := settings.hf_config_path):
        return checkpoint.config()
    given = Config.of_model(_locate_part("config", name, None, settings, notify))
    if not isinstance(checkpoint, GgufCheckpoint):
        return given
    own = checkpoint.text_config()
    # A GGUF file holds the text model alone, and knows best how its weights are stored.
    text = given.section("text_config") or given
    if text.get("model_type", str, "") not in FAMILIES:  # as Qwen3-VL's, which is never alone
        text = text.changed(model_type=own.get("model_type", str))
    return text.changed(
        architectures=None,
        quantization_config=None,
        dtype=own.get("dtype", str),
        vocab_size=own.get("vocab_size", int),  # the converter drops rows that pad Gemma's
        tie_word_embeddings=own.get("tie_word_embeddings", bool),
        eos_token_id=own.get("eos_token_id", list[int]),
    )


def tokenizer_path(settings: Settings, model_path: Path, notify: Notify) -> Path | None:
    """What `Tokenizer` takes, unless the model has no tokenizer and none was asked for."""
    name, mode = settings.tokenizer or settings.model, settings.tokenizer_mode
    is_own = name == settings.model and not settings.tokenizer_revision
    path = model_path
    if not is_own:
        path = _locate_part("tokenizer", name, settings.tokenizer_revision, settings, notify)
    usual = path.parent if path.name == PARAMS_FILE else path
    tekken, file = usual / TEKKEN_FILE, os.path.basename(name)
    # In Mistral's own repositories tokenizer.json may split words wrongly and know no tools.
    is_native = file == TEKKEN_FILE or (file != TOKENIZER_FILE and (usual / PARAMS_FILE).exists())
    either = [tekken, usual] if is_native else [usual, tekken]
    found = next(
        filter(has_tokenizer, {"hf": [usual], "mistral": [tekken]}.get(mode, either)), None
    )
    if not found and mode == "mistral":
        fix = "Leave it out, or give --tokenizer a model that has one."
        raise bad_setting(f"--tokenizer-mode is mistral, and {name} has no {TEKKEN_FILE}.", fix)
    if not found and not is_own:
        raise bad_setting(
            f"--tokenizer {name} has no {TOKENIZER_FILE}.", "Name a model that has one."
        )
    return found


def _locate_part(
    part: str, name: str, revision: str | None, settings: Settings, notify: Notify
) -> Path:
    if os.path.basename(name) in (TOKENIZER_FILE, TEKKEN_FILE, "config.json"):
        name = os.path.dirname(os.path.abspath(os.path.expanduser(name)))
    try:
        return locate(name, revision, settings.download_dir, notify)
    except InspanError as error:
        seen, fix = (t.replace("--revision", f"--{part}-revision") for t in (error.seen, error.fix))
        raise InspanError(error.cause, f"For the {part}: {seen}", fix) from None


def chat_template(
    settings: Settings, tokenizer: Tokenizer, notify: Callable[[str], None]
) -> ChatTemplate | None:
    if not (source := settings.chat_template):
        return _own_template(tokenizer)
    path = os.path.expanduser(source)
    if os.path.exists(path):
        source = read_text(Path(path))
    elif "{" not in source:
        raise bad_setting(f"--chat-template {source} does not exist.", "Check the path.")
    if "{{" not in source and "{%" not in source:
        raise bad_setting(
            "--chat-template has no Jinja in it.", "Give a file like chat_template.jinja."
        )
    try:
        template = ChatTemplate(source, tokenizer.named_tokens)
    except jinja2.TemplateSyntaxError as error:
        seen = f"--chat-template is broken at line {error.lineno}: {error.message}"
        raise bad_setting(seen, "Correct the template.") from None
    if _shows_stray_spaces(template, tokenizer):
        notify(
            "--chat-template has spaces at the ends of lines, or blank lines at its end, "
            "and they become part of every prompt. Remove them unless they are meant."
        )
    return template


def _shows_stray_spaces(template: ChatTemplate, tokenizer: Tokenizer) -> bool:
    tidy = "\n".join(line.rstrip() for line in template.source.rstrip().split("\n"))
    chat = [{"role": "user", "content": "Hello"}]
    try:
        expected = ChatTemplate(tidy, tokenizer.named_tokens).render(chat, True, {})
        return template.render(chat, True, {}) != expected
    except RequestError:
        return False


def _own_template(tokenizer: Tokenizer) -> ChatTemplate | None:
    source = tokenizer.own_templates.get("default", "")
    if source in mistral_chat.VERSIONS:
        return mistral_chat.MistralTemplate(mistral_chat.VERSIONS[source], tokenizer)
    path, named = tokenizer.path, tokenizer.named_tokens
    if "{" in source:  # and not just the name of a format that is not known here
        return ChatTemplate.of_file(path, tokenizer.own_templates, named)
    folder = path.parent if path.name == TEKKEN_FILE else path
    return ChatTemplate.of_model(folder, named) if folder.is_dir() else None


def generation_defaults(
    settings: Settings, config: Config, own: Config, notify: Callable[[str], None]
) -> GenerationDefaults:
    """The tokens that end an output are always those of `config` and `own`, the model's."""
    source, overrides = settings.generation_config, settings.override_generation_config or {}
    chosen = own if source == "auto" else _given_generation_config(source)
    if unused := sorted(overrides.keys() - _SAMPLING_KEYS):
        notify(f"As in vLLM, --override-generation-config cannot set {', '.join(unused)}.")
    flag = Config(Path("--override-generation-config"), overrides)
    try:
        read_generation_defaults(flag, flag)
    except InspanError as error:
        raise bad_setting(error.seen, error.fix) from None
    return read_generation_defaults(config, own, chosen.changed(**overrides))


def _given_generation_config(source: str) -> Config:
    folder = Path(os.path.expanduser(source))
    path = folder if folder.suffix == ".json" else folder / GENERATION_FILE
    if source == "vllm":
        return Config(path, {})
    if not os.path.isfile(path):
        raise bad_setting(
            f"--generation-config names no file: there is no {path}.",
            f"Use auto, vllm, or a folder with a {GENERATION_FILE}.",
        )
    return Config.if_present(path)
