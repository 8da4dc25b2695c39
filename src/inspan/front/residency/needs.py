"""What the devices have, and what a model needs of them, estimated before it is loaded.

An error here only moves the size of a cache, since the workers measure what is left for it.
"""

import contextlib
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from inspan.checkpoint.layouts import open_checkpoint
from inspan.checkpoint.tensors import FLOAT_TYPES
from inspan.core.host_memory import host_memory
from inspan.core.model.spec import (
    AttentionSpec,
    DeltaNetSpec,
    ExpertsBesideMlpSpec,
    ExpertsSpec,
    GatedMlpSpec,
    IndexedAttentionSpec,
    IndexedLatentSpec,
    LatentAttentionSpec,
    MambaSpec,
    ModelSpec,
    PlainMlpSpec,
)
from inspan.core.model.speculation import Mtp
from inspan.core.settings import DEFAULT_GPU_SHARE, DTYPE_BYTES, DTYPE_NAMES, Settings
from inspan.diagnosis import targets
from inspan.diagnosis.machine.cards import read_amd_cards
from inspan.diagnosis.probing import Prober
from inspan.families.qwen4 import stays_on_disk
from inspan.front.model.served_model import ServedModel
from inspan.front.residency.policy import WHOLE, Claim
from inspan.front.residency.shares import Need, Room

_GIB = 1 << 30
_HOST_SHARE_OF_FREE = 0.75
_LEAST_CONTEXT = 32768  # that a model keeps beside others, unless the user has named one
_GPU_RUNTIME_BYTES = _GIB  # of a rank, which --gpu-memory-utilization does not count
_SLEEPER_BYTES = 3 * _GIB // 2  # a rank's context and graphs, which stay on the card at level 1
_GPU_STEP_BYTES = 3 * _GIB // 2
_CPU_STEP_BYTES = _GIB // 2  # with PyTorch itself
_IMAGE_BYTES = _GIB
_STEP_SHARE_OF_WEIGHTS = 0.05
_CACHE_SHARE_OF_WEIGHTS = 0.25  # where the layers are unknown
_MOVABLE_SHARE_OF_WEIGHTS = 0.8  # to host memory
_FP8_SHARE_OF_WEIGHTS = 0.6  # the embeddings and the head stay as they are


