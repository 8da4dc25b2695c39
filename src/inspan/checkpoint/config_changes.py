"""--hf-overrides: changes to a model's config, which leave its files as they are."""

from typing import Any

_ROPE_KEYS = ("rope_scaling", "rope_parameters")
# transformers 5 keeps these beside the scaling, and recipes that add YaRN seldom repeat them.
_BESIDE_SCALING = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
_PARTS = ("text_config", "vision_config")


def with_changes(values: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A part's config is merged, and any other value replaced."""
    values, changes = dict(values), dict(changes)
    if isinstance(text := values.get("text_config"), dict):
        # Outside its part, a key of the text model would be read by nothing.
        own = {*text, *_ROPE_KEYS, "rope_theta"} - {"model_type", "architectures"}
        values["text_config"] = with_changes(text, {k: v for k, v in changes.items() if k in own})
        changes = {k: v for k, v in changes.items() if k in values or k not in own}
    for key, value in changes.items():
        old = values.get(key)
        if key in _PARTS and isinstance(old, dict) and isinstance(value, dict):
            values[key] = with_changes(old, value)
        elif key in _ROPE_KEYS and isinstance(value, dict | None):
            values |= _rope(values, value or {})
        else:
            values[key] = value
    for key in _ROPE_KEYS:
        if isinstance(rope := values.get(key), dict):
            values[key] = rope | {k: changes[k] for k in _BESIDE_SCALING if k in changes}
    return values


def _rope(values: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """The two spellings are one setting, so either replaces both."""
    old = values.get("rope_scaling") or values.get("rope_parameters")
    by_type = values.get("rope_parameters")
    if isinstance(by_type, dict) and "full_attention" in by_type:
        given = given if given.keys() & by_type.keys() else {"full_attention": given}
        changed = {kind: _kept(by_type.get(kind), rope) for kind, rope in given.items()}
        return {"rope_scaling": None, "rope_parameters": by_type | changed}
    if "full_attention" in given:
        return {"rope_scaling": None, "rope_parameters": given}
    key = "rope_parameters" if by_type else "rope_scaling"
    return dict.fromkeys(_ROPE_KEYS) | {key: _kept(old, given) or None}


def _kept(old: Any, given: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(given, dict)):
        return given
    return {key: old[key] for key in _BESIDE_SCALING if key in old} | given
