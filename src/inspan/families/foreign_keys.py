"""Config keys that no family reads: those that would change the result, and the rest."""

import re
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from inspan.checkpoint.config import Config, Size
from inspan.core.model.spec import ModelSpec
from inspan.families import FAMILIES
from inspan.families.common import unsupported

# transformers or vLLM honours these in classes that do not declare them. Each maps to the value
# that changes nothing.
_HONOURED_ELSEWHERE: dict[str, Any] = {
    "is_causal": True,
    "per_layer_config": {},
    "logit_scale": 1,
    "rope_interleaved": False,
    "interleaved_sliding_window": None,
    "llama_4_scaling": None,
}
# For training, other tasks, tokens' names and other parts of Inspan, or implied by other keys.
_HARMLESS = re.compile(
    r"""_.*|.*(token_id|token_index|drop|dropout(_prob)?|_version|_stats|dtype)
    |id2label|label2id
    |(summary|router|init|mtp|unsloth|pretraining)_.*|initializer_range|problem_type|return_dict
    |(quantization|compression|vision|perceiver|transformers.js|is_llama)_config|is_decoder
    |output_(attentions|hidden_states|past|router_logits)|use_(cache|bfloat16|resampler)|prefix
    |torchscript|gradient_checkpointing|task_specific_params|reorder_and_upcast_attn|n_ctx
    |max_window_layers|use_sliding_window|chunk_size_feed_forward|max_sequence_length
    |(cache|attn)_implementation|experts_per_token|initial_context_length|language_model_only
    |vision_feature_layer|spatial_merge_size|projector_hidden_act|multimodal_projector_bias
    |audio_config|vision_soft_tokens_per_image
    |mm_tokens_per_image|scale_factor|pixel_shuffle_factor|vocab_size|hidden_size
    |do_sample|temperature|top_[kp]|(max|min)_length|num_beams|repetition_penalty""",
    re.VERBOSE,
)
_DUAL_CHUNKS = "dual_chunk_attention_config"


def refuse_foreign_keys(config: Config) -> None:
    family = FAMILIES.get(config.get("model_type", str, ""))
    own_keys = family.own_keys if family else ()
    for part in _parts(config):
        for key, neutral in _HONOURED_ELSEWHERE.items():
            if key not in own_keys and part.get(key, Any, neutral) != neutral:
                fix = (
                    f"Use another model. To run it without, set {key} to null with --hf-overrides."
                )
                raise unsupported(f"a config with {key} set to {part.get(key, Any)!r:.80}", fix)


def within_first_chunk(config: Config, spec: ModelSpec, notify: Callable[[str], None]) -> ModelSpec:
    """Dual chunk attention is ordinary attention until its second chunk begins."""
    chunks = next(filter(None, (part.section(_DUAL_CHUNKS) for part in _parts(config))), None)
    if chunks is None:
        return spec
    length = chunks.get("chunk_size", Size, 8192) - chunks.get("local_size", int, 1024)
    length = min(length, chunks.get("original_max_position_embeddings", Size, length))
    if length < 1:
        raise unsupported(_DUAL_CHUNKS)
    if length < spec.max_length:
        notify(
            f"This model's attention changes past {length:,} tokens ({_DUAL_CHUNKS}), "
            "so no longer sequence is served."
        )
    return replace(spec, max_length=min(length, spec.max_length))


def unread_keys(config: Config) -> list[str]:
    """Once its family has read it."""
    unread = {key for part in _parts(config) for key in part.unread()}
    unread -= {_DUAL_CHUNKS}
    if any(part.has("use_sliding_window") for part in _parts(config)):  # which decides
        unread -= {"sliding_window"}
    return sorted(key for key in unread if not _HARMLESS.fullmatch(key))


def _parts(config: Config) -> list[Config]:
    return [config, *filter(None, [config.section("text_config")])]
