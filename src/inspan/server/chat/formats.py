"""In which format the served model's replies are read."""

from inspan.front.model.served_model import ServedModel
from inspan.server.options import ServerOptions
from inspan.text.habits import Habits
from inspan.text.replies.call_formats import FORMATS, CallFormat
from inspan.text.replies.dialect import Dialect
from inspan.text.replies.parsers import hinted_format, is_harmony, pick_dialect
from inspan.text.tokenizer import Tokenizer


def dialect_of(
    habits: Habits, tokenizer: Tokenizer, options: ServerOptions, has_tools: bool
) -> Dialect:
    own = _own_format(habits, tokenizer) if has_tools else None
    parsers = options.tool_call_parser, options.reasoning_parser
    return pick_dialect(habits.spelled, *parsers, own, tokenizer.added_tokens)


def unknown_format_notice(model: ServedModel, options: ServerOptions) -> str:
    """Empty unless the model may write calls that would come back as text."""
    if not (model.chat_template and model.tokenizer) or options.tool_call_parser in FORMATS:
        return ""
    habits, source = model.habits.with_tools, model.chat_template.source
    is_known = _own_format(habits, model.tokenizer) or is_harmony(
        source, options.tool_call_parser, options.reasoning_parser
    )
    if is_known or not (habits.shows_tools or habits.shows_calls or options.tool_call_parser):
        return ""
    sample = f", such as {habits.sample_call[:200]!a}," if habits.sample_call else ""
    return (
        f"The chat template's format of tool calls is unknown, so calls{sample} will come back as "
        "text unless they are in the `hermes` format. Name another with --tool-call-parser."
    )


def _own_format(habits: Habits, tokenizer: Tokenizer) -> CallFormat | None:
    if habits.sample_call:
        return habits.call_format
    return hinted_format(habits.template.source, tokenizer.added_tokens)
