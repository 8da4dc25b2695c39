"""The parts of decode.py's kernel that check drafts, and take in those that held.

What needs no memory is done for all of a row's tokens at once. Triton cannot index a tile, so the
results go to the program's own stage, from where loops read them back out of the nearest cache.
A stage has a row for each token, with its query, key, value and three scalars, and then a record.
"""

from __future__ import annotations

from inspan.kernels.delta.convolution import unit_length
from inspan.kernels.linear.activation import activate
from inspan.kernels.toolchain import jit, tl


@jit()
def _convolve_row(
    sources: tl.tensor,
    index: tl.tensor,
    channels: tl.tensor,
    inside: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    RING: tl.constexpr,
) -> tl.tensor:
    """The results, and the tokens' own inputs."""
    inputs, filters, ring, position, count = sources
    channels, real = channels[None, :], inside & (index < count)
    own = tl.load(inputs + (index * WIDTH + channels), real, other=0.0).to(tl.float32)
    total = own * tl.load(filters + (TAPS - 1) * CHANNELS + channels, inside, other=0.0)
    for back in tl.static_range(1, TAPS):
        places = (position + (RING - back) + index) % RING
        old = tl.load(ring + (places * CHANNELS + channels), real & (index < back), other=0.0)
        new = tl.load(
            inputs + ((index - back) * WIDTH + channels), real & (index >= back), other=0.0
        )
        weight = tl.load(filters + (TAPS - 1 - back) * CHANNELS + channels, inside, other=0.0)
        total += (old + new.to(tl.float32)) * weight
    return activate(total, "silu"), own


@jit()
def stage_tokens(
    sources: tl.tensor,
    channels: tl.tensor,
    gates: tl.tensor,
    stage: tl.tensor,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    RING: tl.constexpr,
    STAGE: tl.constexpr,
) -> None:
    _, _, ring, position, count = sources
    writes, logs_kept = gates
    index = tl.arange(0, writes.shape[0])[:, None]
    key_dims = tl.arange(0, channels[0].shape[0])[None, :]
    value_dims = tl.arange(0, channels[2].shape[0])[None, :]
    in_keys, in_values, real = key_dims < KEY_SIZE, value_dims < VALUE_SIZE, index < count
    queries, new_queries = _convolve_row(
        sources, index, channels[0], in_keys, CHANNELS, WIDTH, TAPS, RING
    )
    keys, new_keys = _convolve_row(
        sources, index, channels[1], in_keys, CHANNELS, WIDTH, TAPS, RING
    )
    values, new_values = _convolve_row(
        sources, index, channels[2], in_values, CHANNELS, WIDTH, TAPS, RING
    )
    queries, keys = unit_length(queries), unit_length(keys)

    ring += (position + index) % RING * CHANNELS
    tl.store(ring + channels[0][None, :], new_queries, real & in_keys)
    tl.store(ring + channels[1][None, :], new_keys, real & in_keys)
    tl.store(ring + channels[2][None, :], new_values, real & in_values)
    stage += index * STAGE
    tl.store(stage + key_dims, queries, real & in_keys)
    tl.store(stage + KEY_SIZE + key_dims, keys, real & in_keys)
    tl.store(stage + 2 * KEY_SIZE + value_dims, values, real & in_values)
    stage += 2 * KEY_SIZE + VALUE_SIZE
    tl.store(stage, writes, real)
    tl.store(stage + 1, tl.exp(logs_kept), real)
    tl.store(stage + 2, tl.sum(queries * keys, 1, keep_dims=True), real)


@jit()
def replay(
    memory: tl.tensor,
    records: tl.tensor,
    kept: tl.tensor,
    stage: tl.tensor,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    RECORD: tl.constexpr,
    STAGE: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
) -> tl.tensor:
    """The records are staged too, as each would else hold up the loop for a trip to memory."""
    key_dims, value_dims = tl.arange(0, memory.shape[0]), tl.arange(0, memory.shape[1])
    in_keys, in_values = key_dims < KEY_SIZE, value_dims < VALUE_SIZE
    index = tl.arange(0, TILE_TOKENS)[:, None]
    stage += STAGE - RECORD
    sources, copies, held = records + index * RECORD, stage + index * STAGE, index < kept
    keys = tl.load(sources + key_dims[None, :], held & in_keys[None, :])
    updates = tl.load(sources + KEY_SIZE + value_dims[None, :], held & in_values[None, :])
    decays = tl.load(sources + KEY_SIZE + VALUE_SIZE, held)
    tl.store(copies + key_dims[None, :], keys, held & in_keys[None, :])
    tl.store(copies + KEY_SIZE + value_dims[None, :], updates, held & in_values[None, :])
    tl.store(copies + KEY_SIZE + VALUE_SIZE, decays, held)
    tl.debug_barrier()  # from here on all of the stage may be read, and the records replaced
    for draft in range(kept):
        record = stage + draft * STAGE
        key = tl.load(record + key_dims, in_keys, other=0.0)
        update = tl.load(record + KEY_SIZE + value_dims, in_values, other=0.0)
        memory = memory * tl.load(record + KEY_SIZE + VALUE_SIZE) + key[:, None] * update[None, :]
    return memory


@jit()
def run_staged(
    memory: tl.tensor,
    memories: tl.tensor,
    records: tl.tensor,
    count: tl.tensor,
    stage: tl.tensor,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    RECORD: tl.constexpr,
    STAGE: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
) -> tl.tensor:
    """One head's [tokens, values] before the norm. It stores the memory, and the new records."""
    SCALARS: tl.constexpr = 2 * KEY_SIZE + VALUE_SIZE
    index = tl.arange(0, TILE_TOKENS)[:, None]
    key_dims, value_dims = tl.arange(0, memory.shape[0]), tl.arange(0, memory.shape[1])
    in_keys, in_values = key_dims < KEY_SIZE, value_dims < VALUE_SIZE
    results = tl.zeros((TILE_TOKENS, memory.shape[1]), tl.float32)
    updates = tl.zeros_like(results)
    for token in range(count):
        own = stage + token * STAGE
        query = tl.load(own + key_dims, in_keys, other=0.0)[:, None]
        key = tl.load(own + KEY_SIZE + key_dims, in_keys, other=0.0)[:, None]
        value = tl.load(own + 2 * KEY_SIZE + value_dims, in_values, other=0.0)
        write, decay = tl.load(own + SCALARS), tl.load(own + SCALARS + 1)
        overlap = tl.load(own + SCALARS + 2)
        answered = tl.sum(memory * query, 0)
        update = write * (value - decay * tl.sum(memory * key, 0))
        memory = memory * decay + key * update[None, :]
        results = tl.where(index == token, (decay * answered + overlap * update)[None, :], results)
        updates = tl.where(index == token, update[None, :], updates)
        if token == 0:
            tl.store(memories, memory, in_keys[:, None] & in_values[None, :])

    stage, records = stage + index * STAGE, records + (index - 1) * RECORD
    is_draft = (index > 0) & (index < count)
    keys = tl.load(stage + KEY_SIZE + key_dims[None, :], is_draft & in_keys[None, :])
    decays = tl.load(stage + SCALARS + 1, is_draft)
    tl.store(records + key_dims[None, :], keys, is_draft & in_keys[None, :])
    tl.store(records + KEY_SIZE + value_dims[None, :], updates, is_draft & in_values[None, :])
    tl.store(records + KEY_SIZE + VALUE_SIZE, decays, is_draft)
    return results
