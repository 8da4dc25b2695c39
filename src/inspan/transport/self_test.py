"""Known answers from bytes to megabytes, eagerly and in a graph, and then timings."""

import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from inspan.core.protocol.ranks import Group, Placement, is_stage
from inspan.diagnosis.probe_messages import DECODE_BYTES, TIMED_BYTES, TrialResult
from inspan.transport.links import Links
from inspan.transport.segments import SegmentedGraph

_TYPES = (torch.bfloat16, torch.float32, torch.float16)
# Libraries change protocol with size. The small ones come often, to give a race its chance.
_CHECKED_BYTES = (4, 2002, DECODE_BYTES) * 4 + TIMED_BYTES[1:]
_GRAPHED_BYTES = TIMED_BYTES[:2]
_PERIOD = 251  # a prime, so that a misplaced chunk shows
_EXACT_UP_TO = 256  # whole numbers in bfloat16
_SMALL_BURST = 8
_SAMPLES = 7


class SelfTest:
    """Of one group. A wrong answer is noted and the test goes on, to keep its ranks in step."""

    def __init__(
        self,
        links: Links,
        placement: Placement,
        group: Group,
        device: torch.device,
        report: Callable[[str], None],
    ) -> None:
        self._links, self._placement, self._device = links, placement, device
        self._report = report
        self._first_wrong: str | None = None
        self._salts = itertools.count()
        self._group, self._is_stage = group, is_stage(group, placement.tensor_size)

    def run(self, in_graphs: bool) -> TrialResult:
        in_graphs = in_graphs and self._device.type != "cpu" and self._is_stage
        for size, dtype in zip(_CHECKED_BYTES, itertools.cycle((*_TYPES, _TYPES[0]))):
            x = self._empty(size, dtype)
            if self._is_stage:
                self._check_collectives(x, partial(self._collectives, x), f"{size} bytes")
                self._check_gather(x)
            else:
                self._check_pair(x)
        for size in _GRAPHED_BYTES if in_graphs else ():
            self._check_graph(size)
        seconds = {size: self._time(size, in_graphs) for size in TIMED_BYTES}
        return TrialResult(seconds, self._first_wrong)

    def _collectives(self, x: Tensor) -> list[Tensor]:
        return [self._links.all_reduce(x.clone()), self._links.all_gather(x)]

    def _check_collectives(self, x: Tensor, work: Callable[[], list[Tensor]], what: str) -> None:
        self._report(f"adding and gathering {what}")
        salt = next(self._salts)
        terms = torch.stack([self._period(rank, salt) for rank in self._group])
        x.copy_(self._repeated(terms[self._placement.tensor_rank], x))
        total, gathered = work()
        self._compare(total, self._repeated(terms.sum(0), x), f"sum of {what}")
        self._compare(gathered, self._repeated(terms, x), f"gather of {what}")

    def _check_gather(self, x: Tensor) -> None:
        salt = next(self._salts)
        terms = self._repeated(torch.stack([self._period(rank, salt) for rank in self._group]), x)
        if (gathered := self._links.gather(terms[self._placement.tensor_rank].clone())) is not None:
            self._compare(gathered, terms, f"gather on one rank of {x.nbytes} bytes")

    def _check_graph(self, size: int) -> None:
        self._report(f"capturing a graph of {size} bytes")
        x = self._empty(size, torch.float16)
        results: list[Tensor] = []
        graph = _capture(lambda: results.extend(self._collectives(x)))

        def replay() -> list[Tensor]:
            graph.replay()
            return results

        for _ in range(3):
            self._check_collectives(x, replay, f"{size} bytes in a graph")

    def _check_pair(self, x: Tensor) -> None:
        self._report(f"passing on {x.nbytes} bytes")
        sent = self._repeated(self._period(self._group[0], next(self._salts)), x)
        if self._placement.rank == self._group[0]:
            self._links.send(sent)
        else:
            self._links.receive(x)
            self._compare(x, sent, f"copy of {x.nbytes} bytes")

    def _time(self, size: int, in_graphs: bool) -> float:
        """Of an all-reduce or, for a pair, of passing a message on."""
        self._report(f"timing {size} bytes")
        x = self._empty(size, torch.bfloat16).zero_()
        is_small = size in _GRAPHED_BYTES
        count = _SMALL_BURST if is_small else 1

        def burst() -> None:
            for _ in range(count):
                self._move(x)

        work = _capture(burst).replay if in_graphs and is_small else burst
        samples = []
        for _ in range(_SAMPLES if is_small else 3):
            start = time.perf_counter()
            work()
            self._finish()
            samples.append((time.perf_counter() - start) / count)
        return statistics.median(samples)

    def _move(self, x: Tensor) -> None:
        if self._is_stage:
            self._links.all_reduce(x)
        elif self._placement.rank == self._group[0]:
            self._links.send(x)
        else:
            self._links.receive(x)

    def _compare(self, found: Tensor, expected: Tensor, what: str) -> None:
        self._finish()
        if not torch.equal(found, expected):
            self._first_wrong = self._first_wrong or what

    def _finish(self) -> None:
        if self._device.type != "cpu":
            torch.cuda.current_stream().synchronize()
        self._links.check()

    def _empty(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(size // dtype.itemsize, dtype=dtype, device=self._device)

    def _period(self, rank: int, salt: int) -> Tensor:
        """Whole numbers so small that every type holds their sums exactly, in any order."""
        scrambled = (torch.arange(_PERIOD) * (2 * rank + 3) + 17 * rank + 5 * salt) % _PERIOD
        return 1 + scrambled % max(1, _EXACT_UP_TO // len(self._group))

    def _repeated(self, periods: Tensor, like: Tensor) -> Tensor:
        tiled = periods.to(like).tile(len(like) // _PERIOD + 1)
        return tiled[..., : len(like)].contiguous()


def _capture(work: Callable[[], object]) -> SegmentedGraph:
    torch.cuda.synchronize()
    return SegmentedGraph(work, torch.cuda.graph_pool_handle())
