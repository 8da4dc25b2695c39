"""All that the front knows of a model: everything but its weights."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from inspan.checkpoint.config import Config, GenerationDefaults
from inspan.checkpoint.locate import fetch_weights, locate
from inspan.checkpoint.tensors import find_tensors
from inspan.core.errors import Cause, InspanError, RequestError
from inspan.core.settings import Settings
from inspan.core.spec import ModelSpec
from inspan.families import read_spec
from inspan.front import overrides
from inspan.text.chat_template import ChatTemplate
from inspan.text.conversation import plain_messages
from inspan.text.habits import Habits
from inspan.text.tokenizer import TOKENIZER_FILE, Tokenizer, has_tokenizer
from inspan.text.tools import Tool

_MOST_SHRINKING = 4  # normalising can join a few characters into one


@dataclass(frozen=True)
class ServedModel:
    folder: Path
    spec: ModelSpec
    defaults: GenerationDefaults
    tokenizer: Tokenizer | None
    chat_template: ChatTemplate | None

    def require_tokenizer(self, param: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(
                f"`{param}` needs a tokenizer, and the model was loaded without one. "
                "Use token ids.",
                param,
            )
        return self.tokenizer

    def encode(self, text: str, max_length: int, add_special_tokens: bool = True) -> list[int]:
        tokenizer = self.require_tokenizer("prompt")
        # Tokenising takes a hundred bytes a character, so a hopeless prompt is refused first.
        least_characters = max_length * _MOST_SHRINKING
        if len(text) > least_characters and len(text) > least_characters * tokenizer.longest_token:
            raise RequestError(
                f"This model's maximum context length is {max_length} tokens, "
                f"and the prompt has {len(text):,} characters. Shorten it.",
                "prompt",
            )
        return tokenizer.encode(text, add_special_tokens)

    @functools.cached_property
    def habits(self) -> Habits:
        self.require_tokenizer("messages")
        if self.chat_template is None:
            raise RequestError(
                "The model has no chat template. Send a plain prompt as a completion, "
                "or start the server with --chat-template.",
                "messages",
            )
        return Habits(self.chat_template)

    def render_chat(
        self,
        messages: object,
        add_generation_prompt: bool,
        variables: Mapping[str, Any],
        tools: Sequence[Tool] = (),
        continue_final_message: bool = False,
    ) -> str:
        template = self.habits.template
        fitted = self.habits.fit_messages(plain_messages(messages))
        if tools:
            variables = {**variables, "tools": self.habits.fit_tools(tools)}
        if not continue_final_message:
            return template.render(fitted, add_generation_prompt, variables)
        if add_generation_prompt:
            raise RequestError(
                "`continue_final_message` needs `add_generation_prompt` to be false.",
                "continue_final_message",
            )
        return template.render_unfinished(fitted, variables)


def open_model(settings: Settings, notify: Callable[[str], None]) -> ServedModel:
    """Whatever can be refused is refused before the weights are downloaded."""
    folder = locate(settings.model, settings.revision, settings.download_dir)
    config = Config.of_model(folder)
    spec = read_spec(config)
    if settings.max_model_len and settings.max_model_len > spec.max_length:
        raise InspanError(
            Cause.BAD_SETTING,
            f"--max-model-len is {settings.max_model_len}, "
            f"but the model was made for at most {spec.max_length} tokens.",
            f"Lower --max-model-len to {spec.max_length}, or leave it out.",
        )
    if settings.pipeline_parallel_size > len(spec.layers):
        raise InspanError(
            Cause.BAD_SETTING,
            f"--pipeline-parallel-size is {settings.pipeline_parallel_size}, "
            f"and the model has {len(spec.layers)} layers.",
            "Give each stage at least one layer.",
        )
    if config.has("vision_config"):
        notify("Serving this model's text part only: images are not served.")
    defaults = overrides.generation_defaults(settings, config, notify)
    tokenizer = chat_template = None
    if not settings.skip_tokenizer_init:
        own = overrides.tokenizer_folder(settings, folder)
        if has_tokenizer(own):
            tokenizer, chat_template = Tokenizer(own), overrides.chat_template(settings, own)
        else:
            notify(f"{folder} has no {TOKENIZER_FILE}, so prompts and outputs are token ids only.")
    if settings.load_format != "dummy":
        fetch_weights(settings.model, folder, settings.download_dir)
        find_tensors(folder)
    return ServedModel(folder, spec, defaults, tokenizer, chat_template)
