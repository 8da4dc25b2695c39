"""A chat completion's choices, whole or in chunks."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import UNSET, UnsetType

from inspan.core.errors import RequestError
from inspan.front.requests.completion import Delta, Generation
from inspan.server.chat.answer import Answer, Step
from inspan.server.chat.turn import Turn
from inspan.server.openai.chat_body import ChatBody
from inspan.server.openai.logprobs import TokenNames, chat_logprobs, vllm_prompt_logprobs
from inspan.server.openai.reply import Envelope, Reply
from inspan.server.service import Service
from inspan.text.conversation import tool_call


class _Message(msgspec.Struct, gc=False, kw_only=True):
    role: str | UnsetType = UNSET
    content: str | UnsetType | None = UNSET
    # vLLM has used both names, and a client reads one or the other.
    reasoning: str | UnsetType = UNSET
    reasoning_content: str | UnsetType = UNSET
    tool_calls: list[dict[str, Any]] | UnsetType = UNSET
    function_call: dict[str, str] | UnsetType = UNSET


class _Text(msgspec.Struct, gc=False):
    """Nearly every chunk is this, which is quicker to make than a `_Message`."""

    content: str


class _Choice(msgspec.Struct, gc=False, kw_only=True):
    index: int
    message: _Message | UnsetType = UNSET
    delta: _Message | _Text | UnsetType = UNSET
    logprobs: dict[str, object] | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    token_ids: Sequence[int] | UnsetType = UNSET


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatBody, turns: Sequence[Turn]) -> None:
        if body.prompt_logprobs is not None and len(turns) > 1:
            message = "A reply has the `prompt_logprobs` of one conversation. Send each by itself."
            raise RequestError(message, "prompt_logprobs")
        logprobs = body.top_logprobs if body.logprobs else None
        job = body.job(None, logprobs=logprobs, prompt_logprobs=body.prompt_logprobs)
        self._turns = turns
        for turn in self._turns:
            service.require_room(turn.prompt.tokens, "messages")
        steered = turns[0].steer(job)
        if any(turn.steer(job)._replace(prompts=steered.prompts) != steered for turn in turns[1:]):
            raise RequestError(
                "Some of these conversations end inside the model's reasoning, and some outside. "
                "Send them in separate batches.",
                "messages",
            )
        super().__init__(service, body, steered._replace(prompts=[turn.prompt for turn in turns]))
        self._names = TokenNames(service.front.model.tokenizer, body.return_tokens_as_token_ids)
        self._is_legacy = bool(body.functions)
        self._is_plain = all(turn.is_plain for turn in self._turns)
        self._role = service.options.response_role
        self._answers: dict[int, Answer] = {}

    def _whole(self, choices: list[Delta]) -> Envelope:
        whole = self._envelope([])
        if len(self._prompts) == 1:
            whole.prompt_token_ids = self._ids_if_asked(self._prompts[0])
        self._add_prompt_logprobs(whole, choices[0])
        for delta in choices:
            answer = self._begin(delta.index)
            answer.absorb(delta)
            choice = self._choice(delta)
            self._note_calls(choice, answer)
            choice.message = self._message(answer)
            whole.choices.append(choice)
        return whole

    def _chunks(self, delta: Delta) -> list[Envelope]:
        answer = self._answers.get(delta.index)
        if answer is None:  # the role waits for the first token: load testers time the first chunk
            self._begin(delta.index)
            role = _Message(role=self._role, content=None if self._turns[0].tools else "")
            opening = self._envelope([_Choice(index=delta.index, delta=role)])
            opening.prompt_token_ids = self._ids_if_asked(self._prompts[0])
            self._add_prompt_logprobs(opening, delta)
            return [opening, *self._chunks(delta)]
        choice = self._choice(delta)
        if self._is_plain:
            choice.delta = _Text(delta.text)
            return [self._envelope([choice])]
        changes = [c for step in answer.absorb(delta) if (c := self._change(step, answer))]
        if delta.finish_reason:  # alone, since some clients read nothing beside it
            changes.append(_Message(content=UNSET if answer.calls else ""))
            self._note_calls(choice, answer)
        if not (changes or delta.logprobs or self._body.return_token_ids):
            return []
        choice.delta = changes.pop() if changes else _Message()
        earlier = [_Choice(index=delta.index, delta=change) for change in changes]
        return [self._envelope([one]) for one in (*earlier, choice)]

    def _add_prompt_logprobs(self, envelope: Envelope, first: Delta) -> None:
        if (count := self._params.prompt_logprobs) is not None:
            prompt, scores = self._prompts[0], first.prompt_logprobs or []
            envelope.prompt_logprobs = vllm_prompt_logprobs(self._names, prompt, scores, count)

    def _begin(self, index: int) -> Answer:
        answer = self._answers[index] = Answer(self._turns[index // self._params.n])
        return answer

    def _message(self, answer: Answer) -> _Message:
        text = answer.joined("text")
        message = _Message(role=self._role, content=text or (None if answer.calls else ""))
        message.reasoning = message.reasoning_content = answer.joined("reasoning") or UNSET
        calls = [tool_call(part.call_id, part.name, part.text) for part in answer.calls]
        if calls and self._is_legacy:
            message.function_call = calls[0]["function"]
        elif calls:
            message.tool_calls = calls
        return message

    def _change(self, step: Step, answer: Answer) -> _Message | None:
        action, part, text = step
        if action == "close" or (action == "open" and part.kind != "call"):
            return None
        if part.kind == "text":
            return _Message(content=text)
        if part.kind == "reasoning":
            return _Message(reasoning=text, reasoning_content=text)
        call: dict[str, Any] = {"function": {"arguments": text}}
        if action == "open":
            call = tool_call(part.call_id, part.name, "")
        if self._is_legacy:
            return _Message(function_call=call["function"])
        return _Message(tool_calls=[{"index": answer.calls.index(part), **call}])

    def _note_calls(self, choice: _Choice, answer: Answer) -> None:
        if choice.finish_reason == "stop" and answer.calls:
            choice.finish_reason = "function_call" if self._is_legacy else "tool_calls"

    def _choice(self, delta: Delta) -> _Choice:
        choice = _Choice(
            index=delta.index,
            finish_reason=delta.finish_reason,
            stop_reason=delta.stop_reason,
            token_ids=self._ids_if_asked(delta.tokens),
        )
        if delta.logprobs is not None:
            choice.logprobs = chat_logprobs(self._names, delta.tokens, delta.logprobs)
        return choice

    def _total_usage(self, generation: Generation) -> dict[str, int | dict[str, int]]:
        usage = super()._total_usage(generation)
        if reasoning := sum(
            answer.reasoning_tokens(generation.completions[index].tokens)
            for index, answer in self._answers.items()
        ):
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning}
        return usage
