"""What the engine needs to cut a model among unequal ranks: a speed, and each block's bytes."""

import re
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import msgspec
import torch

from inspan.core.model import spec as specs
from inspan.core.protocol.cuts import BlockCost, Measured
from inspan.core.protocol.messages import Load
from inspan.core.protocol.pools import StepLimits, Window
from inspan.diagnosis.machine import sysfs
from inspan.model.blocks import CacheFormat, CachingBlock
from inspan.model.decoder import BLOCKS
from inspan.model.layer_inputs import LayerEmbeddings
from inspan.model.vision import load_tower
from inspan.model.weights import Weights
from inspan.worker.device import Device
from inspan.worker.loading import open_source

_TIMED_BYTES = 256 << 20  # more than a processor's caches hold
_TIMED_COLUMNS = 4096
_TIMED_SECONDS = 0.3
_SEQUENCES = 4  # whose windows and states count with the weights


def device_kind(device: Device) -> str:
    """Equal for ranks that may be taken to be equally fast."""
    if device.is_gpu:
        return f"{device.name}, {device.kernels.name}, shared by {device.sharers}"
    found = re.search(r"^(?:model name|CPU part)\s*: (.*)", sysfs.text(Path("/proc/cpuinfo")), re.M)
    threads = max(device.kernels.threads, torch.get_num_threads())
    return f"{found[1] if found else device.name}, {device.kernels.name}, {threads} threads"


def measure(load: Load, device: Device, limits: StepLimits, tick: Callable[[], None]) -> Measured:
    """Blocks are built on the meta device, so their bytes are right for every format."""
    speed = _bytes_per_second(device)
    spec, source = open_source(load, lambda _: None)
    served = msgspec.structs.replace(spec, max_length=limits.max_model_len)
    weights = Weights(source, device.dtype, torch.device("meta"))
    dtypes = device.cache_dtype, device.activation_dtype
    form = CacheFormat(limits.page_size, *dtypes, device.processors, limits.drafts)
    sizes: list[int] = []
    source.on_bytes = sizes.append

    def since_last() -> int:
        total, sizes[:] = sum(sizes), ()
        tick()
        return total

    weights.matrix("embedding", spec.vocab_size, spec.hidden_size)
    embedding = since_last()
    if not (spec.tied_embeddings or spec.pooling):
        weights.matrix("head", spec.vocab_size, spec.hidden_size)
    head = None if spec.tied_embeddings and not spec.pooling else since_last()
    if spec.vision:
        load_tower(spec, weights, device.activation_dtype)
    tower = since_last()
    LayerEmbeddings.if_any(spec, device.kernels, weights)
    table = BlockCost(since_last() // len(spec.layers), 0)
    layers = []
    for index, layer in enumerate(spec.layers):
        layers.append(costs := [table])
        for block in layer.blocks:
            built = BLOCKS[type(block)](
                served, block, device.kernels, replace(weights, layer=index)
            )
            costs.append(_cost(block, built, since_last(), form))
    return Measured(speed, layers, embedding, head, tower)


def _cost(spec: object, block: object, size: int, form: CacheFormat) -> BlockCost:
    held, cached = size, 0
    if isinstance(block, CachingBlock):
        keeps, tensors = block.pool(form)
        page = sum(tensor.nbytes for tensor in tensors)
        if isinstance(keeps, Window):
            held += _SEQUENCES * page * keeps.span(form.page_size)
        elif keeps.in_place:
            held += _SEQUENCES * page
        else:
            cached = page // form.page_size
    splits_cache = not isinstance(spec, specs.LatentAttentionSpec)
    return BlockCost(held, round(size * _part_read(spec)), cached, _heads(spec), splits_cache)


def _heads(spec: object) -> int:
    match spec:
        case specs.BorrowedAttentionSpec():
            return spec.attention.kv_heads
        case specs.AttentionSpec():
            return spec.kv_heads
        case specs.LatentAttentionSpec():
            return spec.heads
        case specs.DeltaNetSpec():
            return spec.key_heads
        case specs.MambaSpec():
            return spec.groups
    return 0


def _part_read(spec: object) -> float:
    if isinstance(spec, specs.ExpertsBesideMlpSpec):
        spec = msgspec.structs.replace(spec.experts, shared_width=spec.mlp.width)
    if not isinstance(spec, specs.ExpertsSpec):
        return 1
    read, held = (n * spec.width + spec.shared_width for n in (spec.active, spec.count))
    return read / held


def _bytes_per_second(device: Device) -> float:
    """The best of many, since noise only ever adds. Ranks that share hardware do this together."""
    size = min(_TIMED_BYTES, device.memory().free // (4 * device.sharers))
    rows = max(size // (_TIMED_COLUMNS * device.dtype.itemsize), 16)
    matrix = torch.ones(rows, _TIMED_COLUMNS, dtype=device.dtype, device=device.torch_device)
    x = matrix[:1].to(device.activation_dtype)
    repeats, times = 16 if device.is_gpu else 1, list[float]()
    while len(times) < 4 or sum(times[1:]) < _TIMED_SECONDS:  # the first may have compiled
        start = time.perf_counter()
        for _ in range(repeats):
            out = device.kernels.fused_product(x, matrix, None)
        out[0, 0].item()  # waits for the device
        times.append(time.perf_counter() - start)
    speed = repeats * matrix.nbytes / min(times)
    del matrix, x, out
    if device.is_gpu:
        torch.cuda.empty_cache()
    return speed
