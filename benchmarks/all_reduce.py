"""Time an all-reduce of 8 KiB, and hold it against the goals.

    python benchmarks/all_reduce.py

Between two CPU processes it compares shm and tcp with Gloo. With a GPU, it also times the in-graph
kernel between two streams of one process: two processes would only take turns on the card.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import time

import torch

from inspan.core.protocol.ranks import LinkRoute, Placement, Rank
from inspan.keeper.drivers import new_memory
from inspan.transport import board_kernel
from inspan.transport.in_graph import map_board
from inspan.transport.links import Links
from inspan.transport.segments import SegmentedGraph
from inspan.transport.wires.board import GAVE_UP_WORD, board_bytes

GOAL_BYTES = 8 << 10
GOALS_OVER_GLOO = {"shm": 20, "tcp": 5}
GOAL_IN_GRAPH_US = 10
SIZES = {GOAL_BYTES: 200, 1 << 20: 10, 16 << 20: 1}  # and the calls in one sample
SAMPLES = 9


class Rendezvous:
    def __init__(self, posted):
        self.put, self._posted = posted.__setitem__, posted

    def get(self, key, seconds):
        deadline = time.monotonic() + seconds
        while key not in self._posted:
            assert time.monotonic() < deadline, f"the other rank never posted {key}"
            time.sleep(0.01)
        return self._posted[key]


def time_rank(rank, posted, secret):
    torch.set_num_threads(1)
    ranks = (Rank(0, "here", "127.0.0.1", "lo", 0, 1),) * 2
    placement, cpu = Placement(rank, ranks, 2, secret), torch.device("cpu")
    links = {
        name: Links({(0, 1): LinkRoute(name)}, placement, cpu, Rendezvous(posted))
        for name in ("gloo", "tcp", "shm")
    }
    samples = {(name, size): [] for name in links for size in SIZES}
    for _ in range(SAMPLES):  # in turn, so that noise falls on all alike
        for name, size in samples:
            x = links[name].all_reduce(torch.ones(size // 4))
            assert x.eq(2).all()
            links[name].all_reduce(x.zero_())
            start = time.perf_counter()
            for _ in range(SIZES[size]):
                links[name].all_reduce(x)
            samples[name, size].append((time.perf_counter() - start) / SIZES[size] * 1e6)
    return {key: statistics.median(times) for key, times in samples.items()}


def between_cpu_ranks():
    context, secret = multiprocessing.get_context("spawn"), os.urandom(32)
    with context.Manager() as manager, context.Pool(2) as pool:
        posted = manager.dict()
        work = pool.starmap_async(time_rank, [(rank, posted, secret) for rank in (0, 1)])
        times = work.get(600)[0]
    print(f"{'median µs':10}" + "".join(f"{size >> 10:>8} KiB" for size in SIZES))
    for name in ("gloo", "tcp", "shm"):
        print(f"{name:10}" + "".join(f"{times[name, size]:12.1f}" for size in SIZES))
    gains = {name: times["gloo", GOAL_BYTES] / times[name, GOAL_BYTES] for name in GOALS_OVER_GLOO}
    for name, goal in GOALS_OVER_GLOO.items():
        print(f"{name} is {gains[name]:.1f} times as fast as Gloo at 8 KiB (goal: {goal})")
    return all(gains[name] >= goal for name, goal in GOALS_OVER_GLOO.items())


def in_graph_microseconds(size, calls=100):
    device = torch.device("cuda")
    board = map_board(new_memory(board_bytes(2)), device)
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    states = [board_kernel.new_state(device) for _ in streams]
    tensors = [torch.zeros(size // 2, dtype=torch.bfloat16, device=device) for _ in streams]
    polls = board_kernel.polls_within(25)
    # Alone on a board of its own: loading a kernel must not wait for one that spins.
    alone = map_board(new_memory(board_bytes(1)), device)
    board_kernel.exchange(tensors[0], None, alone, board_kernel.new_state(device), 0, polls)
    torch.cuda.synchronize()

    def capture(member):
        def work():
            for _ in range(calls):
                board_kernel.exchange(tensors[member], None, board, states[member], member, polls)

        with torch.cuda.stream(streams[member]):
            return SegmentedGraph(work, torch.cuda.graph_pool_handle())

    graphs, samples = [capture(0), capture(1)], []
    for _ in range(SAMPLES):
        for tensor in tensors:
            tensor.fill_(2.0**-calls)
        torch.cuda.synchronize()
        start = time.perf_counter()
        for stream, graph in zip(streams, graphs, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        samples.append((time.perf_counter() - start) / calls * 1e6)
        assert not board[:, 0, GAVE_UP_WORD].any(), "the streams did not run at once"
        assert all(tensor.eq(1).all() for tensor in tensors), "the sums are wrong"
    return statistics.median(samples)


def between_streams():
    times = {size: in_graph_microseconds(size) for size in (GOAL_BYTES, 64 << 10, 1 << 20)}
    for size, microseconds in times.items():
        print(f"in a graph on the {torch.cuda.get_device_name()}: {size >> 10} KiB", end=" ")
        print(f"in {microseconds:.1f} µs")
    print(f"(goal: 8 KiB in {GOAL_IN_GRAPH_US} µs)")
    return times[GOAL_BYTES] <= GOAL_IN_GRAPH_US


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__.splitlines()[0]).parse_args()
    met = [between_streams()] if torch.cuda.is_available() else []
    sys.exit(0 if all([*met, between_cpu_ranks()]) else 1)
