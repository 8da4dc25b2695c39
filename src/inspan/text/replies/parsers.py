"""The parsers by name, and picking them for a model."""

import itertools
from collections.abc import Container

from inspan.text.replies.call_formats import FORMATS, CallFormat
from inspan.text.replies.dialect import Dialect
from inspan.text.replies.harmony import Harmony
from inspan.text.replies.tagged import Tagged, Thought

_HARMONY_TOOLS, _HARMONY_REASONING, _HARMONY_SIGN = "openai", "openai_gptoss", "<|channel|>"
_THINK = Thought("<think>", "</think>")
_COHERE = Thought(
    "<|START_THINKING|>",
    "<|END_THINKING|>",
    ("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>"),
)
_THINKERS = (
    *("qwen3", "deepseek_r1", "deepseek_v3", "deepseek_v4", "glm45", "glm47", "kimi_k2", "mimo"),
    *("minimax_m2", "minimax_m2_append_think", "nemotron_v3", "olmo3", "poolside_v1", "step3"),
    "step3p5",
)
_THOUGHTS = {
    "seed_oss": Thought("<seed:think>", "</seed:think>"),
    "minimax_m3": Thought("<mm:think>", "</mm:think>"),
    "gemma4": Thought("<|channel>thought", "<channel|>"),
    "hy_v3": Thought("<think:opensource>", "</think:opensource>"),
    "cohere_command3": _COHERE,
    "cohere_command4": _COHERE,
    **dict.fromkeys(_THINKERS, _THINK),
    "mistral": Thought("[THINK]", "[/THINK]"),
}
_UNNAMED_THOUGHTS = (
    Thought("<|inner_prefix|>", "<|inner_suffix|>"),
    Thought("◁think▷", "◁/think▷"),
    Thought("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", ("[END FINAL RESPONSE]",)),
    Thought("<|think|>", "<|end|>", ("<|begin|>assistant", "<|content|>")),
)
# vLLM's names for formats that their models' templates show in full.
_LEARNT = (
    *("apertus", "cohere_command3", "cohere_command4", "deepseek_v41", "gigachat3", "granite4"),
    *("hy_v3", "mimo", "minicpm5", "poolside_v1", "step3p5"),
)
TOOL_PARSERS = (*FORMATS, _HARMONY_TOOLS, *_LEARNT)
REASONING_PARSERS = (*_THOUGHTS, _HARMONY_REASONING)
# For a template that writes no call: a text in it, or a token of the model's. The first wins.
_SIGNS = {
    "[TOOL_CALLS]": "mistral",
    "<parameter=": "qwen3_xml",
    '"parameters": dictionary': "llama3_json",
    "<|tool_call_start|>": "lfm2",
    "<|tool_list_start|>": "lfm2",
    "<|tool_call|>": "granite",
    "<｜tool▁calls▁begin｜>": "deepseek_v3",
    "<|tool_calls_section_begin|>": "kimi_k2",
    "<tool_call>": "hermes",
}


def pick_dialect(
    source: str,
    tool_parser: str | None,
    reasoning_parser: str | None,
    own: CallFormat | None = None,
    tokens: Container[str] = (),
) -> Dialect:
    """What is not named is picked from the template: its `source`, and its `own` format."""
    if is_harmony(source, tool_parser, reasoning_parser):
        return Harmony()
    calls = FORMATS.get(tool_parser or "") or own or FORMATS["hermes"]
    return Tagged(calls, _THOUGHTS.get(reasoning_parser or "") or thought_of(source, tokens))


def is_harmony(source: str, tool_parser: str | None, reasoning_parser: str | None) -> bool:
    tool_parser = tool_parser or (_HARMONY_TOOLS if _HARMONY_SIGN in source else None)
    return tool_parser == _HARMONY_TOOLS or reasoning_parser == _HARMONY_REASONING


def thought_of(source: str, tokens: Container[str] = ()) -> Thought:
    """Many a model reasons between tags that its template never spells."""
    known = (*_THOUGHTS.values(), *_UNNAMED_THOUGHTS)
    places = itertools.product((source, tokens), known)
    return next((one for at, one in places if one.opening in at and one.closing in at), _THINK)


def hinted_format(source: str, tokens: Container[str] = ()) -> CallFormat | None:
    signs = [sign for place in (source, tokens) for sign in _SIGNS if sign in place]
    return FORMATS[_SIGNS[signs[0]]] if signs else None
