"""Experts and MTP heads as DeepSeek lays them out, and GLM and Kimi after it."""

import re
from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from inspan.checkpoint.config import Config, Positive, Size
from inspan.checkpoint.files import damaged
from inspan.checkpoint.tensors import Tensors
from inspan.core.model.spec import ExpertsSpec, ModelSpec
from inspan.families.common import read_experts, unsupported

_MLP = "model.layers.{layer}.mlp"
EXPERT_NAMES = {
    "router": f"{_MLP}.gate",
    "score_bias": f"{_MLP}.gate.e_score_correction_bias",
    **{f"expert_{p}": f"{_MLP}.experts.{{expert}}.{p}_proj" for p in ("gate", "up", "down")},
    **{f"shared_{p}": f"{_MLP}.shared_experts.{p}_proj" for p in ("gate", "up", "down")},
}
_LAYER = re.compile(r"model\.layers\.(\d{1,9})\.(.+)")
_Count = Annotated[int, Meta(ge=0, lt=2**31)]


def read_routed_experts(config: Config, sigmoid: bool = True) -> ExpertsSpec:
    """A sigmoid comes with a score bias. The class decides on it, and the config must agree."""
    scoring = "sigmoid" if sigmoid else "softmax"
    methods = ["noaux_tc"] if sigmoid else ["greedy", "group_limited_greedy"]
    if (named := config.get("scoring_func", str, scoring)) != scoring:
        raise unsupported(f"this family with the scoring_func {named!r}")
    if (method := config.get("topk_method", str, methods[0])) not in methods:
        raise unsupported(f"this family with the topk_method {method!r}")
    width, count = config.get("moe_intermediate_size", Size), config.get("n_routed_experts", Size)
    renormalise = config.get("norm_topk_prob", bool, sigmoid)
    experts = replace(
        read_experts(config.changed(num_experts=count), width, renormalise),
        shared_width=width * config.get("n_shared_experts", _Count, 0),
        shared_gated=False,
        sigmoid=sigmoid,
        score_bias=sigmoid,
        scale=config.get("routed_scaling_factor", Positive, 1.0),
    )
    groups, kept = config.get("n_group", Size, 1), config.get("topk_group", Size, 1)
    if method == "greedy" or groups == kept:
        return experts
    size = count // groups
    if count % groups or kept > groups or kept * size < experts.active or size < 1 + sigmoid:
        problem = f"takes {experts.active} of {count} experts from {kept} of {groups} groups"
        raise damaged(config.path, problem, "Correct n_group and topk_group.")
    return replace(experts, groups=groups, active_groups=kept)


def with_routed_experts(config: Config, dense: ModelSpec, sigmoid: bool = True) -> ModelSpec:
    """In every layer past the first `first_k_dense_replace`."""
    if config.get("moe_layer_freq", int, 1) != 1:
        raise unsupported("experts in only every few layers in this family")
    experts = read_routed_experts(config, sigmoid)
    first = config.get("first_k_dense_replace", _Count, 0)
    sparse = (replace(layer, feed_forward=experts) for layer in dense.layers[first:])
    return replace(dense, layers=(*dense.layers[:first], *sparse))


def with_listed_experts(config: Config, dense: ModelSpec) -> ModelSpec:
    """Where `mlp_layer_types` says, if the config has that."""
    usual, count = with_routed_experts(config, dense), len(dense.layers)
    if (types := config.get("mlp_layer_types", list[str], None)) is None:
        return usual
    layer = dense.layers[0]
    by_type = {"dense": layer, "sparse": replace(layer, feed_forward=read_routed_experts(config))}
    if len(types) != count or set(types) - by_type.keys():
        raise damaged(config.path, f"needs dense or sparse in mlp_layer_types, {count} times")
    return replace(dense, layers=tuple(by_type[kind] for kind in types))


def with_mtp_head(config: Config, spec: ModelSpec) -> ModelSpec:
    """Its layer is like the model's last. Of several, the first makes every draft."""
    count = config.get("num_nextn_predict_layers", _Count, config.get("num_mtp_layers", _Count, 0))
    return replace(spec, mtp_layer=spec.layers[-1] if count else None)


def mtp_names(names: Mapping[str, str]) -> dict[str, str]:
    return {part: f"mtp.{name.removeprefix('model.')}" for part, name in names.items()} | {
        "mtp_token_norm": "mtp.layers.0.enorm",
        "mtp_state_norm": "mtp.layers.0.hnorm",
        "mtp_input": "mtp.layers.0.eh_proj",
        "final_norm": "mtp.layers.0.shared_head.norm",
    }


def arrange(tensors: Tensors) -> Tensors:
    """The score bias is stored as a bare buffer, and MTP heads as further layers."""
    layers = {name: match for name in tensors if (match := _LAYER.fullmatch(name))}
    heads = sorted(int(match[1]) for match in layers.values() if match[2] == "enorm.weight")
    arranged = {}
    for name, tensor in tensors.items():
        if (match := layers.get(name)) and int(match[1]) in heads:
            name = f"mtp.layers.{heads.index(int(match[1]))}.{match[2]}"
        arranged[name + ".weight" * name.endswith(".e_score_correction_bias")] = tensor
    return arranged
