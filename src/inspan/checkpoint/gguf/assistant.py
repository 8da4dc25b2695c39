"""The mtp-*.gguf of Gemma 4, which holds a drafter with its own sizes and not a further layer."""

from inspan.checkpoint.config import Config, Size
from inspan.checkpoint.gguf.config import model_config
from inspan.checkpoint.gguf.header import Header
from inspan.checkpoint.gguf.names import renamed_tensors
from inspan.checkpoint.tensors import Tensors

ASSISTED, ASSISTANT = "gemma4", "gemma4-assistant"


def assistant_config(header: Header) -> Config:
    """As transformers has it."""
    text = model_config(_as_model(header))
    values = {
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": header.metadata.get(f"{ASSISTANT}.embedding_length_out", Size),
        "tie_word_embeddings": text.get("tie_word_embeddings", bool),
        "text_config": text.as_dict(),
    }
    return Config(text.path, values)


def assistant_tensors(header: Header) -> Tensors:
    model = _as_model(header)
    return renamed_tensors(model, model_config(model)) | {
        name.removeprefix("nextn."): tensor
        for name, tensor in header.tensors.items()
        if name.startswith("nextn.")
    }


def _as_model(header: Header) -> Header:
    """Its layers are written as Gemma 4's are."""
    values = {
        key.replace(ASSISTANT, ASSISTED): value for key, value in header.metadata.as_dict().items()
    }
    values |= {"general.architecture": ASSISTED, f"{ASSISTED}.nextn_predict_layers": 0}
    tensors = {
        name: tensor
        for name, tensor in header.tensors.items()
        if not name.startswith(("nextn.", "masked_embd_"))
    }
    return header._replace(metadata=Config(header.metadata.path, values), tensors=tensors)
