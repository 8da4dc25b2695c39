"""The tensors in which a rank's blocks keep what they have seen, and each slot's pages of them."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from inspan.core.protocol.pools import Keeps, Pool, StepLimits
from inspan.core.protocol.step import Grant, StepPlan
from inspan.kernels.step import Step
from inspan.kernels.toolchain import ceil_div
from inspan.model.blocks import CacheFormat, CachingBlock, PoolSpec
from inspan.worker.step.transfer import upload


class Pools:
    """In a pipeline, a stage may lack some of the engine's pools."""

    def __init__(
        self,
        blocks: Sequence[CachingBlock],
        form: CacheFormat,
        limits: StepLimits,
        torch_device: torch.device,
    ) -> None:
        self._form = form
        self._torch_device = torch_device
        self._alike: dict[PoolSpec, list[CachingBlock]] = defaultdict(list)
        for block in blocks:
            self._alike[block.pool(form)].append(block)
        width = ceil_div(limits.max_model_len, limits.page_size)
        self._page_tables = {
            keeps: torch.zeros(
                limits.max_num_seqs,
                1 if keeps.in_place else width,
                dtype=torch.int32,
                device=torch_device,
            )
            for keeps in dict.fromkeys(spec.keeps for spec in self._alike)
        }
        self._planners = {
            block.layout_key: (block, self._page_tables[block.pool(form).keeps]) for block in blocks
        }
        self._kept: list[Keeps] = []  # by the engine's numbering
        self.copied: dict[Keeps, list[Tensor]] = {}  # each [blocks, pages, ...]
        self.tensors: dict[Keeps, list[Tensor]] = {}  # each [pages, ...]

    @property
    def page_bytes(self) -> list[tuple[Keeps, int]]:
        return [
            (spec.keeps, len(blocks) * sum(tensor.nbytes for tensor in spec.tensors))
            for spec, blocks in self._alike.items()
        ]

    @property
    def layout(self) -> str:
        return repr([(spec, len(blocks)) for spec, blocks in self._alike.items()])

    def allocate(
        self,
        pools: Sequence[Pool] | None = None,
        memory: Callable[[Sequence[int], torch.dtype], Tensor] | None = None,
    ) -> None:
        """Left unwritten, so that on a CPU the memory is taken only as it fills.

        Without `pools`, each has the one page that a warm-up needs.
        """
        sizes = {pool.keeps: pool.size for pool in pools or ()}
        self._kept, self.copied, self.tensors = list(sizes), defaultdict(list), defaultdict(list)

        def own_memory(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=self._torch_device)

        def empty(spec: PoolSpec, *leading: int) -> list[Tensor]:
            shape = *leading, sizes.get(spec.keeps, 1)
            return [(memory or own_memory)([*shape, *own], dtype) for own, dtype in spec.tensors]

        for spec, blocks in self._alike.items():
            if spec.keeps.in_place:  # all blocks in the same tensors, which makes copies few
                self.copied[spec.keeps] += (stacks := empty(spec, len(blocks)))
                parts = [[stack[index] for stack in stacks] for index in range(len(blocks))]
            else:  # apart, as AMD's kernels are faster on tensors below 2 GiB
                parts = [empty(spec) for _ in blocks]
            for block, own in zip(blocks, parts, strict=True):
                self.tensors[spec.keeps] += own
                block.bind(own)

    def record(self, plan: StepPlan) -> None:
        for copy in plan.copies:
            for stack in self.copied[self._kept[copy.pool]]:
                if copy.source is None:
                    stack[:, copy.target].zero_()
                else:
                    stack[:, copy.target].copy_(stack[:, copy.source])
        for pool in {grant.pool for grant in plan.grants}:
            if (table := self._page_tables.get(self._kept[pool])) is not None:
                _write(table, [grant for grant in plan.grants if grant.pool == pool])

    def lay_out(self, step: Step, blocks: Sequence[CachingBlock] | None = None) -> None:
        """For all blocks, unless some are named."""
        keys = self._planners if blocks is None else dict.fromkeys(one.layout_key for one in blocks)
        for key in keys:
            block, page_table = self._planners[key]
            step.layouts[key] = block.lay_out(step, page_table, self._form)


def _write(page_table: Tensor, grants: list[Grant]) -> None:
    cells: list[int] = []
    pages: list[int] = []
    for grant in grants:
        first = grant.slot * page_table.shape[1] + grant.first
        cells += range(first, first + len(grant.pages))
        pages += grant.pages
    where, what = upload(list(np.array([cells, pages], np.int32)), page_table.device)
    page_table.view(-1)[where] = what
