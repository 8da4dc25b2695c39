"""Rendering a conversation with the model's Jinja template, in a sandbox."""

import itertools
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from inspan.checkpoint.config import Config
from inspan.checkpoint.files import damaged, read_text
from inspan.core.abandon import stop_if_abandoned
from inspan.core.errors import RequestError
from inspan.text.content import Content, Part, as_parts, joined

TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
_CUT = "END_OF_THE_UNFINISHED_MESSAGE"
_MOST_SECONDS = 10.0  # of CPU: some templates read all later messages for each one
_PIECES_BETWEEN_CHECKS = 32


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _environment() -> jinja2.Environment:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


class ChatTemplate:
    for_tools: "ChatTemplate | None" = None  # some models have another for chats with tools

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._template = _environment().from_string(source)
        self._special_tokens = special_tokens

    @classmethod
    def of_model(cls, folder: Path, special_tokens: Mapping[str, str]) -> "ChatTemplate | None":
        files = {"default": folder / "chat_template.jinja", "tool_use": folder / TOOL_TEMPLATE_FILE}
        if sources := {name: read_text(path) for name, path in files.items() if path.exists()}:
            return cls.of_file(files[next(iter(sources))], sources, special_tokens)
        path = folder / "chat_template.json"  # a vision model's, which knows images
        path = path if path.exists() else folder / "tokenizer_config.json"
        return cls.of_file(path, _configured_sources(Config.if_present(path)), special_tokens)

    @classmethod
    def of_file(
        cls, path: Path, sources: Mapping[str, str], special_tokens: Mapping[str, str]
    ) -> "ChatTemplate | None":
        """`sources` go by transformers' names, of which it picks these two unasked."""
        plain, for_tools = sources.get("default", ""), sources.get("tool_use", "")
        try:
            template = cls(plain or for_tools, special_tokens)
            template.for_tools = cls(for_tools, special_tokens) if plain and for_tools else None
        except jinja2.TemplateSyntaxError as error:
            problem = f"has a broken chat template (its line {error.lineno}: {error.message})"
            raise damaged(path, problem, "Download it again, or pass --chat-template.") from None
        return template if template.source else None

    def join_texts(self, parts: list[Part]) -> Content:
        return joined([parts])

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        add_generation_prompt: bool,
        variables: Mapping[str, Any],
    ) -> str:
        context = {
            **self._special_tokens,
            "tools": None,
            "documents": None,
            **variables,
            "messages": messages,
            "add_generation_prompt": add_generation_prompt,
        }
        try:
            return "".join(_in_time(self._template.generate(context)))
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(
                f"The model's chat template refused these messages: {error}", "messages"
            ) from None

    def render_unfinished(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
    ) -> str:
        """The prompt up to the end of the final message's text, for the model to go on with."""
        *earlier, final = messages
        content = joined([final["content"], f"{_CUT} "], gap="")
        is_text = isinstance(final["content"], str)
        marked = {**final, "content": content if is_text else as_parts(content)}
        text, cut, rest = self.render([*earlier, marked], False, variables).rpartition(_CUT)
        if not cut:
            raise RequestError(
                "The model's chat template leaves out the final message, so it cannot go on.",
                "messages",
            )
        return text if rest.startswith(" ") else text.rstrip()  # the template may trim messages


def _in_time(pieces: Iterator[str]) -> Iterator[str]:
    deadline = time.thread_time() + _MOST_SECONDS
    while some := list(itertools.islice(pieces, _PIECES_BETWEEN_CHECKS)):
        stop_if_abandoned()
        if time.thread_time() > deadline:
            _refuse(f"it ran for over {_MOST_SECONDS:g} s. Send fewer messages or tool calls.")
        yield from some


def _configured_sources(config: Config) -> dict[str, str]:
    source: str | list[dict[str, str]] = config.get("chat_template", str | list[dict[str, str]], "")
    if isinstance(source, str):
        return {"default": source}
    return {entry.get("name", ""): entry.get("template", "") for entry in source}
