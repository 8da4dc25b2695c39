"""Finding the fastest tile for each kernel, by timing whole steps with one tile changed."""

import contextlib
import itertools
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from inspan.kernels import tiles
from inspan.kernels.tiles import Tile
from inspan.kernels.toolchain import compiling_only, triton
from inspan.transport.segments import SegmentedGraph

Step = Callable[[], Callable[[], Tensor]]  # lays a step out, and returns its forward pass
_REPLAYS = 7
_LEAST_GAIN = 0.005  # of a step's time; less is noise
_MOST_ERROR = 0.1  # rounding gives a hundredth, and a miscompiled kernel about one
# A pass of the compiler that fails raises RuntimeError.
_UNFIT = (triton.TritonError, RuntimeError) if triton else ()


class Timing(NamedTuple):
    milliseconds: float
    logits: Tensor


def time_step(step: Step) -> Timing:
    torch.cuda.empty_cache()  # of earlier graphs
    forward = step()
    logits = forward().float()
    graph = SegmentedGraph(forward, torch.cuda.graph_pool_handle())
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    times = (start.elapsed_time(end) for start, end in itertools.pairwise(marks))
    return Timing(statistics.median(times), logits)


def tune(step: Step, settled: set[str], tick: Callable[[], None]) -> None:
    """Choose, in `tiles.measured`, each tile that the step uses and that is not yet `settled`."""
    with tiles.recording_lookups() as lookups:
        step()()
    open_choices = {key: options for key, options in lookups.items() if key not in settled}
    settled.update(open_choices)
    for key in open_choices:
        tiles.measured.pop(key, None)
    _compile_all(step, open_choices, tick)
    for key, (default, *others) in open_choices.items():
        base = time_step(step)
        times = {}
        for tile in others:
            times[tile] = _milliseconds_with(step, key, tile, base.logits)
            tick()
        best = min(times, key=times.__getitem__, default=default)
        # Both are timed again, since the least of many timings is a lucky one.
        before = time_step(step).milliseconds
        if _milliseconds_with(step, key, best, base.logits) < before * (1 - _LEAST_GAIN):
            tiles.measured[key] = best


def _compile_all(step: Step, choices: dict[str, list[Tile]], tick: Callable[[], None]) -> None:
    """Only saves time: a tile that fails here fails again when it is timed."""
    with contextlib.suppress(*_UNFIT), compiling_only(lambda *_: tick()):
        for key, options in choices.items():
            for tile in options:
                with _trying(key, tile):
                    step()()


@contextlib.contextmanager
def _trying(key: str, tile: Tile) -> Iterator[None]:
    tiles.measured[key] = tile
    try:
        yield
    finally:
        del tiles.measured[key]


def _milliseconds_with(step: Step, key: str, tile: Tile, expected: Tensor) -> float:
    """Infinite if the tile does not compile or fit the card, or changes the logits."""
    try:
        with _trying(key, tile):
            timing = time_step(step)
    except _UNFIT:
        return float("inf")
    errors = (timing.logits - expected).norm(dim=1) / expected.norm(dim=1)
    return timing.milliseconds if errors.quantile(0.5) < _MOST_ERROR else float("inf")
