"""The sets of kernels that a model can run on. Each operation's file defines its contract."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from inspan.core.model.spec import Activation, IndexerSpec
from inspan.core.model.speculation import Lookup
from inspan.kernels import embed, joint_norm, norm, post_norm, step
from inspan.kernels.attention import paged, paged_cache, rope, text_attention
from inspan.kernels.attention.paged_cache import AttentionLayout, HeadExtras, LayerCache, WorkLists
from inspan.kernels.delta import net, recurrent_state
from inspan.kernels.delta.recurrent_state import LayerState, StateLayout
from inspan.kernels.delta.weights import DeltaWeights
from inspan.kernels.indexed import select
from inspan.kernels.indexed import store as index
from inspan.kernels.indexed.layout import IndexedLayout
from inspan.kernels.latent import attend, store
from inspan.kernels.linear import low_rank, matvec, product
from inspan.kernels.mamba import mixer
from inspan.kernels.mamba.weights import MambaState, MambaWeights
from inspan.kernels.moe import experts, paging
from inspan.kernels.norm import Norm
from inspan.kernels.packed.layout import Matrix
from inspan.kernels.sampling import lookup, penalties, sample, token_mask
from inspan.kernels.step import SlotState, Step
from inspan.kernels.streams import add, dilated, mix


class Product(Protocol):
    def __call__(
        self,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None,
        gated: bool = False,
        in_parts: bool = False,
        activation: Activation | None = None,
    ) -> Tensor: ...


class FusedProduct(Protocol):
    def __call__(
        self,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None,
        norm: Norm | None = None,
        gated: bool = False,
        add_to: Tensor | None = None,
        activation: Activation | None = None,
        out: Tensor | None = None,
    ) -> Tensor: ...


@dataclass(frozen=True)
class Kernels:
    name: str
    fused_rows: int  # the most rows that `fused_product` takes
    prepare: Callable[[Step, SlotState, int], None]
    commit: Callable[[Step, Tensor, SlotState], None]
    look_up: Callable[[Step, lookup.TokenPages, SlotState, Lookup, Tensor], None]
    map_slots: Callable[[Step, Tensor, int], Tensor]
    plan_attention: Callable[[Step, LayerCache, torch.dtype, int, int, int, int], WorkLists | None]
    plan_states: Callable[[Step, Tensor], StateLayout]
    embed: Callable[[Tensor, Matrix, torch.dtype, int, embed.Extras], Tensor]
    add_norm: Callable[[Tensor, Tensor | None, Norm], Tensor]
    norm_and_add: Callable[[Tensor, Tensor, Norm], None]
    add_layer_norm: Callable[[Tensor, Tensor, Norm], Tensor]  # as `add_norm`; it may spoil the sum
    joint_norm: Callable[[Tensor, joint_norm.JointNorm, joint_norm.OverRanks | None], None]
    add_to_streams: Callable[
        [Tensor, add.Output | None, Norm | None, Tensor | None], tuple[Tensor, Tensor | None]
    ]
    mix_streams: Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]
    convolve_dilated: Callable[[Tensor, dilated.Dilated, Tensor, Tensor, Step], Tensor]
    product: Product
    fused_product: FusedProduct
    add_low_rank: Callable[
        [Tensor, Tensor, low_rank.LowRank, low_rank.AdapterTiles, bool, Activation | None], Tensor
    ]
    mix_experts: Callable[
        [Tensor, Tensor, experts.Experts, Tensor | None, Tensor | None, Tensor | None], Tensor
    ]
    plan_loads: Callable[[Tensor | None, paging.Residence, Tensor], None]
    gather_experts: Callable[[paging.Buffers, paging.Residence, range], None]
    rope_and_cache: Callable[[Tensor, Tensor, Tensor, rope.Rope, LayerCache], Tensor]
    attention: Callable[[Tensor, LayerCache, AttentionLayout, HeadExtras], Tensor]
    text_attention: Callable[[Tensor, Tensor, Tensor, text_attention.TextSpans], Tensor]
    plan_latents: Callable[[Step, int, torch.dtype, int], WorkLists | None]
    store_latents: Callable[[Tensor, Tensor, AttentionLayout, store.LatentRope, Tensor], Tensor]
    latent_attention: Callable[[Tensor, Tensor, Tensor, AttentionLayout, float], Tensor]
    store_index: Callable[
        [Tensor, Tensor, IndexedLayout, index.IndexRope, index.IndexCache], Tensor
    ]
    select_keys: Callable[[Tensor, Tensor | None, Tensor, IndexedLayout, IndexerSpec], Tensor]
    delta_net: Callable[[Tensor, DeltaWeights, LayerState, StateLayout], Tensor]
    mamba: Callable[[Tensor, MambaWeights, MambaState, StateLayout], Tensor]
    apply_penalties: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], None]
    apply_masks: Callable[[Tensor, Tensor, Tensor, Tensor], None]
    sample: Callable[[Tensor, sample.Draws, int], sample.Picks]
    rope_and_attend: Callable[..., Tensor] | None = None  # where that beats the two in turn
    encoder_product: Callable[..., Tensor] | None = None  # where that beats the other two
    threads: int = 1  # the cores that the kernels use, on a CPU


REFERENCE = Kernels(
    name="pytorch",
    fused_rows=1,
    prepare=step.prepare_reference,
    commit=step.commit_reference,
    look_up=lookup.reference,
    map_slots=paged_cache.map_slots_reference,
    plan_attention=paged.plan_reference,
    plan_states=recurrent_state.plan_reference,
    embed=embed.reference,
    add_norm=norm.reference,
    norm_and_add=post_norm.reference,
    add_layer_norm=norm.reference,
    joint_norm=joint_norm.reference,
    add_to_streams=add.reference,
    mix_streams=mix.reference,
    convolve_dilated=dilated.reference,
    product=product.reference,
    fused_product=matvec.reference,
    add_low_rank=low_rank.reference,
    mix_experts=experts.reference,
    plan_loads=paging.plan_reference,
    gather_experts=paging.gather_reference,
    rope_and_cache=rope.reference,
    attention=paged.reference,
    text_attention=text_attention.reference,
    plan_latents=paged.plan_reference,
    store_latents=store.reference,
    latent_attention=attend.reference,
    store_index=index.reference,
    select_keys=select.reference,
    delta_net=net.reference,
    mamba=mixer.reference,
    apply_penalties=penalties.reference,
    apply_masks=token_mask.reference,
    sample=sample.reference,
)

TRITON = Kernels(
    name="triton",
    fused_rows=1,
    prepare=step.prepare,
    commit=step.commit,
    look_up=lookup.look_up,
    map_slots=paged_cache.map_slots,
    plan_attention=paged.plan_attention,
    plan_states=recurrent_state.plan_states,
    embed=embed.embed,
    add_norm=norm.add_norm,
    norm_and_add=post_norm.norm_and_add,
    add_layer_norm=norm.add_norm,
    joint_norm=joint_norm.joint_norm,
    add_to_streams=add.add_to_streams,
    mix_streams=mix.mix_streams,
    convolve_dilated=dilated.convolve_dilated,
    product=product.product,
    fused_product=matvec.matvec,
    add_low_rank=low_rank.add_low_rank,
    mix_experts=experts.mix_experts,
    plan_loads=paging.plan,
    gather_experts=paging.gather,
    rope_and_cache=rope.rope_and_cache,
    attention=paged.paged_attention,
    text_attention=text_attention.text_attention,
    rope_and_attend=paged.rope_and_attend,
    plan_latents=attend.plan_latents,
    store_latents=store.store_latents,
    latent_attention=attend.latent_attention,
    store_index=index.store_index,
    select_keys=select.select_keys,
    delta_net=net.delta_net,
    mamba=mixer.mamba,
    apply_penalties=penalties.apply_penalties,
    apply_masks=token_mask.apply_masks,
    sample=sample.sample,
)
