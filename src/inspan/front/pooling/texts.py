"""From texts, and from pairs of them, to tokens: with the checkpoint's prompt, and cut if asked."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tokenizers import Encoding

from inspan.core.abandon import stop_if_abandoned
from inspan.core.errors import RequestError
from inspan.core.model.pooling import TextRules
from inspan.front.pooling.params import PoolingParams
from inspan.text.chat_template import ChatTemplate
from inspan.text.tokenizer import Tokenizer

Pair = tuple[str, str]
_BATCH_CHARACTERS = 1 << 20  # tokenising takes a hundred bytes of memory for each
_MARKER = "END_OF_THE_TEXT"


class Tokenized(NamedTuple):
    tokens: list[int]
    second_part: int = 0  # how many at its end have the second token type


def render(
    template: ChatTemplate,
    rules: TextRules,
    text: str | Pair,
    prompt: str,
    variables: Mapping[str, Any],
) -> str:
    turns = [("user", text)] if isinstance(text, str) else zip(("query", "document"), text)  # noqa: B905
    messages = [
        {"role": role, "content": [{"type": "text", "text": own}]}
        if rules.template_takes_parts
        else {"role": role, "content": own}
        for role, own in [*[("system", prompt)] * bool(prompt), *turns]
    ]
    return template.render(messages, rules.add_generation_prompt, variables)


class TextEncoder:
    """For one request. Tokens past `most` are dropped, and the special ones always stay."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate | None,
        rules: TextRules,
        params: PoolingParams,
        prompt: str,
        most: int | None,
    ) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._rules = rules
        self._prompt = prompt
        self._most = most
        self._keeps_end = params.truncation_side == "left"
        self._adds_special = params.add_special_tokens and template is None
        instruction = {} if params.instruction is None else {"instruction": params.instruction}
        self._variables = instruction | params.chat_template_kwargs

    def encode(self, texts: Sequence[str | Pair]) -> Iterator[Tokenized]:
        for batch in _batches(texts):
            stop_if_abandoned()
            encodings = self._tokenizer.encodings([*map(self._whole, batch)], self._adds_special)
            for text, encoding in zip(batch, encodings, strict=True):
                if self._most is None or len(encoding) <= self._most:
                    second_part = 0 if isinstance(text, str) else encoding.type_ids.count(1)
                    yield Tokenized(encoding.ids, second_part)
                elif self._template:
                    yield self._cut_in_template(text, encoding.ids, self._most)
                else:
                    yield self._cut(encoding, self._most)

    def unpooled(self) -> int:
        """How many tokens at the start of each text are left out of its pooling."""
        if self._rules.pools_prompt or not self._prompt:
            return 0
        tokens = self._tokenizer.encodings([self._whole("")], self._adds_special)[0].ids
        return len(tokens) - bool(tokens and tokens[-1] in self._tokenizer.special_tokens)

    def _whole(self, text: str | Pair) -> str | Pair:
        whole: str | Pair
        if self._template:
            whole = render(self._template, self._rules, text, self._prompt, self._variables)
        elif isinstance(text, str):
            whole = self._prompt + text
        else:
            whole = self._prompt + text[0], text[1]
        if not self._rules.lower_case:
            return whole
        return whole.lower() if isinstance(whole, str) else (whole[0].lower(), whole[1].lower())

    def _cut(self, encoding: Encoding, most: int) -> Tokenized:
        """The longer of a pair loses first. The library's own cut would keep all that it drops."""
        owners = encoding.sequence_ids
        places = [[at for at, owner in enumerate(owners) if owner == part] for part in (0, 1)]
        room = most - owners.count(None)
        _require_room(room, most)
        shorter, longer = sorted(places, key=len)
        short = min(len(shorter), room // 2)
        kept = [at for at, owner in enumerate(owners) if owner is None]
        for own, count in ((shorter, short), (longer, room - short)):
            kept += own[len(own) - count :] if self._keeps_end else own[:count]
        kept.sort()
        ids, types = encoding.ids, encoding.type_ids
        return Tokenized([ids[at] for at in kept], sum(types[at] == 1 for at in kept))

    def _cut_in_template(self, text: str | Pair, tokens: list[int], most: int) -> Tokenized:
        """Only the last text is cut: the model answers at the template's end."""
        marked = self._whole(_MARKER if isinstance(text, str) else (text[0], _MARKER))
        assert isinstance(marked, str)
        before, _, after = marked.rpartition(_MARKER.lower() if self._rules.lower_case else _MARKER)
        head, tail = map(len, self._tokenizer.encodings([before.rstrip(" "), after], False))
        _require_room(most - head - tail, most)
        first = head if self._keeps_end else most - tail
        return Tokenized(tokens[:first] + tokens[len(tokens) - most + first :])


def _require_room(room: int, most: int) -> None:
    if room < 1:
        raise RequestError(
            f"Cut to {most} tokens, nothing would be left of a text, since {most - room} tokens "
            "around it must stay. Raise `truncate_prompt_tokens`, or shorten the query.",
            "truncate_prompt_tokens",
        )


def _batches(texts: Sequence[str | Pair]) -> Iterator[list[str | Pair]]:
    sizes = (len(text) if isinstance(text, str) else len(text[0]) + len(text[1]) for text in texts)
    placed = zip(itertools.accumulate(sizes), texts, strict=True)
    for _, batch in itertools.groupby(placed, lambda one: one[0] // _BATCH_CHARACTERS):
        yield [text for _, text in batch]
