"""From the settings and the model to the `Speculation` that the engine gets."""

from collections.abc import Callable
from pathlib import Path

from inspan.core.errors import bad_setting
from inspan.core.model.spec import ModelSpec
from inspan.core.model.speculation import (
    MOST_DRAFTS,
    Assistant,
    Dflash,
    DrafterSpec,
    DraftModel,
    Eagle3,
    Lookup,
    Mtp,
    Speculation,
)
from inspan.core.settings import Settings, SpeculativeConfig
from inspan.families.gemma4_assistant import can_assist
from inspan.front.model.drafters import assistant_beside, open_drafter
from inspan.text.tokenizer import Tokenizer

_LOOKUP_DRAFTS, _DRAFTER_DRAFTS = 7, 4
_BESIDE_A_DRAFTER = Lookup(least=8)  # which guesses better than a short match does
_NAMES = {
    Lookup: "lookups",
    Mtp: "the MTP head",
    DraftModel: "a draft model",
    Assistant: "an assistant",
    Dflash: "a DFlash drafter",
    Eagle3: "an EAGLE-3 drafter",
}


def choose_speculation(
    settings: Settings,
    spec: ModelSpec,
    tokenizer: Tokenizer | None,
    notify: Callable[[str], None],
    path: Path | None = None,
) -> Speculation:
    """A drafter may be found beside the model's `path`."""
    if _why_off(settings) or spec.pooling:
        return Speculation()
    asked = settings.speculative_config or SpeculativeConfig()
    drafter: DrafterSpec | None
    is_own = asked.model in (None, settings.model)
    may_name_one = not asked.method or (asked.method == "mtp" and can_assist(spec))
    if asked.method in ("draft_model", "dflash", "eagle3") or (may_name_one and not is_own):
        drafter = open_drafter(settings, asked, spec, tokenizer, notify)
    else:
        drafter = _own_head(settings, asked, spec, path, notify)
    drafts = asked.num_speculative_tokens or _usual_drafts(drafter)
    if drafts > MOST_DRAFTS:
        notify(f"A step checks at most {MOST_DRAFTS} drafts for a request, not {drafts}.")
        drafts = MOST_DRAFTS
    is_bound = asked.enable_adaptive_verification or asked.method == "suffix"  # as in vLLM
    return Speculation(
        drafts,
        bool(asked.num_speculative_tokens) and not is_bound,
        _lookup(asked, drafter),
        drafter,
        _fixed_kept(settings, asked, drafts),
    )


def describe_speculation(settings: Settings, speculation: Speculation) -> str:
    if reason := _why_off(settings):
        unused = " --speculative-config is not used." if settings.speculative_config else ""
        return f"Speculative decoding is off, because of {reason}.{unused}"
    sources = [_NAMES[type(one)] for one in (speculation.drafter, speculation.lookup) if one]
    count = f"{'' if speculation.is_fixed else 'up to '}{speculation.drafts}"
    line = f"Speculative decoding: {count} drafts a step, from {' and '.join(sources)}."
    if speculation.fixed_kept is not None:
        line += f" Acceptance is fixed at {speculation.fixed_kept + 1} tokens a step."
    return line


def _why_off(settings: Settings) -> str:
    if not settings.speculation:
        return "--no-speculation"
    return "--pipeline-parallel-size" if settings.pipeline_parallel_size > 1 else ""


def _usual_drafts(drafter: DrafterSpec | None) -> int:
    if isinstance(drafter, Dflash):
        return min(drafter.block_size - 1, MOST_DRAFTS)
    return _DRAFTER_DRAFTS if drafter else _LOOKUP_DRAFTS


def _own_head(
    settings: Settings,
    asked: SpeculativeConfig,
    spec: ModelSpec,
    path: Path | None,
    notify: Callable[[str], None],
) -> Mtp | Assistant | None:
    if asked.model not in (None, settings.model) or asked.revision or asked.quantization:
        raise bad_setting(
            f"{asked.method or 'The default method'} drafts with no other model, "
            "and --speculative-config has a model, revision or quantization.",
            "Leave them out, or use the method draft_model, dflash or eagle3.",
        )
    if asked.method not in (None, "mtp"):
        return None
    if spec.mtp_layer:
        return Mtp()
    assistant = assistant_beside(settings, path, spec, notify) if path else None
    if asked.method and not assistant:
        seen = f"The speculative method is mtp, and {settings.model} has no head that Inspan runs."
        other = " Or name its assistant with --spec-model." * can_assist(spec)
        raise bad_setting(seen, f"Leave the method out, to draft by lookups.{other}")
    return assistant


def _lookup(asked: SpeculativeConfig, drafter: DrafterSpec | None) -> Lookup | None:
    """A drafter that was named works alone, unless a lookup's lengths are given too."""
    least = asked.prompt_lookup_min
    most = asked.prompt_lookup_max or asked.suffix_decoding_max_tree_depth
    if drafter and (asked.method or asked.model) and not (least or most):
        return None
    if least and most and least > most:
        seen = f"prompt_lookup_min is {least}, and the longest match may be {most}."
        raise bad_setting(seen, "Lower it, or raise prompt_lookup_max.")
    usual = _BESIDE_A_DRAFTER if drafter else Lookup()
    most = most or max(usual.most, least or 0)
    return Lookup(least or min(usual.least, most), most)


def _fixed_kept(settings: Settings, asked: SpeculativeConfig, drafts: int) -> int | None:
    length, is_synthetic = (
        asked.synthetic_acceptance_length,
        asked.rejection_sample_method == "synthetic",
    )
    if length is None and not is_synthetic:
        return None
    if length is None or not is_synthetic or length not in range(1, drafts + 2):
        raise bad_setting(
            "Fixed acceptance needs the rejection_sample_method synthetic, and a whole "
            f"synthetic_acceptance_length from 1 to {drafts + 1}.",
            "Give both, or neither.",
        )
    if settings.load_format != "dummy":
        raise bad_setting(
            "Fixed acceptance keeps wrong drafts, so it would spoil a real model's text.",
            "Add --load-format dummy for a benchmark, or leave it out.",
        )
    return int(length) - 1
