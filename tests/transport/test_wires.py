"""Wires under bad conditions: dead peers, strangers, and odd message sizes."""

import gc
import os
import socket
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from inspan.core.errors import InspanError
from inspan.core.ipc.handshake import Invitation
from inspan.core.protocol.ranks import LinkRoute
from inspan.transport.segments import borrowed
from inspan.transport.wires.bootstrap import Bootstrap, open_wire
from inspan.transport.wires.wire import exchange
from tests.transport.ranks import Store, in_background, joined, placements, together


def bootstraps(machines):
    board = Store()
    return [Bootstrap(placement, board, "test") for placement in placements(machines)]


def wires(transport, machines=(0, 0)):
    pair = bootstraps(machines)[:2]
    group = tuple(range(len(machines)))
    return together(lambda at, peer: open_wire(transport, at, group, peer), pair, [1, 0])


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(0, 12), st.integers(-1, 1)), max_size=5))
def test_messages_of_any_size_cross_both_ways_at_once(transport, sizes):
    a, b = wires(transport)
    for slots, extra in sizes:
        size = max(0, (slots << 18) + extra)
        sent, got = [os.urandom(size) for _ in "ab"], [bytearray(size) for _ in "ab"]
        exchange(
            [(a, memoryview(sent[0])), (b, memoryview(sent[1]))],
            [(b, memoryview(got[0])), (a, memoryview(got[1]))],
        )
        assert got == sent


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_last_words_arrive_and_then_a_dead_peer_raises(transport):
    survivor, victim = wires(transport)
    exchange([(victim, memoryview(b"last"))], [])
    victim._socket.close()  # all that its peer sees of a death
    exchange([], [(survivor, memoryview(got := bytearray(4)))])
    assert got == b"last"
    huge = [(survivor, memoryview(bytearray(32 << 20)))]
    for sends, receives in ([], huge), (huge, []):
        with pytest.raises(InspanError, match=r"\[peer-unreachable\] The link to rank 1"):
            exchange(sends, receives)


@pytest.mark.parametrize(
    ("transport", "machines", "kind"),
    [
        ("tcp", [0, 0], "TcpWire"),
        ("tcp", [0, 1, 0], "TcpWire"),
        ("tcp", [0, 0, 1], "ShmWire"),
        ("rdma", [0, 0, 1], "ShmWire"),
    ],
)
def test_ranks_of_one_machine_among_several_share_memory(transport, machines, kind):
    assert [type(wire).__name__ for wire in wires(transport, machines)] == [kind] * 2


def test_shared_memory_is_no_file_in_dev_shm(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # as in conda's Pythons
    gc.collect()  # or an earlier test's addresses could be freed and used again

    def shared():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return {line for line in lines if " rw-s " in line}

    before = shared()
    ranks = joined(LinkRoute("shm"), [0, 0])
    together(lambda links: links.all_reduce(torch.ones(1 << 20)), ranks)
    assert {line.split()[5] for line in shared() - before} == {"/memfd:inspan"}


def test_only_a_peer_with_the_secret_gets_the_wire():
    host, guest = bootstraps([0, 1])
    hosting = in_background(host.socket_to, 1, False)
    invitation = msgspec.msgpack.decode(host.get("0-1"), type=Invitation)
    outsider = Bootstrap(
        msgspec.structs.replace(guest.placement, secret=b"other"), guest.rendezvous, "test"
    )
    with socket.create_connection(invitation.address):  # says nothing, and must hold up nobody
        with pytest.raises(InspanError, match="peer-unreachable"):
            outsider.socket_to(0, local=False)
        with guest.socket_to(0, local=False) as theirs, hosting.result(30) as ours:
            theirs.sendall(b"x")
            assert ours.recv(1) == b"x"


def test_the_wire_code_does_not_import_torch():
    code = "import sys, inspan.transport.wires.relay; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0


def test_a_borrowed_tensor_is_the_same_memory():
    whole = torch.arange(24.0).bfloat16().view(4, 6)
    with torch.inference_mode():
        part = borrowed(whole[1:3])
    part.neg_()
    assert whole.sign().sum(1).tolist() == [5, -6, -6, 6]
