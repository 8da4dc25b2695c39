"""Every transport gives the sums that float64 does, with the same bits on each rank."""

import pytest
import torch

from inspan.core.protocol.ranks import LinkRoute
from tests.transport.ranks import joined, together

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


def test_each_group_takes_its_own_route():
    """A stage on one machine that has left shared memory must not be given it back as `tcp`."""
    names = {(0, 1): "shm", (2, 3): "tcp", (0, 2): "gloo", (1, 3): "tcp"}
    ranks = joined({g: LinkRoute(name) for g, name in names.items()}, [0, 0, 1, 1], tensor_size=2)
    sums = together(lambda links, x: links.all_reduce(x), ranks, torch.arange(4.0)[:, None].clone())
    assert torch.cat(sums).tolist() == [1, 1, 5, 5]
    for sender in (0, 1):
        ranks[sender].send(torch.ones(3))
        ranks[sender + 2].receive(arrived := torch.zeros(3))
        assert arrived.all()
    for link in (link for links in ranks for link in links._all):
        host = link.rung_for(arrived).plain._host
        assert type(getattr(host, "_other", host)).__name__.lower().startswith(names[link.group])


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
