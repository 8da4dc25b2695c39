"""Published drafters, in their makers' layouts or the speculators format, and their fit."""

import re
from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import replace

from inspan.checkpoint.config import Config, Positive, Size
from inspan.checkpoint.files import damaged
from inspan.checkpoint.tensors import Tensors
from inspan.core.errors import InspanError, bad_setting
from inspan.core.model.spec import AttentionSpec, ModelSpec
from inspan.core.model.speculation import Convolution, Dflash, Eagle3, Selector
from inspan.families import qwen3
from inspan.families.common import require, unsupported
from inspan.families.dense import dense_decoder

WEIGHT_NAMES = {part: name.removeprefix("model.") for part, name in qwen3.WEIGHT_NAMES.items()} | {
    "merge": "fc",
    "merged_norm": "hidden_norm",
    "taps_norm": "input_norm",
    "tap_norm": "fc_norm.{layer}",
    "state_norm": "layers.{layer}.hidden_norm",
    "mixer_taps": "layers.{layer}.attention_conv.base_kernel",
    "mixer_tap_changes": "layers.{layer}.attention_conv.kernel_projection",
    "feed_forward_taps": "layers.{layer}.mlp_conv.base_kernel",
    "feed_forward_tap_changes": "layers.{layer}.mlp_conv.kernel_projection",
    "predecessors": "candidate_selector.predecessor_codebook",
    "successors": "candidate_selector.successor_codebook",
    "selector": "candidate_selector.hidden_projection",
}
_METHODS = {"dflash": "dflash", "dflash2": "dflash", "eagle3": "eagle3"}
ASSISTANTS = ("gemma4_assistant", "gemma4_unified_assistant")
_FOR_TRAINING = ("t2d", "verifier_")
_Token = Annotated[int, Meta(ge=0)]


def arrange(tensors: Tensors) -> Tensors:
    def spelled(name: str) -> str:
        name = name.removeprefix("model.").replace("midlayer.", "layers.0.")
        return re.sub(r"(base_kernel|_codebook)$", r"\1.weight", name)

    return {spelled(k): v for k, v in tensors.items() if not k.startswith(_FOR_TRAINING)}


def method_of(config: Config) -> str:
    if kind := config.get("speculators_model_type", str, None):
        if kind not in _METHODS:
            raise unsupported(f"{kind} drafters", f"Use one of: {', '.join(_METHODS)}.")
        return _METHODS[kind]
    if config.get("model_type", str, "") in ASSISTANTS:
        return "mtp"
    name = " ".join(config.get("architectures", list[str], [])).lower()
    if "dflash" in name or config.has("dflash_config"):
        return "dflash"
    return "eagle3" if "eagle3" in name or config.has("draft_vocab_size") else "draft_model"


def misfit(reason: str) -> InspanError:
    fix = "Use a drafter that was made for this model, or leave it out."
    return bad_setting(f"It does not fit the model: {reason}.", fix)


