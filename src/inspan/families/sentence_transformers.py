"""What sentence-transformers' files say of a model's head. What Inspan cannot do is refused."""

from pathlib import Path
from typing import Any, get_args

from msgspec.structs import replace

from inspan.checkpoint.config import Config, Size
from inspan.checkpoint.files import damaged, read_json
from inspan.checkpoint.modules import MODULES_FILE, PIPELINE_FILE, TRANSFORMER_FILES, Module
from inspan.core.errors import InspanError
from inspan.core.model.pooling import (
    DenseActivation,
    DenseSpec,
    PoolingMode,
    PoolingSpec,
    Similarity,
    TextRules,
)
from inspan.families.common import unsupported

# Older files have a switch for each mode. The order is that in which the results are joined.
_MODE_SWITCHES: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_TASKS = ("feature-extraction", "sequence-classification", "text-generation")
_OUTPUTS = ("last_hidden_state", "logits")
_WIRING = ("module_input_name", "module_output_name")
_USUAL_WIRES = ("sentence_embedding", "token_embeddings", "scores", "causal_logits")


class Pipeline:
    """The modules after the transformer, and the settings around them."""

    def __init__(self, folder: Path, modules: list[Module]) -> None:
        self._folder = folder
        self._modules = [module for module in modules[1:] if module.kind != "Dropout"]
        self._whole = Config.if_present(folder / PIPELINE_FILE)
        named = (folder / name for name in TRANSFORMER_FILES if (folder / name).exists())
        self._transformer = Config.if_present(next(named, folder / TRANSFORMER_FILES[0]))
        if modules[0] != Module("Transformer", ""):
            raise self._refusal(modules[0])
        kind = self._whole.get("model_type", str, "SentenceTransformer")
        if kind not in ("SentenceTransformer", "CrossEncoder"):
            raise unsupported(f"a {kind}, which {self._whole.path} says that this is")
        self._is_cross_encoder = kind == "CrossEncoder"
        if (task := self._transformer.get("transformer_task", str, _TASKS[0])) not in _TASKS:
            raise _refused_key(self._transformer, f"transformer_task {task!r}")
        self.max_length: int | None = self._transformer.get("max_seq_length", Size, None)
        self.score_activation: str | None = self._whole.get("activation_fn", str, None)

    def head(self, hidden_size: int) -> PoolingSpec | None:
        """None if the transformer is all, as in a model for sequence classification."""
        if not self._modules:
            return None
        first, *rest = self._modules
        if first.kind == "LogitScore" and not rest:
            config = self._config(first)
            tokens = config.get("true_token_id", int), config.get("false_token_id", int, None)
            _refuse_unread(config)
            answers = tuple(token for token in tokens if token is not None)
            return PoolingSpec(("lasttoken",), 1, answers=answers, labels=("LABEL_0",))
        if first.kind != "Pooling":
            raise self._refusal(first)
        config = self._config(first)
        modes = _modes(config)
        text = TextRules(pools_prompt=config.get("include_prompt", bool, True))
        _refuse_unread(config, "word_embedding_dimension", "embedding_dimension")
        head = PoolingSpec(modes, hidden_size * len(modes), text=text)
        for module in rest:
            if module.kind == "Dense" and head.activation == "identity":
                dense = self._dense(module)
                head = replace(head, width=dense.outputs, layers=(*head.layers, dense))
            elif module.kind == "Normalize" and not self._is_cross_encoder:
                _refuse_unread(self._config(module, is_optional=True))
                head = replace(head, activation="normalise")
            else:
                raise self._refusal(module)
        if self._is_cross_encoder:
            return replace(head, labels=tuple(f"LABEL_{n}" for n in range(head.width)))
        return replace(
            head,
            similarity=self._whole.get("similarity_fn_name", Similarity, "cosine"),
            default_dimensions=self._whole.get("truncate_dim", Size, None),
        )

    def text_rules(self, rules: TextRules) -> TextRules:
        transformer = self._transformer
        named = self._whole.get("prompts", dict[str, str | None], {})
        prompts = {name: prompt or "" for name, prompt in named.items()}
        default = self._whole.get("default_prompt_name", str, None)
        if default is not None and default not in prompts:
            raise damaged(self._whole.path, f"has no prompt {default!r}, which is its default")
        modalities = transformer.get("modality_config", dict[str, dict[str, Any]], {})
        for name in {"text", "message"} & set(modalities):
            own = modalities[name]
            if own.get("method") != "forward" or own.get("method_output_name") not in _OUTPUTS:
                raise _refused_key(transformer, f"the modality_config {own}")
        processing = transformer.get("processing_kwargs", dict[str, dict[str, Any]], {})
        generation_prompt = processing.get("chat_template", {}).pop("add_generation_prompt", False)
        if others := [f"{part}.{key}" for part, own in processing.items() for key in own]:
            raise _refused_key(transformer, f"processing_kwargs.{others[0]}")
        rules = replace(
            rules,
            prompts=tuple(prompts.items()),
            default_prompt=prompts.get(default, ""),
            lower_case=transformer.get("do_lower_case", bool, False),
            uses_template="message" in modalities,
            template_takes_parts=modalities.get("message", {}).get("format") == "structured",
            add_generation_prompt=bool(generation_prompt),
        )
        _refuse_unread(transformer, "unpad_inputs", *_WIRING)
        return rules

    def _dense(self, module: Module) -> DenseSpec:
        config = self._config(module)
        function = config.get("activation_function", str, "torch.nn.Tanh")
        name: Any = torch_function(function)
        if name not in get_args(DenseActivation):
            raise _refused_key(config, f"the activation_function {function}")
        outputs, bias = config.get("out_features", Size), config.get("bias", bool, True)
        _refuse_unread(config, "in_features")
        return DenseSpec("linear", outputs, bias, name, module.folder)

    def _config(self, module: Module, is_optional: bool = False) -> Config:
        path = self._folder / module.folder / "config.json"
        config = Config.if_present(path) if is_optional else Config(path, read_json(path))
        for key in _WIRING:
            if (wire := config.get(key, str, _USUAL_WIRES[0])) not in _USUAL_WIRES:
                raise _refused_key(config, f"the {key} {wire!r}")
        return config

    def _refusal(self, module: Module) -> InspanError:
        return unsupported(f"the module {module.kind} where {self._folder / MODULES_FILE} has it")


def torch_function(path: str) -> str:
    """The name of a class of torch, in lower case. That of another package stays whole."""
    return path.rpartition(".")[2].lower() if path.startswith("torch.") else path


def _modes(config: Config) -> tuple[PoolingMode, ...]:
    switched = [mode for key, mode in _MODE_SWITCHES.items() if config.get(key, bool, False)]
    modes: Any = config.get("pooling_mode", PoolingMode | list[PoolingMode], switched) or "mean"
    return tuple(modes if isinstance(modes, list) else [modes])


def _refuse_unread(config: Config, *harmless: str) -> None:
    if keys := [key for key in config.unread() if key not in harmless]:
        raise _refused_key(config, keys[0])


def _refused_key(config: Config, what: str) -> InspanError:
    return unsupported(f"{what}, which {config.path} asks for")
