"""What a model's config and code say of it, without its weights."""

import inspect
from typing import Any

import torch

from inspan.core.errors import InspanError
from inspan.core.model.fallback import FALLBACK, Measured, refusal
from inspan.core.model.spec import ModelSpec
from inspan.core.settings import Settings
from inspan.families.common import read_dtype
from inspan.worker.fallback.hooks import body_of
from inspan.worker.fallback.source import Source, refusing_failures
from inspan.worker.fallback.tracing import trace_attention

_LAYER_TYPES = {"full_attention", "sliding_attention"}
# Settings whose effect shows only in sequences longer than the self-check's.
_UNCHECKABLE = {
    "attn_temperature_tuning": "it scales queries by their place in the batch",
    "index_topk": "its attention picks some of the keys",
}


def survey(settings: Settings, folder: str) -> Measured:
    source = Source(folder, settings)
    with refusing_failures("reading its config"):
        text = source.config.get_text_config()
        _check_config(source.config, text)
        model = source.build(torch.bfloat16, torch.device("meta"))
        _check_body(body_of(model))
        length, notes = _longest_sequence(text, settings)
        vocab_size, hidden_size = model.get_output_embeddings().weight.shape
    try:
        trace_attention(model, settings.max_model_len or length)
    except InspanError:
        raise
    except Exception:  # code that reads values stops on the meta device; the worker goes on
        pass
    dtype = read_dtype(source.stored)
    return Measured(
        ModelSpec(FALLBACK, vocab_size, hidden_size, (), 0, False, length, dtype), notes
    )


def _check_config(config: Any, text: Any) -> None:
    if config.is_encoder_decoder:
        raise refusal("it is an encoder-decoder")
    if other_layers := set(getattr(text, "layer_types", None) or ()) - _LAYER_TYPES:
        raise refusal(f"it has layers of the type {min(other_layers)}")
    for key, reason in _UNCHECKABLE.items():
        if getattr(text, key, None):
            raise refusal(f"{reason} ({key})")


def _check_body(body: Any) -> None:
    if any(isinstance(module, torch.nn.Conv1d) for module in body.modules()):
        raise refusal("it has convolutions, whose state lies outside attention")
    if "position_ids" not in inspect.signature(body.forward).parameters:
        raise refusal("it takes no position_ids, so sequences cannot share a step")


def _longest_sequence(text: Any, settings: Settings) -> tuple[int, list[str]]:
    """Some ropes change with a sequence's length, which would spoil the keys already cached."""
    length = getattr(text, "max_position_embeddings", None) or settings.max_model_len
    if not length:
        raise refusal("its config gives no longest sequence", "Pass --max-model-len.")
    ropes = getattr(text, "rope_parameters", None) or {}
    notes: list[str] = []
    for rope in [ropes] if "rope_type" in ropes else filter(None, ropes.values()):
        original = rope.get("original_max_position_embeddings") or length
        if rope["rope_type"] == "yarn":  # often added to a config whose length stays as it was
            length = max(length, int(original * (rope.get("factor") or 1)))
        elif rope["rope_type"] in ("longrope", "dynamic"):
            length = min(length, original)
            notes = [
                f"This model's rope ({rope['rope_type']}) changes past {length:,} tokens, "
                "so no longer sequence is served."
            ]
    return length, notes
