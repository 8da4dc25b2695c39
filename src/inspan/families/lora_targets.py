"""The matrices of a model that a LoRA adapter may change."""

from typing import NamedTuple

from inspan.core.model.spec import (
    AttentionSpec,
    BorrowedAttentionSpec,
    DeltaNetSpec,
    ExpertsBesideMlpSpec,
    ExpertsSpec,
    GatedMlpSpec,
    LatentAttentionSpec,
    ModelSpec,
    PlainMlpSpec,
)
from inspan.families import FAMILIES

Shape = tuple[int, int]  # outputs and inputs


class Target(NamedTuple):
    layer: int
    parts: list[str]  # all that are cut from it
    shape: Shape


def lora_targets(spec: ModelSpec) -> dict[str, Target]:
    """By the family's name for each."""
    names, targets = FAMILIES[spec.family].weight_names, dict[str, Target]()
    for index, layer in enumerate(spec.layers):
        for block in layer.blocks:
            for part, shape in _shapes(block, spec.hidden_size).items():
                module = names[part].format(layer=index)
                targets.setdefault(module, Target(index, [], shape)).parts.append(part)
    return targets


def _shapes(block: object, hidden: int) -> dict[str, Shape]:
    """Of the parts for which the block declares a `Projection`, as they are stored."""
    match block:
        case AttentionSpec():
            queries, keys = block.heads * block.head_size, block.kv_heads * block.head_size
            return {
                "query": (queries * (1 + block.output_gate), hidden),
                "key": (keys, hidden),
                "key_as_value" if block.keys_as_values else "value": (keys, hidden),
                "attention_output": (hidden, queries),
            }
        case BorrowedAttentionSpec(attention=like):
            queries = like.heads * like.head_size
            return {"query": (queries, hidden), "attention_output": (hidden, queries)}
        case LatentAttentionSpec(query_rank=rank):
            queries = block.heads * (block.plain_size + block.rotary_size)
            in_two = {"query_down": (rank, hidden), "query_up": (queries, rank)}
            return (in_two if rank else {"query": (queries, hidden)}) | {
                "latent_down": (block.latent_size + block.rotary_size, hidden),
                "attention_output": (hidden, block.heads * block.value_size),
            }
        case DeltaNetSpec():
            values = block.value_heads * block.value_size
            channels = 2 * block.key_heads * block.key_size + values
            inputs = {
                **dict.fromkeys(["delta_query", "delta_key", "delta_value"], (channels, hidden)),
                "output_gate": (values, hidden),
                **dict.fromkeys(["write_gate", "decay_gate"], (block.value_heads, hidden)),
            }
            is_reordered = block.fused_inputs or block.fused_gates
            return ({} if is_reordered else inputs) | {"delta_output": (hidden, values)}
        case GatedMlpSpec(width=width):
            return {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
        case PlainMlpSpec(width=width):
            return {"up": (width, hidden), "down": (hidden, width)}
        case ExpertsSpec(shared_width=width) if width:
            firsts = ["shared_up"] if block.plain else ["shared_gate", "shared_up"]
            return dict.fromkeys(firsts, (width, hidden)) | {"shared_down": (hidden, width)}
        case ExpertsBesideMlpSpec(mlp=mlp):
            return _shapes(mlp, hidden)
    return {}
