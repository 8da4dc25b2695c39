"""Qwen4 and Qwen3.8-Flash-Next: Qwen3.5's layers between several streams, with indexed attention.

Those with experts may also add embeddings of n-grams.
"""

import re
from collections.abc import Callable
from functools import partial

from msgspec.structs import asdict, replace

from inspan.checkpoint.config import Config, Size
from inspan.checkpoint.files import damaged
from inspan.checkpoint.tensors import Tensors
from inspan.core.model.spec import (
    AttentionSpec,
    DeltaNetSpec,
    IndexedAttentionSpec,
    IndexerSpec,
    LayerSpec,
    ModelSpec,
    NgramsSpec,
    StreamMixSpec,
)
from inspan.families import qwen3_5, qwen3_5_moe
from inspan.families.common import Family, check_indexer, require, unsupported

_LAYER = "model.layers.{layer}"
_MIXES = {
    "mixer": f"{_LAYER}.attn_hyper_connection",
    "feed_forward": f"{_LAYER}.mlp_hyper_connection",
    "final": "model.hyper_connection_mixer",
}
_OF_A_MIX = {
    "norm": "hc_norm",
    "mix_down": "input_mix_weight_down",
    "mix_up": "input_mix_weight_up",
    "sharing": "block_inject_weight",
}
WEIGHT_NAMES = {
    **qwen3_5_moe.WEIGHT_NAMES,
    **{f"{m}_{p}": f"{mix}.{name}" for m, mix in _MIXES.items() for p, name in _OF_A_MIX.items()},
    "index_inputs": f"{_LAYER}.self_attn.indexer.index_qk_proj",
    "index_query_norm": f"{_LAYER}.self_attn.indexer.q_layernorm",
    "index_key_norm": f"{_LAYER}.self_attn.indexer.k_layernorm",
    "ngram_table": f"{_LAYER}.ple.ple_embedding",
    "ngram_keys": f"{_LAYER}.ple.key_proj",
    "ngram_value": f"{_LAYER}.ple.value_proj",
    "ngram_key_norm": f"{_LAYER}.ple.norm_key",
    "ngram_query_norm": f"{_LAYER}.ple.norm_query",
    "ngram_filter_norm": f"{_LAYER}.ple.norm_conv",
    "ngram_filter": f"{_LAYER}.ple.conv1d",
}
MTP_NAMES = qwen3_5.mtp_names(WEIGHT_NAMES) | {
    "mtp_token_input": "mtp.fc_embedding",
    "mtp_state_input": "mtp.fc_hidden",
}
_TABLE = re.compile(r"(?<=\.ple_embedding\.)ngram_embedding\.(?:(shard_\d+)\.weight|weight|(.+))$")
# The files hold the hashes that the first four lead to.
_IDLE = (
    *("seed", "ngram_vocab_size_base", "make_ngram_vocab_size_divisible_by", "split_ngram_parts"),
    *("number_of_conv_states", "mtp"),
)
_INDEXED = ("indexed_attention", "qwen_sparse_attention")  # as releases of transformers save it
_MOST_STREAMS, _MOST_ORDER, _MOST_TAPS = 8, 8, 16


