"""Finding a separate drafter, and refusing one that does not fit its target."""

from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from inspan.checkpoint.gguf import GgufCheckpoint
from inspan.checkpoint.gguf.sets import files_near, heads_among, is_gguf
from inspan.checkpoint.layouts import Checkpoint, open_checkpoint
from inspan.checkpoint.locate import fetch_weights, locate
from inspan.checkpoint.quantisation import read_scheme
from inspan.core.errors import InspanError, bad_setting
from inspan.core.model.fallback import FALLBACK
from inspan.core.model.spec import AttentionSpec, DeltaNetSpec, MambaSpec, ModelSpec
from inspan.core.model.speculation import Assistant, Dflash, DraftModel, Eagle3
from inspan.core.settings import Settings, SpeculativeConfig
from inspan.families import read_spec
from inspan.families.drafters import method_of, misfit, read_dflash, read_eagle3
from inspan.families.gemma4_assistant import can_assist, read_assistant
from inspan.text.tokenizer import Tokenizer, has_tokenizer

_Separate = DraftModel | Assistant | Dflash | Eagle3
_MOST_RENAMED = 0.01  # of the tokens: a fine-tune may name some that its base only reserves


def open_drafter(
    settings: Settings,
    asked: SpeculativeConfig,
    target: ModelSpec,
    tokenizer: Tokenizer | None,
    notify: Callable[[str], None],
) -> _Separate:
    if not asked.model:
        seen = f"The speculative method {asked.method} needs a drafter."
        raise bad_setting(seen, "Name it with --spec-model, or as the config's model.")
    try:
        if target.family == FALLBACK:
            raise misfit("a model that runs through transformers drafts only by lookups")
        path = locate(asked.model, asked.revision, settings.download_dir, notify)
        drafter = _read(path, open_checkpoint(path), asked, target)
        if isinstance(drafter, DraftModel):
            _check_draft_model(drafter.spec, target, settings.max_model_len or target.max_length)
            _check_tokens(path, drafter.spec, target, tokenizer)
        if isinstance(drafter, Assistant):
            _check_ranks(settings, target)
        if settings.load_format != "dummy":
            fetch_weights(asked.model, path)
            open_checkpoint(path).tensors()  # which names a damaged file
    except InspanError as error:
        seen = f"The drafter {asked.model} cannot be used. {error.seen}"
        raise InspanError(error.cause, seen, error.fix) from None
    return drafter


def assistant_beside(
    settings: Settings, model: Path, target: ModelSpec, notify: Callable[[str], None]
) -> Assistant | None:
    """The first mtp-*.gguf that fits. Its name is its own, but no two Gemma 4s have one width."""
    problems = []
    for path in files_near(model, heads_among) if can_assist(target) and is_gguf(model) else ():
        try:
            checkpoint = GgufCheckpoint(path)
            if checkpoint.is_assistant:
                drafter = _read(path, checkpoint, SpeculativeConfig(), target)
                assert isinstance(drafter, Assistant)
                _check_ranks(settings, target)
                if settings.distributed_executor_backend == "ray" and settings.replica_size > 1:
                    seen = "Other machines may lack it. If none does, name it with --spec-model."
                    raise bad_setting(seen, "")
                checkpoint.tensors()
                return drafter
        except InspanError as error:
            problems.append(f"The drafter {path.name} is not used. {error.seen}")
    for problem in problems:
        notify(problem)
    return None


def _read(path: Path, own: Checkpoint, asked: SpeculativeConfig, target: ModelSpec) -> _Separate:
    config = own.drafter_config() if isinstance(own, GgufCheckpoint) else own.config()
    method = method_of(config)
    if asked.method == "eagle3" and config.get("num_hidden_layers", int, 0) == 1:
        method = method.replace("draft_model", "eagle3")  # some pass for a Llama of one layer
    if asked.method not in (None, method):
        seen = f"Its config is that of the method {method}, not {asked.method}."
        raise bad_setting(seen, "Leave the method out.")
    drafter: _Separate
    if method == "draft_model":
        drafter = DraftModel(str(path), read_spec(config.changed(vision_config=None)))
    elif method == "mtp":
        drafter = read_assistant(config, str(path), target)
    elif target.streams > 1:
        raise misfit(f"it reads one residual stream, and the model has {target.streams}")
    else:
        drafter = (read_dflash if method == "dflash" else read_eagle3)(config, str(path), target)
    scheme = read_scheme(config, asked.quantization, is_gguf(path))
    return replace(drafter, spec=replace(drafter.spec, quantisation=scheme))


def _check_ranks(settings: Settings, target: ModelSpec) -> None:
    """An assistant's queries need the cache, which a rank without heads does not have."""
    heads = min(one.mixer.heads for one in target.layers if isinstance(one.mixer, AttentionSpec))
    if settings.tensor_parallel_size > heads:
        seen = f"It needs some of the model's {heads} heads on every rank."
        raise bad_setting(seen, f"Lower --tensor-parallel-size to {heads}.")


def _check_draft_model(spec: ModelSpec, target: ModelSpec, length: int) -> None:
    if any(isinstance(layer.mixer, DeltaNetSpec | MambaSpec) for layer in spec.layers):
        raise bad_setting(
            "A draft model with recurrent layers cannot take its guesses back.",
            "Use the MTP head, or a dflash or eagle3 drafter.",
        )
    if spec.first_learned_position is not None and spec.max_length < length:
        seen = f"It has positions for {spec.max_length:,} tokens, and the context is {length:,}."
        raise bad_setting(seen, f"Add --max-model-len {spec.max_length}.")


def _check_tokens(path: Path, spec: ModelSpec, target: ModelSpec, theirs: Tokenizer | None) -> None:
    """With the same tokenizer, the target's table may have more padding."""
    if theirs and has_tokenizer(path) and spec.vocab_size <= target.vocab_size:
        own = Tokenizer(path)
        others = sum(own.piece(token) != theirs.piece(token) for token in range(target.vocab_size))
        if others > _MOST_RENAMED * target.vocab_size:
            raise misfit(f"{others:,} of the model's token ids mean something else to it")
    elif spec.vocab_size != target.vocab_size:
        raise misfit(f"it has {spec.vocab_size:,} tokens, and the model {target.vocab_size:,}")
