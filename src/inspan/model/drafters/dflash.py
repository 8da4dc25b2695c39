"""DFlash: a few layers that guess a whole block in one pass, from the target's streams.

DFlash2 adds a short convolution around each block, and a selector that makes the guesses agree.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from inspan.core.model.spec import AttentionSpec, ModelSpec
from inspan.core.model.speculation import Convolution, Dflash, Selector
from inspan.kernels.attention.paged_cache import AttentionLayout
from inspan.kernels.step import Step
from inspan.kernels.suite import Kernels
from inspan.model.attention import Attention
from inspan.model.blocks import Block, CacheFormat
from inspan.model.decoder import BLOCKS, Decoder
from inspan.model.drafters.base import Pick, Seen
from inspan.model.drafters.tapping import OwnTables, Tapping
from inspan.model.linear import ColumnParallel, project
from inspan.model.norms import load_norm
from inspan.model.residual import Residual
from inspan.model.weights import Weights
from inspan.transport.links import Collectives


class BlockDrafter(Tapping):
    is_block = True

    def __init__(
        self,
        asked: Dflash,
        target: Decoder,
        kernels: Kernels,
        weights: Weights,
        own: OwnTables,
        drafts: int,
    ) -> None:
        super().__init__(asked, target, kernels, weights, own)
        spec = asked.spec
        self._asked = asked
        self._drafts = drafts
        self._merged_norm = load_norm(spec, weights, "merged_norm")
        self._attentions: list[Attention] = []
        self._blocks: list[Block] = []
        for index, (layer, is_two_way) in enumerate(zip(spec.layers, asked.two_way, strict=True)):
            its, (mixer, mlp) = replace(weights, layer=index), layer.blocks
            assert isinstance(mixer, AttentionSpec)
            attention = (_TwoWay if is_two_way else Attention)(spec, mixer, kernels, its)
            self._attentions.append(attention)
            blocks = {
                "mixer": attention,
                "feed_forward": BLOCKS[type(mlp)](spec, mlp, kernels, its),
            }
            for part, block in blocks.items():
                shape = asked.convolution
                self._blocks.append(
                    _Convolved(block, part, spec, shape, kernels, its) if shape else block
                )
        self.caching = self._attentions
        if asked.selector:
            self._selector = ColumnParallel(
                kernels, weights.matrix("selector", asked.selector.rank, spec.hidden_size)
            )
            self._predecessors, self._successors = (
                weights.stacked({part: spec.vocab_size}, asked.selector.rank)
                for part in ("predecessors", "successors")
            )

    def absorb(self, step: Step, seen: Seen, links: Collectives | None) -> None:
        """Every layer makes its keys and values of the same vector, in place of a block's."""
        merged = self._merged(torch.cat(self._tapped(seen), dim=1))
        context = self._kernels.add_norm(merged, None, self._merged_norm)
        for attention in self._attentions:
            attention.cache_only(Residual(context, given=context), step)

    def draft(self, step: Step, pick: Pick, links: Collectives | None) -> Tensor:
        asked = self._asked
        depth = asked.convolution.taps if asked.convolution else 0
        follows = step.layouts[_Convolved] = [_follows(step, n) for n in range(1, max(depth, 2))]
        tokens = step.tokens.masked_fill(follows[0], asked.mask_token)
        stream = Residual(self._embed(tokens, step, links, asked.embedding_scale), links)
        for block in self._blocks:
            block(stream, step)
        if not asked.anchor_guesses:  # a mask guesses the token that it stands for
            stream = Residual(stream.settled().roll(-1, 0))
        logits = self._logits(stream)
        if asked.logit_scale != 1:
            logits = logits * asked.logit_scale
        if (cap := asked.logit_cap) > 0:
            logits = torch.where(logits.isinf(), logits, (logits / cap).tanh() * cap)
        if not asked.selector:
            return pick(logits)
        queries = self._selector(stream, self._final_norm).float()
        best, candidates = self._candidates(logits, asked.selector, links)
        last = asked.spec.vocab_size - 1
        successors = self._successors[(candidates + self._vocabulary.start).clamp(max=last)].float()
        weighed = successors * queries[:, None]
        # Each round gives one more of a row's guesses its true predecessor.
        logits.fill_(-math.inf)
        guesses = step.tokens
        for _ in range(self._drafts):
            before = torch.where(follows[0], guesses.roll(1), step.tokens).clamp(0, last)
            scores = best + (weighed * self._predecessors[before][:, None]).sum(2)
            guesses = pick(logits.scatter_(1, candidates, scores.to(logits.dtype)))
        return guesses

    def _candidates(
        self, logits: Tensor, selector: Selector, links: Collectives | None
    ) -> tuple[Tensor, Tensor]:
        """This rank's best logits and their columns. Those that other ranks' push out are -inf."""
        best, columns = logits.topk(min(selector.candidates, logits.shape[1]), sorted=False)
        best = best.float()
        if links:
            offered = best
            if missing := selector.candidates - best.shape[1]:  # messages must be of one size
                offered = functional.pad(best, (0, missing), value=-math.inf)
            everyones = links.all_gather(offered).transpose(0, 1).flatten(1)
            least = everyones.topk(selector.candidates).values[:, -1:]
            best = best.masked_fill(best < least, -math.inf)
        return best, columns


