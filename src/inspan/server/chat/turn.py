"""One turn of a chat: its prompt, and how the model's answer is steered and read."""

import itertools
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from inspan.core.errors import RequestError
from inspan.front.requests.admission import check_limits
from inspan.front.requests.params import Form
from inspan.front.requests.prompts import Job
from inspan.front.requests.thinking import Budget
from inspan.server.chat.formats import dialect_of
from inspan.server.chat.request import Chat, warn_once
from inspan.server.exchange import Exchange
from inspan.server.service import Service
from inspan.text.content import final_text
from inspan.text.conversation import image_parts
from inspan.text.replies.dialect import Grammar, ReplyReader
from inspan.text.replies.lark import Lark, embedded


class Turn:
    """`text` is the chat's `prompt_text`, and its pictures must have been loaded."""

    def __init__(self, service: Service, chat: Chat, text: str) -> None:
        model, options = service.front.model, service.options
        self.chat = chat
        self.tools = chat.callable_tools()
        habits = model.habits_for(chat.tools)
        self._sees_tools = habits.shows_tools if self.tools else False
        self._check_tools(service)
        self.prompt = service.front.admission.encode(
            text, chat.add_special_tokens, image_parts(chat.messages)
        )
        self._tokenizer = model.require_tokenizer("messages")
        self.dialect = dialect_of(habits, self._tokenizer, options, bool(self.tools))
        begun = final_text(chat.messages[-1]["content"]) if chat.continue_final_message else None
        self._stage = self.dialect.stage(text, begun)
        self._limits = service.limits
        self.is_plain = not self.dialect.needs_reading(self._stage, self.tools)

    def steer(self, job: Job) -> Job:
        """The caller's job, with the prompt, and with what tools and reasoning need."""
        check_limits(job, self._limits)
        job = job._replace(prompts=[self.prompt])
        if self.is_plain:
            return job
        ends = self._tokens(self.dialect.ends_of_turn if self.tools else ())
        return job._replace(
            params=replace(job.params, stop_token_ids=[*(job.params.stop_token_ids or ()), *ends]),
            form=self._form(job.form),
            markers=frozenset(self._tokens(self.dialect.markers_for(self.tools))),
            thinking=self._budget(),
        )

    def new_reader(self) -> ReplyReader:
        return ReplyReader(self.dialect, self._stage, self.tools)

    def count_reasoning(self, tokens: Sequence[int]) -> int:
        """How many of the tokens of an answer that has reasoning come before the rest of it."""
        spellings = list(map(self._tokenizer.token_bytes, tokens))
        text = b"".join(spellings)
        markers = [marker.encode() for marker in self.dialect.ends_of_reasoning]
        end = min((text.find(m) + len(m) for m in markers if m in text), default=len(text))
        return sum(stop <= end for stop in itertools.accumulate(map(len, spellings)))

    def _check_tools(self, service: Service) -> None:
        is_automatic = self.tools and self.chat.tool_choice.mode == "auto"
        if is_automatic and service.options.enable_auto_tool_choice is False:
            raise RequestError(
                'This server runs with --no-enable-auto-tool-choice. Set `tool_choice` to "none", '
                '"required" or a function.',
                "tool_choice",
            )
        if self.tools and not self._sees_tools:
            warn_once(
                "The chat template does not show tools to the model, which will call one only if "
                "`tool_choice` forces it. Give --chat-template one that does."
            )

    def _budget(self) -> Budget | None:
        if self.chat.thinking_tokens < 0 or self._stage == "answering":
            return None
        marks = self.dialect.thought_marks(self._stage, self.tools)
        return Budget(self.chat.thinking_tokens, marks)

    def _form(self, own: Form | None) -> Form | None:
        lark, tools = Lark(self._tokenizer), list(self.tools.values())
        mode, _, several = self.chat.tool_choice
        several &= self._sees_tools  # a model that knows no calls would repeat one without end
        grammar: Grammar | None = None
        if mode == "required":
            own, grammar = None, self.dialect.grammar(lark, self._stage, "", tools, several)
        elif own:
            grammar = self.dialect.grammar(lark, self._stage, _as_lark(own), tools, several)
        elif any(tool.is_strict for tool in tools):
            grammar = self.dialect.grammar_once_calling(lark, self._stage, tools, several)
        if grammar is None:
            return own
        return Form.of(
            own.field if own else "tools",
            grammar.after,
            grammar=grammar.lark,
            disable_any_whitespace=bool(own and own.asked.disable_any_whitespace),
            whitespace_pattern=own.asked.whitespace_pattern if own else None,
        )

    def _tokens(self, markers: Sequence[str]) -> list[int]:
        tokenizer = self._tokenizer
        return [tokenizer.added_tokens[name] for name in tokenizer.added_in(" ".join(markers))]


async def open_turns(
    service: Service, exchange: Exchange, make_chats: Callable[[], list[Chat]], n: int = 1
) -> list[Turn]:
    chats = await exchange.prepare(make_chats)
    images = [service.images_of(chat.messages) for chat in chats]
    await service.front.admission.load_pictures(images, exchange.owner)
    return await exchange.prepare(lambda: _turns(service, chats, n), any(images))


def prompt_text(service: Service, chat: Chat) -> str:
    return service.front.model.render_chat(
        chat.messages,
        chat.add_generation_prompt,
        _variables(service, chat),
        chat.tools,
        chat.continue_final_message,
    )


def _turns(service: Service, chats: list[Chat], n: int) -> list[Turn]:
    """A batch repeats its tools for each chat, so it can be far larger than its body."""
    texts, size = [], 0
    for chat in chats:
        texts.append(text := prompt_text(service, chat))
        if len(chats) > 1:
            size += len(text.encode(errors="replace")) + len(chat.tools)
            service.backlog.require_batch(size, n, "messages")
    return [Turn(service, chat, text) for chat, text in zip(chats, texts, strict=True)]


def _variables(service: Service, chat: Chat) -> dict[str, object]:
    variables = dict(service.options.default_chat_template_kwargs)
    if chat.effort:
        variables["reasoning_effort"] = service.front.model.habits_for(chat.tools).fit_effort(
            chat.effort
        )
        variables["enable_thinking"] = chat.effort != "none"
    if chat.thinks is not None:
        variables["enable_thinking"] = chat.thinks
    return variables | dict(chat.variables)


def _as_lark(own: Form) -> str:
    try:
        return embedded(own.constraint)
    except Exception as error:  # the converter of GBNF has no error type of its own
        raise RequestError(f"`{own.field}` cannot be read: {error!s:.300}", own.field) from None
