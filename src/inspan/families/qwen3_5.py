"""Qwen3.5: three gated delta nets to each layer of gated attention."""

import re
from collections.abc import Callable, Mapping
from functools import partial

from msgspec.structs import replace

from inspan.checkpoint.config import Config, Size
from inspan.checkpoint.files import damaged
from inspan.checkpoint.tensors import Tensors
from inspan.core.model.spec import AttentionSpec, DeltaNetSpec, ModelSpec
from inspan.families import qwen3, qwen_vision
from inspan.families.common import Family, mixed_layers, require, unsupported
from inspan.families.dense import dense_decoder
from inspan.families.text_part import text_config
from inspan.families.towers import TEXT_ONLY, tower_config, tower_tensors

_DELTA_NET = "model.layers.{layer}.linear_attn"
WEIGHT_NAMES = {
    **qwen3.WEIGHT_NAMES,
    **qwen_vision.WEIGHT_NAMES,
    **dict.fromkeys(["delta_query", "delta_key", "delta_value"], f"{_DELTA_NET}.in_proj_qkv"),
    **dict.fromkeys(["query_filter", "key_filter", "value_filter"], f"{_DELTA_NET}.conv1d"),
    "output_gate": f"{_DELTA_NET}.in_proj_z",
    "write_gate": f"{_DELTA_NET}.in_proj_b",
    "decay_gate": f"{_DELTA_NET}.in_proj_a",
    "log_rates": f"{_DELTA_NET}.A_log",
    "decay_bias": f"{_DELTA_NET}.dt_bias",
    "delta_norm": f"{_DELTA_NET}.norm",
    "delta_output": f"{_DELTA_NET}.out_proj",
}
# Some releases of transformers repeat it, and put it before the tower's names too.
_TEXT_PREFIX = re.compile(r"^model\.(language_model\.)+")
_MOST_DELTA_HEAD_SIZE = 128  # the kernels hold a head's whole memory in registers
_MOST_TAPS = 16


def mtp_names(names: Mapping[str, str]) -> dict[str, str]:
    return {part: name.replace("model.", "mtp.", 1) for part, name in names.items()} | {
        "mtp_token_norm": "mtp.pre_fc_norm_embedding",
        "mtp_state_norm": "mtp.pre_fc_norm_hidden",
        "mtp_input": "mtp.fc",
    }


def read_spec(config: Config) -> ModelSpec:
    config = config.with_defaults(head_dim=256, partial_rotary_factor=0.25)
    require(config, attn_output_gate=True)
    for key in ("rope_parameters", "rope_scaling"):
        require(config.section(key) or config, mrope_interleaved=True)
    bias = config.get("attention_bias", bool, False)
    spec = dense_decoder(
        config,
        default_length=32768,
        qkv_bias=bias,
        output_bias=bias,
        qk_norm=True,
        partial_rope=True,
    )
    layer = spec.layers[0]
    assert isinstance(layer.mixer, AttentionSpec) and layer.mixer.rope
    rope = replace(layer.mixer.rope, axis_pairs=layer.mixer.rope.axis_pairs or (11, 11, 10))
    full = replace(layer, mixer=replace(layer.mixer, rope=rope, output_gate=True))
    linear = replace(layer, mixer=_read_delta_net(config))
    period = config.get("full_attention_interval", Size, 4)
    layers = mixed_layers(config, full, linear, "linear_attention", period)
    mtp_layer = full if config.get("mtp_num_hidden_layers", int, 0) > 0 else None
    return replace(spec, layers=layers, norm="rms_plus_one", mtp_layer=mtp_layer)


def _read_delta_net(config: Config) -> DeltaNetSpec:
    net = DeltaNetSpec(
        key_heads=config.get("linear_num_key_heads", Size, 16),
        value_heads=config.get("linear_num_value_heads", Size, 32),
        key_size=config.get("linear_key_head_dim", Size, 128),
        value_size=config.get("linear_value_head_dim", Size, 128),
        taps=config.get("linear_conv_kernel_dim", Size, 4),
    )
    if net.value_heads % net.key_heads:
        problem = f"shares {net.key_heads} key heads unevenly among {net.value_heads} value heads"
        raise damaged(config.path, problem)
    if (size := max(net.key_size, net.value_size)) > _MOST_DELTA_HEAD_SIZE:
        raise unsupported(f"delta-net heads of size {size}, only up to {_MOST_DELTA_HEAD_SIZE}")
    if net.taps > _MOST_TAPS:
        raise unsupported(f"a convolution over {net.taps} tokens, only up to {_MOST_TAPS}")
    if (gate := config.get("output_gate_type", str, "silu")) not in ("silu", "swish"):
        raise unsupported(f"a delta net with the output gate {gate!r}")
    return net


def read_with_images(read_text: Callable[[Config], ModelSpec], config: Config) -> ModelSpec:
    spec = read_text(text_config(config))
    tied = config.get("tie_word_embeddings", bool, spec.tied_embeddings)
    vision = qwen_vision.read_vision(config)
    if vision and tower_config(config).get("deepstack_visual_indexes", list[int], []):
        raise unsupported("a tower that feeds several layers of this family", TEXT_ONLY)
    return replace(spec, tied_embeddings=tied, vision=vision)


def arrange(tensors: Tensors) -> Tensors:
    """Either class may be saved with either prefix."""
    tensors = {_TEXT_PREFIX.sub("model.", name): tensor for name, tensor in tensors.items()}
    arranged = tower_tensors(tensors)
    for name, tensor in tensors.items():
        if not name.startswith("model.visual."):
            suffix = ".weight" if name.endswith((".A_log", ".dt_bias")) else ""
            arranged[name + suffix] = tensor
    return arranged


FAMILY = Family(
    "qwen3_5_text", "Qwen3_5ForCausalLM", read_spec, WEIGHT_NAMES, arrange, mtp_names(WEIGHT_NAMES)
)
WITH_IMAGES = Family(
    "qwen3_5",
    "Qwen3_5ForConditionalGeneration",
    partial(read_with_images, read_spec),
    WEIGHT_NAMES,
    arrange,
    FAMILY.mtp_names,
)
