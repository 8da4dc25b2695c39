"""The ranks of one machine can be reached from no other, whatever the user's variables name."""

import ipaddress
import socket

import psutil
import pytest
import torch

from inspan.core.protocol.ranks import LinkRoute
from inspan.transport.nccl import NcclGroup
from inspan.transport.wires.bootstrap import Bootstrap
from tests.transport.ranks import Store, joined, placements


def bound_addresses():
    sockets = psutil.Process().net_connections("inet")
    return {one.laddr for one in sockets if one.laddr}


def assert_keeps_to_loopback(monkeypatch, connect):
    others = [
        name
        for name, entries in psutil.net_if_addrs().items()
        if name != "lo" and any(entry.family == socket.AF_INET for entry in entries)
    ]
    for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        monkeypatch.setenv(name, others[0] if others else "eth0")
    before = bound_addresses()
    _links = connect()
    opened = bound_addresses() - before
    assert opened and all(ipaddress.ip_address(at.ip).is_loopback for at in opened), opened


@pytest.mark.parametrize("transport", ["gloo", "tcp"])
def test_host_transports(monkeypatch, transport):
    assert_keeps_to_loopback(monkeypatch, lambda: joined(LinkRoute(transport), [0, 0]))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_nccl(monkeypatch):
    bootstrap = Bootstrap(placements([0])[0], Store(), "test")
    assert_keeps_to_loopback(monkeypatch, lambda: NcclGroup(bootstrap, [0]))
