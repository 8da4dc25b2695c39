"""What a card must keep beside weights that do not all fit it. Pure.

Which weights move is decided before they are loaded, so from estimates. The cache of experts is
sized later, from what the largest step has left.
"""

from msgspec.structs import replace

from inspan.core.model.spec import ExpertsSpec, ModelSpec, NoBlock
from inspan.core.model.speculation import DraftModel, Mtp
from inspan.core.protocol.messages import Model, Opened
from inspan.core.protocol.pools import Costs, Full, Keeps, Memory, StepLimits, Window
from inspan.core.settings import DEFAULT_GPU_SHARE, Settings
from inspan.scheduler.offload import Inventory, Room
from inspan.scheduler.sizing import (
    ample_working_bytes,
    cache_bytes,
    default_step_tokens,
    working_bytes,
)

PageBytes = list[tuple[Keeps, int]]
_CACHE_SHARE = 1 / 8  # of the card, for the KV cache
_DENSE_CONTEXT = 8192  # tokens; there, every step copies as much more as the KV cache takes
_STATES = 8
_USUAL_LEAST_ROOM = 3 << 29
_USUAL_BUFFER_SHARE = 1 / 32  # of the weights: about a layer


def estimate_room(
    settings: Settings,
    model: Model,
    inventory: Inventory,
    page_bytes: PageBytes,
    memory: Memory,
    host: int,
) -> Room:
    """`memory` is from before any weights were loaded."""
    spec, drafter, ranks = model.spec, model.speculation.drafter, settings.tensor_parallel_size
    card = _card_bytes(settings, memory)
    # A CPU stage sets the size of a step.
    device = Opened(spec.dtype, "cpu" if settings.cpu_stages else "discrete", memory.total, False)
    usual, paging = (
        settings.max_num_batched_tokens or default_step_tokens(replace(device, pages_experts=pages))
        for pages in (False, bool(inventory.experts))
    )
    least = working_bytes(settings, spec, usual)  # so that nothing moves if all may fit
    more = ample_working_bytes(settings, spec, paging, card) - least
    if isinstance(drafter, Mtp):
        alike = sum(not isinstance(layer.feed_forward, NoBlock) for layer in spec.layers)
        least += (usual_layer := inventory.total * settings.pipeline_parallel_size // alike)
        more += max(_unquantised_head_bytes(spec) // ranks - usual_layer, 0)
    elif drafter:
        own, tables = drafter.spec, 1 + isinstance(drafter, DraftModel)
        rows = 16 * len(own.layers) * own.hidden_size + tables * own.vocab_size
        more += 2 * rows * own.hidden_size // ranks
    length = spec.max_length if inventory.experts else min(spec.max_length, _DENSE_CONTEXT)
    sequences = settings.max_num_seqs if inventory.experts else 1
    cache = _kv_cache_bytes(settings, page_bytes, card, length, sequences, paging)
    return Room(card, host, least, least + more + cache, more)


def expert_cache_bytes(settings: Settings, limits: StepLimits, costs: Costs) -> int:
    """All that the KV cache can do without. `costs` were measured with no expert cached."""
    memory, length, tokens = costs.memory, limits.max_model_len, limits.max_num_batched_tokens
    card = _card_bytes(settings, replace(memory, free=memory.total))
    cache = _kv_cache_bytes(settings, costs.page_bytes, card, length, limits.max_num_seqs, tokens)
    return cache_bytes(settings, memory) - costs.image_bytes - cache


def usual_room_for_weights(card: int) -> int:
    """With default settings, for those who know only the size of a model's files."""
    return max(int(card * DEFAULT_GPU_SHARE) - _USUAL_LEAST_ROOM, 0)


def most_weights(on_cards: int, pinnable: int) -> int:
    """The same, with host memory."""
    return int((on_cards + pinnable) * (1 - _USUAL_BUFFER_SHARE))


def _unquantised_head_bytes(spec: ModelSpec) -> int:
    """A quantised Nemotron may leave its head in 16 bits, as Lightning does."""
    experts, scheme = spec.mtp_layer and spec.mtp_layer.feed_forward, spec.quantisation
    if not (isinstance(experts, ExpertsSpec) and experts.plain) or not scheme or not scheme.rules:
        return 0
    return 2 * 2 * experts.count * experts.width * (experts.latent_size or spec.hidden_size)


def _card_bytes(settings: Settings, memory: Memory) -> int:
    """A size for the cache takes the place of the share, as it does in `sizing`."""
    share = settings.gpu_memory_utilization or DEFAULT_GPU_SHARE
    if settings.num_gpu_blocks_override or settings.kv_cache_memory_bytes:
        share = 1
    return min(int(memory.total * share), memory.free) // memory.sharers


def _kv_cache_bytes(
    settings: Settings, page_bytes: PageBytes, card: int, length: int, sequences: int, step: int
) -> int:
    """What the user asked for, or if it is more, a share of the card that could be filled."""
    if settings.kv_cache_memory_bytes:
        return settings.kv_cache_memory_bytes
    size, blocks = settings.block_size, settings.num_gpu_blocks_override

    def pages_of(keeps: Keeps, tokens: int) -> int:
        pages = blocks or -(-tokens // size) + 1  # the pools' sizes are rounded down
        if isinstance(keeps, Window) and not blocks:
            return min(pages, keeps.span(size) + 2 * -(-step // size) + 1)
        return pages if isinstance(keeps, Full | Window) else _STATES

    def one_sequence(tokens: int) -> int:
        return sum(each * pages_of(keeps, tokens) for keeps, each in page_bytes)

    asked = one_sequence(settings.max_model_len or 0)
    useful = one_sequence(settings.max_model_len or length) * sequences
    return asked if blocks else max(asked, min(useful, int(card * _CACHE_SHARE)))
