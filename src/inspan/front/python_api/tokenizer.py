"""The model's tokenizer as an object of transformers, which scripts expect."""

from typing import Any

import tokenizers

from inspan.core.errors import Cause, InspanError
from inspan.front.model.served_model import ServedModel


def as_transformers(model: ServedModel, context: int) -> Any:
    """Made from what the engine uses, so a GGUF file has one too, and no model's code runs."""
    own = model.require_tokenizer("get_tokenizer")
    try:
        from transformers import PreTrainedTokenizerFast
    except ImportError:
        seen = "`get_tokenizer` returns a tokenizer of transformers, which is not installed."
        raise InspanError(Cause.MISSING_MODULE, seen, "pip install transformers") from None
    return PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
        tokenizer_object=tokenizers.Tokenizer.from_str(own.as_json()),
        chat_template=model.chat_template.source if model.chat_template else None,
        name_or_path=str(own.path),
        model_max_length=context,
        model_input_names=["input_ids", "attention_mask"],
        **own.named_tokens,
    )
