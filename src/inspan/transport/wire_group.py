"""Collectives on tensors in host memory, over a wire to each other rank."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from inspan.core.protocol.ranks import Group, TransportName
from inspan.transport.wires.bootstrap import Bootstrap, open_wire
from inspan.transport.wires.wire import exchange

_CHUNK_BYTES = 2 << 20  # summed while it is still in the processor's cache
_SCATTER_FROM_BYTES = 128 << 10  # below this, a second round costs more than the bytes it saves
_WRITABLE = 0x200
_view_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


class WireGroup:
    def __init__(self, transport: TransportName, bootstrap: Bootstrap, ranks: Group) -> None:
        self._size = len(ranks)
        self._group_rank = ranks.index(bootstrap.placement.rank)
        self._wires = {
            peer: open_wire(transport, bootstrap, ranks, rank)
            for peer, rank in enumerate(ranks)
            if peer != self._group_rank
        }
        self._other = next(iter(self._wires.values()))

    def all_reduce(self, x: Tensor) -> None:
        if x.nbytes > _CHUNK_BYTES:
            for chunk in x.view(-1).split(_CHUNK_BYTES // x.itemsize):
                self.all_reduce(chunk)
        elif self._size == 2:
            theirs = torch.empty_like(x)
            exchange([(self._other, _bytes(x))], [(self._other, _bytes(theirs))])
            x.add_(theirs)  # the order of two terms makes no difference
        elif x.nbytes < _SCATTER_FROM_BYTES:
            terms = x.new_empty(self._size, *x.shape)
            self.all_gather(x, terms)
            _sum_in_order(terms, x)
        else:
            self._reduce_by_shares(x.view(-1).tensor_split(self._size))

    def all_gather(self, x: Tensor, out: Tensor) -> None:
        self._collect([_bytes(x)] * self._size, out)

    def gather(self, x: Tensor, out: Tensor | None) -> None:
        if out is None:
            exchange([(self._wires[0], _bytes(x))], [])
        else:
            out[0] = x
            exchange([], [(wire, _bytes(out[peer])) for peer, wire in self._wires.items()])

    def send(self, x: Tensor) -> None:
        exchange([(self._other, _bytes(x))], [])

    def receive(self, into: Tensor) -> None:
        exchange([], [(self._other, _bytes(into))])

    def _reduce_by_shares(self, shares: Sequence[Tensor]) -> None:
        """Each rank sums one share, and hands the result round."""
        own, views = shares[self._group_rank], [_bytes(share) for share in shares]
        terms = own.new_empty(self._size, len(own))
        self._collect(views, terms)
        _sum_in_order(terms, own)
        exchange(
            [(wire, views[self._group_rank]) for wire in self._wires.values()],
            [(wire, views[peer]) for peer, wire in self._wires.items()],
        )

    def _collect(self, for_each: Sequence[memoryview], out: Tensor) -> None:
        """Row r of `out` gets what group rank r has for this one."""
        whole, size = _bytes(out), out.nbytes // self._size
        rows = [whole[peer * size : (peer + 1) * size] for peer in range(self._size)]
        rows[self._group_rank][:] = for_each[self._group_rank]
        exchange(
            [(wire, for_each[peer]) for peer, wire in self._wires.items()],
            [(wire, rows[peer]) for peer, wire in self._wires.items()],
        )


def _sum_in_order(terms: Tensor, out: Tensor) -> None:
    """`torch.sum` picks its order by processor and thread count, which ranks need not share."""
    first, *rest = terms.unbind()
    total = first.float() if first.itemsize < 4 else first
    for term in rest:
        total += term
    out.copy_(total)


def _bytes(x: Tensor) -> memoryview:
    """Valid while `x` lives. Going through NumPy would take as long as a small message does."""
    view: memoryview = _view_of(x.data_ptr(), x.nbytes, _WRITABLE)
    return view
