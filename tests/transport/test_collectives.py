"""Every transport gives the sums that float64 does, with the same bits on each rank."""

import itertools

import pytest
import torch
from msgspec.structs import replace

from inspan.core.protocol.ranks import LinkRoute
from inspan.transport.links import Links
from tests.transport.ranks import Store, joined, placements, together

LAYOUTS = [
    ("shm", [0, 0]),
    ("shm", [0] * 5),
    ("tcp", [0, 0]),
    ("tcp", [0, 0, 1]),
    ("gloo", [0, 0, 0]),
]
SHAPES = [(0,), (1,), (3, 333), (70_001,), (1_300_003,)]


def terms(ranks, shape, dtype):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(ranks, *shape, generator=generator).to(dtype)


@pytest.mark.parametrize(("transport", "machines"), LAYOUTS)
def test_sums_and_gathers(transport, machines):
    ranks = joined(LinkRoute(transport), machines)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        for shape in SHAPES:
            given = terms(len(ranks), shape, dtype)
            for gathered in together(lambda links, x: links.all_gather(x), ranks, given):
                assert torch.equal(gathered, given)
            first, *others = together(lambda links, x: links.gather(x), ranks, given)
            assert torch.equal(first, given) and others == [None] * len(others)
            sums = together(lambda links, x: links.all_reduce(x.clone()), ranks, given)
            assert all(torch.equal(total, sums[0]) for total in sums)
            tolerance = 16 * torch.finfo(dtype).eps
            torch.testing.assert_close(
                sums[0].double(), given.double().sum(0), rtol=0, atol=tolerance
            )
    assert {(links.begun, links.ended) for links in ranks} == {(45, 45)}


@pytest.mark.parametrize("transport", ["shm", "tcp", "gloo"])
def test_a_sender_runs_ahead_of_a_busy_stage(transport):
    first, middle, last = joined(LinkRoute(transport), [0, 0, 0], tensor_size=1)
    sizes = [256, 6_000_000, 1, 3_000_000]
    for step, size in enumerate(sizes):
        x = torch.arange(size) + float(step)
        first.send(x)
        x.zero_()
    for size in sizes:
        middle.receive(x := torch.empty(size))
        middle.send(x)
    for step, size in enumerate(sizes):
        last.receive(x := torch.empty(size))
        assert torch.equal(x, torch.arange(size) + float(step))


@pytest.mark.parametrize("transport", ["tcp", "gloo"])
def test_stages_sum_apart_and_pass_to_their_likes(transport):
    def step(links, rank):
        total = links.all_reduce(torch.tensor([10.0**rank]))
        if rank < 2:
            links.send(total + rank)
            return total.item()
        links.receive(passed := torch.empty(1))
        return (total + passed).item()

    ranks = joined(LinkRoute(transport), [0, 0, 1, 1], tensor_size=2)
    assert together(step, ranks, range(4)) == [11, 11, 1111, 1112]


@pytest.mark.parametrize("machines", [[0] * 4, [0, 1, 1, 0]])
def test_a_group_that_the_vendors_library_cannot_join_takes_the_host_path(machines, monkeypatch):
    """A stage of CPUs, and one of cards whose libraries differ."""
    versions = itertools.count()
    monkeypatch.setattr("inspan.transport.links.library_version", lambda: next(versions))
    places = placements(machines, tensor_size=2)
    seats = tuple(replace(r, device=None if at < 2 else 0) for at, r in enumerate(places[0].ranks))
    store, cpu = Store(), torch.device("cpu")
    ranks = together(
        lambda at: Links(LinkRoute("nccl"), replace(at, ranks=seats), cpu, store), places
    )
    sums = together(lambda links, x: links.all_reduce(x), ranks, torch.arange(4.0)[:, None].clone())
    assert torch.cat(sums).tolist() == [1, 1, 5, 5]
    ranks[1].send(torch.ones(3))
    ranks[3].receive(arrived := torch.zeros(3))
    assert arrived.all()


def test_only_large_sums_and_logits_are_narrowed():
    ranks = joined(LinkRoute("tcp"), [0, 1])
    for links in ranks:
        links.narrows = True
    small, large = terms(2, (1024,), torch.float32), terms(2, (8, 1024), torch.float32)
    for given, total in [(small, small.sum(0)), (large, large.bfloat16().sum(0).float())]:
        sums = together(lambda links, x: links.all_reduce(x.clone()), ranks, given)
        assert torch.equal(sums[0], total) and torch.equal(sums[1], total)
    gathered, nothing = together(lambda links, x: links.gather(x), ranks, large)
    assert torch.equal(gathered, large.bfloat16().float()) and nothing is None
    assert torch.equal(together(lambda links, x: links.all_gather(x), ranks, large)[0], large)