def _follows(step: Step, distance: int) -> Tensor:
    """For each token, whether the one so far before it is of the same row."""
    slots, positions = step.slots, step.positions
    return (slots == slots.roll(distance)) & (positions == positions.roll(distance) + distance)


class _TwoWay(Attention):
    """Each token sees its whole row."""

    def __init__(
        self, model: ModelSpec, spec: AttentionSpec, kernels: Kernels, weights: Weights
    ) -> None:
        super().__init__(model, spec, kernels, weights)
        self.layout_key = _TwoWay, self.layout_key

    def lay_out(self, step: Step, page_table: Tensor, form: CacheFormat) -> AttentionLayout:
        by_slot = step.rows.new_zeros(len(page_table) + 1)
        by_slot[step.row_slots] = step.rows[:, 3] + step.rows[:, 1]
        ends = by_slot[step.slots].clamp(min=1)
        # The kernel that decodes spreads a long context over the card, but looks only back. So
        # there each token stands in for the last, which would move its window, if it has one.
        if self._window:
            planned = replace(step, decoding_rows=0, decoding_slots=step.slots[:0])
        else:
            planned = replace(step, positions=ends - 1)
        layout = super().lay_out(planned, page_table, form._replace(drafts=0))
        mapping = self._kernels.map_slots(step, page_table, form.page_size)
        return replace(
            layout, slot_mapping=mapping, rope_positions=step.positions, visible_ends=ends
        )


class _Convolved:
    """A block whose input and output are each mixed with those of the row's earlier tokens."""

    def __init__(
        self,
        block: Block,
        part: str,
        spec: ModelSpec,
        shape: Convolution,
        kernels: Kernels,
        weights: Weights,
    ) -> None:
        hidden = spec.hidden_size
        self._block = block
        self._kernels = kernels
        self._norm = load_norm(spec, weights, f"{part}_norm")
        taps = weights.stacked({f"{part}_taps": 2}, shape.taps * hidden)
        self._taps = taps.view(2, shape.taps, hidden // shape.group, shape.group)
        self._changes = weights.matrix(f"{part}_tap_changes", taps.numel() // shape.group, hidden)

    def __call__(self, stream: Residual, step: Step) -> None:
        x, follows = stream.normed(self._norm, self._kernels), step.layouts[_Convolved]
        changes = project(self._kernels, x, self._changes).view(len(x), *self._taps.shape[:3], 1)
        before, after = (self._taps + changes).flatten(3).unbind(1)
        own = Residual(torch.zeros_like(x), stream.links, given=_convolved(x, before, follows))
        self._block(own, step)
        stream.pending = _convolved(own.settled(), after, follows)


def _convolved(x: Tensor, taps: Tensor, follows: list[Tensor]) -> Tensor:
    out = x * taps[:, 0]
    for distance in range(1, taps.shape[1]):
        earlier = torch.where(follows[distance - 1][:, None], x.roll(distance, 0), 0)
        out.addcmul_(earlier, taps[:, distance])
    return out
