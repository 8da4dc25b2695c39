"""All that Mamba-2 does between its two projections."""

from itertools import zip_longest

import torch
from torch import Tensor

from inspan.kernels.delta import convolution
from inspan.kernels.delta.recurrent_state import StateLayout
from inspan.kernels.mamba import group_norm, scan
from inspan.kernels.mamba.decode import decode
from inspan.kernels.mamba.weights import MambaState, MambaWeights


def reference(
    inputs: Tensor, weights: MambaWeights, state: MambaState, layout: StateLayout
) -> Tensor:
    """From [tokens, inputs] to [tokens, values]. Each row's cell moves on, as `MambaState` says."""
    out = torch.zeros(len(inputs), len(weights.gain), device=inputs.device)
    ring, channels = state.recent.shape[1:]
    rows = layout.decoding.tolist() + layout.prompts.tolist()
    for (first, count, cell, start), kept in zip_longest(rows, layout.kept.tolist()):
        if not count:
            continue
        recent, memory, recent_steps = (part[cell] for part in state)
        own, held = inputs[first : first + count].float(), kept or 0
        own, steps = own[:, :channels], own[:, -weights.value_heads :]
        if held:
            again = [position % ring for position in range(start - held, start)]
            own, steps = torch.cat([recent[again], own]), torch.cat([recent_steps[again], steps])
        mixed = convolution.reference(own, weights, recent, start - held)
        sure = count if kept is None else held + 1
        heads = scan.reference(mixed[:sure], steps[:sure], weights, memory)
        if sure < len(mixed):
            drafted = scan.reference(mixed[sure:], steps[sure:], weights, memory.clone())
            heads = torch.cat([heads, drafted])
            recent_steps[[(start + draft) % ring for draft in range(1, count)]] = steps[sure:]
        out[first : first + count] = heads[held:]
    return group_norm.reference(out, inputs, weights).to(inputs.dtype)


def mamba(inputs: Tensor, weights: MambaWeights, state: MambaState, layout: StateLayout) -> Tensor:
    out = inputs.new_empty(len(inputs), len(weights.gain))
    if len(layout.decoding):
        decode(inputs, weights, state, layout, out)
    if len(layout.prompts):
        mixed = convolution.convolve(inputs, weights, state.recent, layout)
        scan.scan(mixed, inputs, weights, state.memory, layout, out)
    group_norm.gate_and_norm(out, inputs, weights)
    return out
