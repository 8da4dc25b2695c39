"""Opening a model that makes embeddings or scores, under the user's settings."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from inspan.checkpoint.config import Config
from inspan.core.errors import RequestError, bad_setting
from inspan.core.model.pooling import PoolingMode, PoolingSpec, TextRules
from inspan.core.model.spec import ModelSpec
from inspan.core.settings import Settings
from inspan.families.common import unsupported
from inspan.families.foreign_keys import refuse_foreign_keys
from inspan.families.pooling import is_encoder, is_for_pooling, read_pooling_spec
from inspan.front.pooling.texts import render
from inspan.text.chat_template import ChatTemplate
from inspan.text.tokenizer import Tokenizer

_SAMPLE = "THE_QUERY", "THE_DOCUMENT"
_POOLING_TYPES: dict[str, PoolingMode] = {"CLS": "cls", "MEAN": "mean", "LAST": "lasttoken"}
_TYPE_KEYS = ("seq_pooling_type", "pooling_type")
_SWITCH_KEYS = ("use_activation", "normalize", "activation", "softmax")


def pooling_spec(
    settings: Settings, path: Path, config: Config, notify: Callable[[str], None]
) -> ModelSpec | None:
    """None for a model that is to generate text."""
    asked = {settings.runner, settings.convert, settings.task} - {"auto", "none"}
    if "generate" in asked and len(asked) > 1:
        raise bad_setting("--runner, --convert and --task disagree.", "Leave them out.")
    if "generate" in asked and is_encoder(config):
        raise bad_setting("An encoder cannot generate text.", "Leave out --runner and --task.")
    if "generate" in asked or not (asked or is_for_pooling(path, config)):
        if settings.pooler_config:
            notify("--pooler-config is not needed. This model generates text.")
        return None
    refuse_foreign_keys(config)
    spec = read_pooling_spec(path, config)
    assert spec.pooling
    if asked & ({"embed"} if spec.pooling.labels else {"classify"}):
        seen = f"--convert or --task does not fit this checkpoint. {spec.pooling.purpose}"
        raise bad_setting(seen, "Leave it out: the checkpoint says what it is for.")
    _check_settings(settings, spec)
    return replace(spec, pooling=_configured(spec.pooling, settings.pooler_config, spec.is_encoder))


def with_tokenizer(
    settings: Settings,
    spec: ModelSpec,
    tokenizer: Tokenizer | None,
    template: ChatTemplate | None,
    notify: Callable[[str], None],
) -> ModelSpec:
    """Settles what the config leaves to the tokenizer and the chat template."""
    head = spec.pooling
    assert head
    answers = tuple(_answer_token(answer, spec, tokenizer) for answer in head.answers)
    is_reranker, rules = len(head.labels) == 1, head.text
    is_usable = template is not None and (not is_reranker or _shows_pair(template, rules))
    is_wanted = bool(rules.uses_template or settings.chat_template)
    if tokenizer and is_wanted and not is_usable:
        raise bad_setting(
            "This model reads its texts through a chat template, and has none that shows them.",
            "Pass a --chat-template. A reranker's gets messages with the roles query and document.",
        )
    if is_wanted and not rules.pools_prompt and spec.is_encoder:
        raise unsupported("include_prompt set to false beside a chat template")
    uses_template = is_usable and (is_wanted or (is_reranker and rules.uses_template is None))
    if is_reranker and not (uses_template or spec.is_encoder):
        notify(
            "This reranker has no template for a pair, so a query and a document are joined as "
            "they come. Send them in the model's format, or pass --chat-template."
        )
    text = replace(rules, uses_template=uses_template)
    return replace(spec, pooling=replace(head, answers=answers, text=text))


def _configured(head: PoolingSpec, given: dict[str, Any], is_encoder: bool) -> PoolingSpec:
    """Under --pooler-config. As in vLLM, `normalize` is for embeddings and the rest for scores."""
    given = {key: value for key, value in given.items() if value is not None}
    for key, value in given.items():
        if key in _SWITCH_KEYS and not isinstance(value, bool):
            raise bad_setting(f"--pooler-config's {key} is no boolean.", "Give true or false.")
        if key not in _TYPE_KEYS + _SWITCH_KEYS and value is not False:
            fix = "Leave it out. It takes pooling_type and use_activation."
            raise bad_setting(f"--pooler-config's {key} is not supported.", fix)
    if names := [str(given[key]).upper() for key in _TYPE_KEYS if key in given]:
        if len(head.modes) > 1:
            seen = "--pooler-config names one pooling_type, and this model joins several."
            raise bad_setting(seen, "Leave it out.")
        usable = list(_POOLING_TYPES) if is_encoder else ["LAST"]
        if names[0] not in usable:
            seen = f"--pooler-config's pooling_type {names[0]} is not supported for this model."
            raise bad_setting(seen, f"Use {' or '.join(usable)}.")
        head = replace(head, modes=(_POOLING_TYPES[names[0]],))
    keys = ("use_activation", "activation", "softmax") if head.labels else _SWITCH_KEYS[:2]
    is_on = next((given[key] for key in keys if key in given), None)
    if is_on is False:
        return replace(head, activation="identity")
    return replace(head, activation="normalise") if is_on and not head.labels else head


def _check_settings(settings: Settings, spec: ModelSpec) -> None:
    refused = {
        "--speculative-config": settings.speculative_config,
        "--model-impl transformers": settings.model_impl == "transformers",
        "--cpu-offload-gb": spec.is_encoder and settings.cpu_offload_gb,
        "--kv-cache-dtype": spec.is_encoder and settings.kv_cache_dtype != "auto",
    }
    for flag, is_given in refused.items():
        if is_given:
            kind = "an encoder" if spec.is_encoder else "a model for embeddings or scores"
            raise bad_setting(f"{flag} does not apply to {kind}.", "Leave it out.")
    if spec.is_encoder and settings.replica_size > 1:
        raise bad_setting(
            "An encoder runs on one rank.", "Use --data-parallel-size for a copy on each device."
        )


def _answer_token(answer: int | str, spec: ModelSpec, tokenizer: Tokenizer | None) -> int:
    token = answer if isinstance(answer, int) else tokenizer.token_id(answer) if tokenizer else None
    if token is None or not 0 <= token < spec.vocab_size:
        raise bad_setting(
            f"This reranker's score is the logit of {answer!r}, which is not one of its tokens.",
            "Use the model's own tokenizer, and check classifier_from_token.",
        )
    return token


def _shows_pair(template: ChatTemplate, rules: TextRules) -> bool:
    try:
        text = render(template, rules, _SAMPLE, "", {})
    except RequestError:
        return False
    return all(part in text for part in _SAMPLE)