def read_spec(config: Config, has_experts: bool) -> ModelSpec:
    gate = config.get("output_gate_type", str, "silu")
    types = config.get("layer_types", list[str], None)
    require(config, mtp_use_dedicated_embeddings=False)
    usual = config.changed(
        output_gate_type=None if gate == "sigmoid" else gate,
        layer_types=types and ["full_attention" if kind in _INDEXED else kind for kind in types],
        mtp_num_hidden_layers=config.get(
            "num_mtp_layers", int, config.get("mtp_num_hidden_layers", int, 0)
        ),
    )
    spec = qwen3_5_moe.read_spec(usual) if has_experts else qwen3_5.read_spec(usual)
    streams, rank = config.get("hc_count", Size, 4), config.get("hc_lowrank", Size, 320)
    if not 1 < streams <= _MOST_STREAMS:
        raise unsupported(f"this family with an hc_count of {streams}, only 2 to {_MOST_STREAMS}")
    ngrams = _read_ngrams(config, spec) if has_experts else {}

    def adapted(layer: LayerSpec, *before: NgramsSpec) -> LayerSpec:
        mixer = layer.mixer
        if isinstance(mixer, DeltaNetSpec):
            mixer = replace(mixer, sigmoid_gate=gate == "sigmoid")
        elif isinstance(mixer, AttentionSpec):
            mixer = _with_indexer(config, mixer, 4 if has_experts else 16)
        mixes = StreamMixSpec("mixer", rank), StreamMixSpec("feed_forward", rank)
        return replace(layer, mixer=mixer, before=(*before, mixes[0]), between=mixes[1:])

    return replace(
        spec,
        layers=tuple(adapted(one, *ngrams.get(n, ())) for n, one in enumerate(spec.layers, 1)),
        mtp_layer=adapted(spec.mtp_layer) if spec.mtp_layer else None,
        streams=streams,
        final_mix=StreamMixSpec("final", rank),
    )


def _with_indexer(config: Config, usual: AttentionSpec, default_heads: int) -> IndexedAttentionSpec:
    if config.get("indexer_kv_heads", Size, 1) != 1:
        raise unsupported("an indexer with more than one key head")
    indexer = IndexerSpec(
        heads=config.get("indexer_n_heads", Size, default_heads),
        size=config.get("indexer_head_dim", Size, 256),
        budget=config.get("indexer_budget", Size, 2048),
        group=config.get("indexer_compress_ratio", Size, 4),
    )
    assert usual.rope
    check_indexer(config, indexer, int(usual.head_size * usual.rope.share))
    return IndexedAttentionSpec(**asdict(usual), indexer=indexer)


def _read_ngrams(config: Config, spec: ModelSpec) -> dict[int, tuple[NgramsSpec]]:
    """By the layers' numbers, which count from one."""
    order, taps = config.get("ngram_size", Size, 3), config.get("ple_conv_kernel_size", Size, 4)
    heads = (order - 1) * config.get("heads_per_ngram", Size, 8)
    size = config.get("ple_embed_dim", Size, spec.hidden_size)
    for key in _IDLE:
        config.has(key)
    if not (numbers := config.get("ple_layer_ids", list[Size], [])):
        return {}
    ends = config.get("eos_token_id", int | list[int])
    if not heads or size % heads or max(numbers) > len(spec.layers) or ends == []:
        raise damaged(config.path, "has n-gram settings that do not fit each other or its layers")
    if order > _MOST_ORDER or taps > _MOST_TAPS or spec.vocab_size >= 2**24:
        raise unsupported(f"n-grams of {order} among {spec.vocab_size} tokens, with {taps} taps")
    end_token = ends[0] if isinstance(ends, list) else ends
    return dict.fromkeys(numbers, (NgramsSpec(order, heads, size, taps, end_token),))


def arrange(tensors: Tensors) -> Tensors:
    """A table's shards, or the whole of it as the first, go beside its hashes."""
    return {
        _TABLE.sub(lambda match: match[1] or match[2] or "shard_0", name): tensor
        for name, tensor in qwen3_5_moe.arrange(tensors).items()
    }


def stays_on_disk(stored_name: str) -> bool:
    return bool(_TABLE.search(stored_name))


def _both(model_type: str, name: str, read: Callable[[Config], ModelSpec]) -> list[Family]:
    with_images = partial(qwen3_5.read_with_images, read)
    rest = WEIGHT_NAMES, arrange, MTP_NAMES
    return [
        Family(f"{model_type}_text", f"{name}ForCausalLM", read, *rest),
        Family(model_type, f"{name}ForConditionalGeneration", with_images, *rest),
    ]


FAMILIES = (
    *_both("qwen4", "Qwen4", partial(read_spec, has_experts=False)),
    *_both("qwen4_exp", "Qwen4Exp", partial(read_spec, has_experts=True)),
    *_both("qwen4_moe", "Qwen4Moe", partial(read_spec, has_experts=True)),
)
