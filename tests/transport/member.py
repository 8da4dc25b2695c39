"""Ranks as processes, which hold random sums against a plain sum in float32."""

import traceback
from contextlib import contextmanager

import torch
from msgspec.structs import replace

from inspan.core.deadline import Deadline
from inspan.core.ipc.channel import wait
from inspan.core.ipc.process import channel_to_parent, die_with_parent
from inspan.core.ipc.rendezvous import Put, Rendezvous
from inspan.core.settings import Settings
from inspan.diagnosis.probe_messages import TakeDevice, Trial, TrialResult
from inspan.engine.launcher import LocalLauncher
from inspan.engine.rank_group import RankGroup
from inspan.transport import board_kernel
from inspan.transport.links import Links
from inspan.transport.segments import SegmentedGraph
from inspan.transport.wires.board import MESSAGE_BYTES
from inspan.worker.probe.links import take_device

TYPES = (torch.float32, torch.float16, torch.bfloat16)


@contextmanager
def members(count):
    """All on device 0. Gives a function that runs the checks, and lists each rank's failure."""
    settings = Settings(model="", tensor_parallel_size=count, device_ids=(0,) * count)
    group = RankGroup(LocalLauncher(settings, 0), "tests.transport.member", TrialResult, {})

    def check(route, machines, tensor_size=count):
        ranks = tuple(replace(s, machine=m) for s, m in zip(group.ranks, machines, strict=True))
        for rank, channel in enumerate(group.channels):
            channel.send(TakeDevice(replace(group.placement(rank, tensor_size), ranks=ranks)))
            channel.send(Trial(tuple(range(count)), route, in_graphs=torch.cuda.is_available()))
        failures, deadline = [], Deadline("the ranks", 200)
        while len(failures) < count and not any(failures):
            assert not deadline.passed, [member.examine() for member in group.processes]
            wait(group.channels, deadline.remaining)
            failures += [outcome.first_wrong for _, outcome in group.receive()]
        return [failure for failure in failures if failure]

    try:
        yield check
    finally:
        group.stop()


def random_terms(placement, count, dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(len(placement.ranks), count, generator=generator).to(dtype)


def plain_sum(terms):
    return sum(terms.float()).to(terms.dtype)


def check_eagerly(links, placement, device):
    counts = [1, 7, 600]
    if device.type != "cpu":
        counts += [4096, 100_001, MESSAGE_BYTES // 4, MESSAGE_BYTES]
    for count in counts:
        for dtype in TYPES:
            terms = random_terms(placement, count, dtype, count)
            x = terms.to(device)[placement.rank]
            assert torch.equal(links.all_gather(x).cpu(), terms), (count, dtype)
            gathered = links.gather(x)
            assert gathered is None if placement.rank else torch.equal(gathered.cpu(), terms)
            assert torch.equal(links.all_reduce(x.clone()).cpu(), plain_sum(terms)), (count, dtype)


def check_in_a_graph(links, placement, device):
    for count, dtype in [(4096, torch.bfloat16), (333, torch.float16), (1 << 21, torch.float32)]:
        x, results = torch.zeros(count, dtype=dtype, device=device), []

        def work(x=x, results=results):
            once = links.all_reduce(x * 2)
            results += [links.all_reduce(links.all_reduce(once / 2)) / 4, links.all_gather(x)]

        torch.cuda.synchronize()
        graph = SegmentedGraph(work, torch.cuda.graph_pool_handle())
        for seed in range(3):
            terms = (random_terms(placement, count, dtype, seed) * 8).round()  # sums stay exact
            x.copy_(terms[placement.rank])
            graph.replay()
            assert torch.equal(results[0].cpu(), plain_sum(terms)), (count, dtype)
            assert torch.equal(results[1].cpu(), terms), (count, dtype)


def check_pipeline(links, placement, device):
    for count in (256, 5_000_000, 1, 4096):
        sent = random_terms(placement, count, torch.bfloat16, count)[0]
        if placement.rank == 0:
            links.send(x := sent.to(device))
            x.zero_()
        else:
            links.receive(x := torch.empty_like(sent, device=device))
            assert torch.equal(x.cpu(), sent), count


def run_checks(engine, placement, trial, device):
    if device.type == "cpu":
        # The interpreter runs programs in turn, and a relay waits for all of a message.
        board_kernel.PROGRAMS = 3 if trial.route.transport == "shm" else 1
    rendezvous = Rendezvous(engine, placement.rank, len(placement.ranks))
    links = Links({trial.group: trial.route}, placement, device, rendezvous)
    if placement.stages > 1:
        check_pipeline(links, placement, device)
    else:
        check_eagerly(links, placement, device)
        if trial.in_graphs:
            check_in_a_graph(links, placement, device)
    links.check()
    return links


def serve():
    die_with_parent()
    engine, orders, kept, device = channel_to_parent(TakeDevice | Trial | Put), [], [], None
    while True:
        while len(orders) < 2:
            wait([engine], None)
            orders += engine.receive()
        placement, trial = orders.pop(0).placement, orders.pop(0)
        device = device or take_device(placement.own)
        try:
            kept.append(run_checks(engine, placement, trial, device))
            engine.send(TrialResult({}, None))
        except Exception:
            engine.send(TrialResult({}, traceback.format_exc()))


if __name__ == "__main__":
    serve()