def read_dflash(config: Config, folder: str, target: ModelSpec) -> Dflash:
    own, depth = _flattened(config, "dflash_config"), len(target.layers)
    spec = _read_layers(own, target, qk_norm=True)
    if (made_for := own.get("num_target_layers", int, depth)) != depth:
        raise misfit(f"it was made for {made_for} layers, and the model has {depth}")
    is_causal = own.get("is_causal", bool, own.get("causal", bool, None))
    windows_are_causal = own.has("layer_types") and not own.get("use_swa", bool, False)
    if kind := config.get("speculators_model_type", str, None):
        taps = [index - 1 for index in own.get("aux_hidden_state_layer_ids", list[int])]
        windows_are_causal = not own.get("sliding_window_non_causal", bool, kind == "dflash2")
    else:
        count = len(spec.layers)
        spread = [round(1 + index * (depth - 4) / max(count - 1, 1)) for index in range(count)]
        taps = own.get("target_layer_ids", list[int], spread if count > 1 else [depth // 2])
    windows = [isinstance(one.mixer, AttentionSpec) and one.mixer.window > 0 for one in spec.layers]
    causal = [has and windows_are_causal if is_causal is None else is_causal for has in windows]
    drafter = Dflash(
        folder,
        spec,
        _checked_taps(taps, depth),
        own.get("draft_vocab_size", Size, spec.vocab_size),
        block_size=own.get("block_size", Annotated[int, Meta(ge=2)], 16),
        mask_token=own.get("mask_token_id", _Token),
        two_way=tuple(not one for one in causal),
        anchor_guesses=own.get("sample_from_anchor", bool, False),
        embedding_scale=own.get("input_embedding_scale", Positive, 1.0),
        logit_scale=own.get("output_multiplier", Positive, 1.0),
        logit_cap=own.get("final_logit_softcapping", float, 0.0),
    )
    if drafter.mask_token >= target.vocab_size:
        raise misfit(f"its mask token, {drafter.mask_token}, is outside the model's vocabulary")
    if not own.has("conv_kernel_size"):
        return drafter
    convolution = Convolution(own.get("conv_kernel_size", Size), own.get("conv_group_size", Size))
    selector = Selector(own.get("selector_rank", Size), own.get("selector_top_k", Size))
    if spec.hidden_size % convolution.group:
        raise damaged(config.path, "has a conv_group_size that does not divide its hidden_size")
    return replace(drafter, convolution=convolution, selector=selector)


def read_eagle3(config: Config, folder: str, target: ModelSpec) -> Eagle3:
    own, depth = _flattened(config, "eagle_config"), len(target.layers)
    is_wrapped = config.has("speculators_model_type")
    spec = _read_layers(own, target, qk_norm=own.get("model_type", str) == "qwen3")
    if len(spec.layers) > 1:
        raise unsupported("EAGLE-3 drafters of several layers")
    (layer,) = spec.layers
    assert isinstance(layer.mixer, AttentionSpec)
    layer = replace(layer, mixer=replace(layer.mixer, inputs=2 * spec.hidden_size))
    entered = own.get("eagle_aux_hidden_state_layer_ids", list[int], [2, depth // 2, depth - 3])
    return Eagle3(
        folder,
        replace(spec, layers=(layer,)),
        _checked_taps([index - 1 for index in entered], depth),
        own.get("draft_vocab_size", Size, spec.vocab_size),
        borrows_embedding=is_wrapped and not own.get("embed_requires_grad", bool, False),
        norms_residual=own.get("norm_before_residual", bool, is_wrapped),
        norms_all_taps=own.get("norm_before_fc", bool, False),
        norms_each_tap=own.get("fc_norm", bool, False),
        norms_feedback=own.get("norm_output", bool, False),
    )


def _flattened(config: Config, section: str) -> Config:
    """The layers' keys and the method's own, which each layout nests in its way."""
    layers, own = (
        config.get(key, dict[str, Any], {}) for key in ("transformer_layer_config", section)
    )
    return Config(config.path, config.as_dict() | layers | own)


def _read_layers(config: Config, target: ModelSpec, qk_norm: bool) -> ModelSpec:
    require(config, use_aux_hidden_state=True, is_neox_style=True, attention_sink_bias=False)
    for key in ("kv_lora_rank", "attention_value_scale", "markov_rank"):
        if config.has(key):
            raise unsupported(f"drafters with {key}")
    bias, ropes = config.get("attention_bias", bool, False), config.get("rope_parameters", dict, {})
    plain = config.changed(
        model_type="qwen3",
        layer_types=None,
        use_sliding_window=None,
        rope_parameters=ropes.get("sliding_attention", ropes),
    )
    spec = dense_decoder(
        plain,
        default_length=target.max_length,
        qkv_bias=bias,
        output_bias=bias,
        qk_norm=qk_norm,
        partial_rope=True,
    )
    widths = {spec.hidden_size, config.get("target_hidden_size", Size, spec.hidden_size)}
    if other := widths - {target.hidden_size}:
        raise misfit(f"its hidden size is {other.pop()}, and the model's {target.hidden_size}")
    if spec.vocab_size != target.vocab_size:
        raise misfit(f"it has {spec.vocab_size:,} tokens, and the model {target.vocab_size:,}")

    count, layer = len(spec.layers), spec.layers[0]
    assert isinstance(layer.mixer, AttentionSpec) and layer.mixer.rope
    kinds = config.get("layer_types", list[str], ["full_attention"] * count)
    if len(kinds) != count:
        raise damaged(config.path, f"has {len(kinds)} layer_types for {count} layers")
    slides = [kind == "sliding_attention" for kind in kinds]
    if config.get("use_swa", bool, False) and not any(slides):
        slides = [True] * count
    key = "swa_window_size" if config.has("swa_window_size") else "sliding_window"
    full = replace(layer.mixer, rope=replace(layer.mixer.rope, axis_pairs=()))
    mixers = [replace(full, window=config.get(key, Size)) if own else full for own in slides]
    return replace(spec, layers=tuple(replace(layer, mixer=mixer) for mixer in mixers))


def _checked_taps(taps: list[int], depth: int) -> tuple[int, ...]:
    if not taps or not all(0 <= tap < depth for tap in taps):
        raise misfit(f"it reads after layers {taps}, and the model's are 0 to {depth - 1}")
    return tuple(taps)
