"""What a family is, and the readers and refusals that all of them use."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from inspan.checkpoint.config import Config, Size
from inspan.checkpoint.files import damaged
from inspan.checkpoint.tensors import Tensors
from inspan.core.errors import Cause, InspanError
from inspan.core.model.spec import Activation, ExpertsSpec, IndexerSpec, LayerSpec, ModelSpec
from inspan.core.settings import DTYPE_NAMES, Dtype

MAX_HEAD_SIZE = 256
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "relu": "relu",
    "relu2": "squared_relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    read_spec: Callable[[Config], ModelSpec]
    weight_names: Mapping[str, str]
    arrange: Callable[[Tensors], Tensors] = dict  # from the files' tensors to those that are named
    mtp_names: Mapping[str, str] | None = None  # of a head that drafts tokens
    own_keys: tuple[str, ...] = ()  # config keys that it honours, and that other families refuse
    spare_prefixes: Callable[[ModelSpec], tuple[str, ...]] = lambda _: ()  # of tensors never used


def unsupported(feature: str, fix: str = "Use a model without it.") -> InspanError:
    return InspanError(Cause.MODEL_UNSUPPORTED, f"Inspan does not run {feature}.", fix)


def check_head_size(head_size: int, most: int = MAX_HEAD_SIZE) -> None:
    if head_size % 2 or not 0 < head_size <= most:
        raise unsupported(f"heads of size {head_size}, only even sizes up to {most}")


def check_indexer(config: Config, indexer: IndexerSpec, turning: int) -> None:
    """`turning` is how many of a head's values the rope takes."""
    heads, size, group = indexer.heads, indexer.size, indexer.group
    if indexer.budget % group:
        raise damaged(config.path, f"selects {indexer.budget} tokens in groups of {group}")
    if turning > size:
        raise damaged(config.path, f"has a rope on {turning} of the indexer's {size} values")
    if heads > 64 or size > MAX_HEAD_SIZE or heads * size > 64 * 128 or group > 16:
        raise unsupported(f"an indexer with {heads} heads of size {size} and groups of {group}")


def read_dtype(config: Config) -> Dtype:
    name = config.get("dtype", str, config.get("torch_dtype", str, "float32"))
    return DTYPE_NAMES.get(name, "float32")


def read_activation(config: Config, key: str) -> Activation:
    name = config.get(key, str)
    if name not in _ACTIVATIONS:
        raise unsupported(f"the activation {name!r}")
    return _ACTIVATIONS[name]


def require(config: Config, **values: bool) -> None:
    """Switches that Inspan runs in only one position, which is also their default."""
    for key, value in values.items():
        if config.get(key, bool, value) != value:
            raise unsupported(f"this family with {key} set to {str(not value).lower()}")


def read_experts(config: Config, width: int, renormalise: bool) -> ExpertsSpec:
    count = config.get("num_experts", Size, None) or config.get("num_local_experts", Size)
    active = config.get("num_experts_per_tok", Size)
    if active > count:
        raise damaged(config.path, f"gives each token {active} of only {count} experts")
    return ExpertsSpec(count, active, width, renormalise)


def mixed_layers(
    config: Config, full: LayerSpec, other: LayerSpec, other_type: str, period: int
) -> tuple[LayerSpec, ...]:
    types = read_layer_types(config, other_type, period)
    return tuple(other if kind == other_type else full for kind in types)


def read_layer_types(config: Config, other_type: str, period: int) -> list[str]:
    """As `layer_types` lists them. Without that, the last of each period has full attention."""
    count = config.get("num_hidden_layers", Size)
    usual = [other_type if (index + 1) % period else "full_attention" for index in range(count)]
    types: list[str] = config.get("layer_types", list[str], usual)
    if len(types) != count:
        raise damaged(config.path, f"has {len(types)} layer_types for {count} layers")
    if unknown := sorted(set(types) - {"full_attention", other_type}):
        raise damaged(config.path, f"has {unknown[0]!r} in layer_types, which this family lacks")
    return types
