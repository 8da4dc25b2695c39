"""Qwen3.8-Flash-Next: Qwen3.5 with several streams, an indexer and a table of n-grams."""

from dataclasses import replace

from inspan.checkpoint.config import Config, Size
from inspan.checkpoint.files import damaged, unsupported_in
from inspan.checkpoint.gguf.architectures import delta_nets
from inspan.checkpoint.gguf.architectures.common import Architecture, Keys, Values
from inspan.checkpoint.tensors import StoredTensor, Tensors, joined

_QWEN3_5 = delta_nets.ARCHITECTURES["qwen35moe"]
_OF_A_MIX = {
    "norm": "hc_norm",
    "down": "input_mix_weight_down",
    "up": "input_mix_weight_up",
    "inject": "block_inject_weight",
}


def _mix(part: str, module: str) -> dict[str, str]:
    return {f"{part}_{own}": f"{module}.{name}" for own, name in _OF_A_MIX.items()}


_NAMES = {
    **_QWEN3_5.names,
    **_mix("hc_attn", "attn_hyper_connection"),
    **_mix("hc_ffn", "mlp_hyper_connection"),
    **{f"indexer.{part}_proj": f"self_attn.indexer.{part}_proj" for part in "qk"},
    **{f"indexer.{part}_norm": f"self_attn.indexer.{part}_layernorm" for part in "qk"},
    **{f"ple_{part}": f"ple.{part}_proj" for part in ("key", "value")},
    **{f"ple_{part}": f"ple.{part}" for part in ("norm_key", "norm_query", "norm_conv", "conv1d")},
}
_TABLE = "per_layer_token_embd.weight"
_OUTER_NAMES = _mix("output_hc", "model.hyper_connection_mixer") | {_TABLE: _TABLE}
_MTP_HEAD = {**_QWEN3_5.mtp_names, **_mix("nextn.hc_head", "mtp.hyper_connection_mixer")}
_HASHES = {
    "layer_multipliers": "layer_multipliers",
    "head_offsets": "ngram_heads_offsets",
    "head_vocab_sizes": "ngram_heads_vocab_sizes",
}


def _config(keys: Keys, common: Values) -> Values:
    return {
        **_QWEN3_5.config(keys, common),
        "output_gate_type": "sigmoid",  # which no file says
        "hc_count": keys("hyper_connection.count", Size),
        "hc_lowrank": keys("hyper_connection.low_rank", Size),
        "indexer_n_heads": keys("attention.indexer.head_count", Size),
        "indexer_head_dim": keys("attention.indexer.key_length", Size),
        "indexer_budget": keys("attention.indexer.top_k", Size),
        "indexer_compress_ratio": max(keys.by_layer("attention.compress_ratios")),
        **(_ngrams(keys, common) if keys("ple.layers", list[int], []) else {}),
    }


def _ngrams(keys: Keys, common: Values) -> Values:
    path, table = keys.header.metadata.path, keys.header.tensors.get(_TABLE)
    layer, *others = keys("ple.layers", list[int])
    if others or not table:
        raise unsupported_in(path, "a table of n-grams that it does not hold")
    order, heads = keys("ple.ngram_size", Size), keys("ple.heads_per_ngram", Size)
    return {
        "ple_layer_ids": [layer + 1],
        "ngram_size": order,
        "heads_per_ngram": heads,
        "ple_embed_dim": (order - 1) * heads * table.shape[-1],
        "ple_conv_kernel_size": keys("ple.conv_kernel", Size),
        "eos_token_id": [keys("ple.eos_token_id", int), *common["eos_token_id"]],  # ends n-grams
    }


def _converted(part: str, tensor: StoredTensor, config: Config) -> StoredTensor:
    if part.startswith("ple_norm"):
        return replace(tensor, encoding="plus_one")
    return _QWEN3_5.converted(part, tensor, config)


def _fused_rows(part: str, is_recurrent: bool, config: Config) -> dict[str, int]:
    if (mix := part.removesuffix("_down_inject")) == part:
        return _QWEN3_5.fused_rows(part, is_recurrent, config)
    rank, streams = config.get("hc_lowrank", Size), config.get("hc_count", Size)
    return {f"{mix}_down": rank, f"{mix}_inject": streams}


def _rearranged(tensors: Tensors, keys: Keys) -> Tensors:
    own = dict(tensors)
    for name in filter(lambda name: name.endswith(".indexer.q_proj.weight"), tensors):
        parts = own.pop(name), own.pop(name.replace(".q_proj.", ".k_proj."), None)
        own[name.replace(".q_proj.", ".index_qk_proj.")] = joined(*parts, "indexer.q_proj")
    if both := own.pop("mtp.fc.weight", None):
        own["mtp.fc_embedding.weight"], own["mtp.fc_hidden.weight"] = _side_by_side(both)
    for layer in keys("ple.layers", list[int], []):
        module = f"model.layers.{layer}.ple.ple_embedding"
        own[f"{module}.ngram_embedding.weight"] = own.pop(_TABLE)
        for key, name in _HASHES.items():
            own[f"{module}.{name}"] = keys.longs(f"ple.{key}")
    return own


def _side_by_side(both: StoredTensor) -> tuple[StoredTensor, StoredTensor]:
    if len(both.shape) != 2 or both.shape[1] % (2 * both.block.values):
        raise damaged(both.path, f"gives nextn.eh_proj the shape {list(both.shape)}")
    rows, columns = both.shape
    left = replace(both, shape=(rows, columns // 2), size=both.size // 2, strides=both.steps)
    return left, replace(left, offset=left.offset + both.steps[0] // 2)


ARCHITECTURES = {
    "qwen4exp": Architecture(
        "qwen4_exp_text",
        _NAMES,
        _config,
        _converted,
        _OUTER_NAMES,
        _MTP_HEAD,
        _fused_rows,
        _rearranged,
        first_norm="hc_attn_norm",
    )
}
