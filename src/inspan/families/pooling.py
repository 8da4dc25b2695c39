"""Which checkpoints make vectors and not text, and their spec with that head."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from inspan.checkpoint.config import Config, Size
from inspan.checkpoint.files import damaged
from inspan.checkpoint.modules import MODULES_FILE, read_modules
from inspan.checkpoint.tensors import Tensors
from inspan.core.model.pooling import DenseSpec, OutputActivation, PoolingSpec
from inspan.core.model.spec import ModelSpec
from inspan.families import FAMILIES, bert
from inspan.families.common import unsupported
from inspan.families.sentence_transformers import Pipeline, torch_function

_CLASSIFIER = "ForSequenceClassification"
_ENDINGS = ("Model", "ForCausalLM", "ForMaskedLM", "ForPreTraining", _CLASSIFIER)
_ENCODERS = {family.model_type for family in bert.FAMILIES}
_BODY = "model."
_HEADS = ("lm_head.", "score.")


def is_encoder(config: Config) -> bool:
    """With `is_decoder`, transformers runs these families as language models."""
    is_decoder = config.get("is_decoder", bool, False)
    return config.get("model_type", str, "") in _ENCODERS and not is_decoder


def is_for_pooling(folder: Path, config: Config) -> bool:
    return (
        is_encoder(config)
        or _architecture(config).endswith(_CLASSIFIER)
        or (folder / MODULES_FILE).exists()
    )


def read_pooling_spec(folder: Path, config: Config) -> ModelSpec:
    spec = _body(config)
    modules = read_modules(folder)
    pipeline = Pipeline(folder, modules) if modules else None
    head = pipeline.head(spec.hidden_size) if pipeline else None
    if head is None:
        is_classifier = _architecture(config).endswith(_CLASSIFIER)
        head = _classifier(config, spec) if is_classifier else _usual_embedding(spec)
    if pipeline:
        head = replace(head, text=pipeline.text_rules(head.text))
    if head.labels:
        named = pipeline.score_activation if pipeline else None
        head = replace(head, activation=_score_activation(config, named, len(head.labels)))
    else:
        is_refused = config.get("is_matryoshka", bool, None) is False
        listed = config.get("matryoshka_dimensions", tuple[Size, ...], None)
        head = replace(head, dimensions=listed or ((head.width,) if is_refused else None))
    if not spec.is_encoder and head.modes != ("lasttoken",):
        raise unsupported(f"a decoder with {' and '.join(head.modes)} pooling, only lasttoken")
    if spec.streams > 1:
        raise unsupported("embeddings or scores from a model with several residual streams")
    if head.answers and spec.logit_cap:
        raise unsupported("a reranker whose logits are capped")
    length = pipeline.max_length if pipeline else None
    if length is None:
        tokenizer = Config.if_present(folder / "tokenizer_config.json")
        length = tokenizer.get("model_max_length", int | float, spec.max_length)
    if 0 < length < spec.max_length:
        head = replace(head, usual_length=int(length))
    return replace(spec, pooling=head, mtp_layer=None)


def head_names(head: PoolingSpec) -> dict[str, str]:
    return {f"dense_{index}": layer.name for index, layer in enumerate(head.layers)}


def as_whole_model(spec: ModelSpec, tensors: Tensors) -> Tensors:
    """A decoder that was saved without its head lacks the prefix that its family's names have."""
    has_prefix = FAMILIES[spec.family].weight_names["embedding"].startswith(_BODY)
    if not has_prefix or any(_BODY in name for name in tensors):
        return tensors
    return {name if name.startswith(_HEADS) else _BODY + name: t for name, t in tensors.items()}


def _architecture(config: Config) -> str:
    return next(iter(config.get("architectures", list[str], [])), "")


def _body(config: Config) -> ModelSpec:
    model_type, architecture = config.get("model_type", str), _architecture(config)
    family = FAMILIES.get(model_type)
    endings = (*_ENDINGS, family.architecture) if family else ()
    if family is None or not (architecture or family.architecture).endswith(endings):
        raise unsupported(
            f"the architecture {architecture or model_type} for embeddings or scores",
            "Use a BERT, RoBERTa or XLM-RoBERTa model, or a decoder of a built-in family.",
        )
    if any(key.startswith("AutoModel") for key in config.get("auto_map", dict[str, Any], {})):
        raise unsupported(
            "a model's own code (auto_map) for embeddings or scores",
            f"If it is a plain {model_type} model, set auto_map to null with --hf-overrides.",
        )
    return family.read_spec(config.changed(vision_config=None))


def _usual_embedding(spec: ModelSpec) -> PoolingSpec:
    """sentence-transformers' default for an encoder, and vLLM's for a decoder."""
    if spec.is_encoder:
        return PoolingSpec(("mean",), spec.hidden_size)
    return PoolingSpec(("lasttoken",), spec.hidden_size, activation="normalise")


def _classifier(config: Config, spec: ModelSpec) -> PoolingSpec:
    names = config.get("id2label", dict[str, str], {})
    count = len(names) or config.get("num_labels", Size, 2)
    labels = tuple(names.get(str(index), f"LABEL_{index}") for index in range(count))
    if spec.is_encoder:
        return PoolingSpec(("cls",), count, bert.classifier(spec, count), labels=labels)
    head = PoolingSpec(("lasttoken",), count, (DenseSpec("score", count, False),), labels=labels)
    text = replace(head.text, uses_template=None)
    # vLLM's keys for a reranker that is still a language model.
    words = config.get("classifier_from_token", list[str], [])
    if not words or not (config.has("method") or config.has("is_original_qwen3_reranker")):
        pad_token = config.get("pad_token_id", int, None)
        return replace(head, text=replace(text, pad_token=pad_token))
    method = config.get("method", str, "from_2_way_softmax")
    if (method, len(words)) not in (("from_2_way_softmax", 2), ("no_post_processing", 1)):
        raise unsupported(f"the method {method} with {len(words)} of classifier_from_token")
    return PoolingSpec(head.modes, 1, (), tuple(reversed(words)), ("LABEL_0",), text=text)


def _score_activation(config: Config, named: str | None, labels: int) -> OutputActivation:
    own = config.section("sentence_transformers")
    named = named or (own.get("activation_fn", str, None) if own else None)
    if named := named or config.get("sbert_ce_default_activation_function", str, None):
        match torch_function(named):
            case "identity" | "sigmoid" | "softmax" as function:
                return function
        raise unsupported(f"the score's activation {named}")
    match config.get("problem_type", str, "single_label_classification"):
        case "single_label_classification":
            return "softmax" if labels > 1 else "sigmoid"
        case "multi_label_classification":
            return "sigmoid"
        case "regression":
            return "identity"
        case other:
            raise damaged(config.path, f"has the unknown problem_type {other!r}")