class Devices(NamedTuple):
    rooms: Mapping[int, Room]  # a CPU is device 0
    are_gpus: bool

    def need(self, settings: Settings, model: ServedModel) -> Need:
        """Nothing for a model on Ray, which gives it whole GPUs."""
        ranks = self._ranks(settings)
        if share := settings.gpu_memory_utilization:
            return Need({at: math.ceil(share * self.rooms[at].total) for at in ranks}, True)
        parts = [(model.folder, model.spec)]
        if (drafter := model.speculation.drafter) and not isinstance(drafter, Mtp):
            parts.append((Path(drafter.folder), drafter.spec))
        own = 2 if self.are_gpus else DTYPE_BYTES[model.spec.dtype]
        value = DTYPE_BYTES[DTYPE_NAMES[settings.dtype]] if settings.dtype != "auto" else own
        weights = sum(_weight_bytes(settings, *part, value) for part in parts)
        cache = sum(_cache_bytes(settings, spec, value) for _, spec in parts)
        if not model.spec.layers:
            cache = int(weights * _CACHE_SHARE_OF_WEIGHTS)
        if settings.kv_cache_memory_bytes and not model.spec.is_encoder:
            cache = settings.kv_cache_memory_bytes * settings.replica_size
        each = int(weights * (1 + _STEP_SHARE_OF_WEIGHTS) + cache) // settings.replica_size
        if self.are_gpus and settings.cpu_offload_gb:
            most = int(weights * _MOVABLE_SHARE_OF_WEIGHTS) // settings.replica_size
            each -= min(int(settings.cpu_offload_gb * _GIB), most)
        each += _GPU_RUNTIME_BYTES + _GPU_STEP_BYTES if self.are_gpus else _CPU_STEP_BYTES
        each += _IMAGE_BYTES if model.spec.vision else 0
        return Need({at: count * each for at, count in ranks.items()})

    def utilization(self, settings: Settings, claim: Claim) -> float | None:
        """The --gpu-memory-utilization that keeps to a claim, or None if that is whole devices."""
        if all(part == WHOLE for part in claim.values()):
            return None
        shares = []
        for at, count in self._ranks(settings).items():
            total, budget, _ = self.rooms[at]
            uncounted = count * _GPU_RUNTIME_BYTES * self.are_gpus
            shares.append((budget * claim[at] // WHOLE - uncounted) / total)
        return max(round(min(shares), 4), 0.0001)

    def most_light_sleepers(self, needs: Sequence[Need], most_loaded: int | None) -> int:
        """How many on a device may sleep at level 1, and take nothing from those that are awake."""

        def on(at: int) -> int:
            room, users = self.rooms[at], [need.least[at] for need in needs if at in need.least]
            if not room.is_hosts:  # at least one, or two models on a small card would swap slowly
                return max((room.total - room.budget) // _SLEEPER_BYTES, 1)
            # Where not all may be loaded, those that are divide the whole budget between them.
            has_a_share = (most_loaded or len(users)) >= len(users)
            limit = room.budget if has_a_share else room.budget * (1 / _HOST_SHARE_OF_FREE - 1)
            return len(needs) if sum(users) <= limit else 0

        return min(map(on, {at for need in needs for at in need.least}), default=1)

    def _ranks(self, settings: Settings) -> dict[int, int]:
        """How many each device has. One that does not exist is refused as the model loads."""
        if settings.distributed_executor_backend == "ray":
            return {}
        count = settings.replica_size * settings.data_parallel_size
        count = settings.gpu_count if self.are_gpus else count
        places = (settings.device_ids or range(count))[:count] if self.are_gpus else [0] * count
        return Counter(at for at in places if at in self.rooms)


def find_devices(share: float | None) -> Devices:
    """Blocks while a child imports torch. The models may take `share` of each device in all."""
    free, total = host_memory()
    of_host = int(free * _HOST_SHARE_OF_FREE)
    with contextlib.closing(Prober()) as prober:
        gpus = prober.start().gpus
    if not gpus:
        return Devices({0: Room(total, int(share * total) if share else of_host, True)}, False)
    has_carve_out = any(card.has_carve_out for card in read_amd_cards())
    rooms = {}
    for at, gpu in enumerate(gpus):
        budget = int(gpu.memory * (share or DEFAULT_GPU_SHARE))
        is_hosts = targets.is_integrated(gpu.target) and not has_carve_out
        budget = min(budget, of_host) if is_hosts and not share else budget
        rooms[at] = Room(gpu.memory, budget, is_hosts)
    return Devices(rooms, True)


def _weight_bytes(settings: Settings, folder: Path, spec: ModelSpec, value_bytes: int) -> int:
    scheme = spec.quantisation
    if settings.load_format == "dummy":
        bits = scheme.rules[0].bits if scheme and scheme.rules else 8 * value_bytes
        tables = spec.vocab_size * spec.hidden_size * (1 if spec.tied_embeddings else 2)
        blocks = (block for layer in spec.layers for block in layer.blocks)
        return tables * value_bytes + sum(map(_rows, blocks)) * spec.hidden_size * bits // 8
    checkpoint = open_checkpoint(folder)
    size = sum(
        math.prod(tensor.shape) * value_bytes if tensor.dtype in FLOAT_TYPES else tensor.size
        for name, tensor in checkpoint.tensors().items()
        if not stays_on_disk(name)
    )
    if not size:  # pickled files, whose tensors only torch can list
        stored = sum((checkpoint.folder / name).stat().st_size for name in checkpoint.files())
        size = stored * value_bytes // DTYPE_BYTES[spec.dtype]
    return int(size * _FP8_SHARE_OF_WEIGHTS) if scheme and scheme.while_loading else size


def _rows(block: object) -> int:
    """Of a block's large matrices, each as wide as the stream."""
    match block:
        case AttentionSpec():
            return 2 * (block.heads + block.kv_heads) * block.head_size
        case GatedMlpSpec() | PlainMlpSpec():
            return block.width * (3 if isinstance(block, GatedMlpSpec) else 2)
        case ExpertsSpec():
            return 3 * (block.count * block.width + block.shared_width)
        case ExpertsBesideMlpSpec():
            return _rows(block.mlp) + _rows(block.experts)
    return 0


def _cache_bytes(settings: Settings, spec: ModelSpec, value_bytes: int) -> int:
    """For one sequence of the context's length, or the pages that the user has asked for."""
    if spec.is_encoder:
        return 0
    tokens = (settings.num_gpu_blocks_override or 0) * settings.block_size
    tokens = tokens or settings.max_model_len or min(spec.default_length, _LEAST_CONTEXT)
    mixers = [layer.mixer for layer in spec.layers]
    values = sum(
        2 * one.kv_heads * one.head_size for one in mixers if isinstance(one, AttentionSpec)
    )
    values += sum(
        one.latent_size + one.rotary_size for one in mixers if isinstance(one, LatentAttentionSpec)
    )
    size = tokens * values * (value_bytes if settings.kv_cache_dtype == "auto" else 1)
    indexed = (one for one in mixers if isinstance(one, IndexedAttentionSpec | IndexedLatentSpec))
    size += tokens * sum(one.indexer.size for one in indexed) * value_bytes
    has_states = any(isinstance(one, DeltaNetSpec | MambaSpec) for one in mixers)
    return size * (2 if has_states else 1)  # states take up to half of a cache
