"""Collectives that a GPU carries out alone, through host memory, so a graph can hold them."""

import mmap
import os

import torch
from torch import Tensor

from inspan.core.deadline import Deadline
from inspan.core.errors import Cause, Fault, InspanError
from inspan.core.ipc.channel import ChannelClosed
from inspan.core.ipc.process import Child
from inspan.core.protocol.ranks import Group, TransportName
from inspan.keeper.drivers import new_memory
from inspan.transport import board_kernel
from inspan.transport.wires import relay
from inspan.transport.wires.board import GAVE_UP_WORD, MESSAGE_BYTES, SLOT_WORDS, board_bytes
from inspan.transport.wires.bootstrap import ARRIVAL_SECONDS, Bootstrap, shares_memory
from inspan.transport.wires.shm import receive_memory, send_memory

_PORTABLE_AND_MAPPED = 3
_FIX = "Run `inspan links`. --disable-custom-all-reduce avoids this path."
# Memory that is unmapped while the driver has it registered spoils its addresses for reuse.
_registered: list[Tensor] = []


class InGraph:
    """Ranks that share memory share a board. The first of them runs its relay, if need be."""

    def __init__(
        self, transport: TransportName, bootstrap: Bootstrap, ranks: Group, device: torch.device
    ) -> None:
        placement = bootstrap.placement
        self._ranks = ranks
        self._group_rank = placement.tensor_rank
        self._polls = board_kernel.polls_within(placement.stall_timeout)
        self._relay: Child[relay.Relaying | Fault] | None = None
        islands: dict[int, list[int]] = {}  # group ranks, by their first one's rank
        for group_rank, rank in enumerate(ranks):
            first = next(r for r in ranks if shares_memory(transport, placement, ranks, r, rank))
            islands.setdefault(first, []).append(group_rank)
        if placement.rank in islands:
            descriptor = new_memory(board_bytes(len(ranks)))
            for group_rank in islands[placement.rank][1:]:
                with bootstrap.socket_to(ranks[group_rank], local=True) as connection:
                    send_memory(connection, descriptor)
            if len(islands) > 1:
                self._start_relay(transport, bootstrap, descriptor, islands)
        else:
            first = next(rank for rank, island in islands.items() if self._group_rank in island)
            with bootstrap.socket_to(first, local=True) as connection:
                descriptor = receive_memory(connection, first)
        self._board = map_board(descriptor, device)
        os.close(descriptor)
        self._gave_up = self._board.numpy()[self._group_rank, 0, GAVE_UP_WORD:]
        self._state = board_kernel.new_state(device)
        self.all_reduce(torch.zeros(1, device=device))  # compiles the kernel ahead of any capture

    @staticmethod
    def takes(x: Tensor) -> bool:
        return 0 < x.nbytes <= MESSAGE_BYTES and x.dtype in board_kernel.SUMMED_TYPES

    def all_reduce(self, x: Tensor) -> None:
        board_kernel.exchange(x, None, self._board, self._state, self._group_rank, self._polls)

    def all_gather(self, x: Tensor, out: Tensor) -> None:
        board_kernel.exchange(x, out, self._board, self._state, self._group_rank, self._polls)

    def gather(self, x: Tensor, out: Tensor | None) -> None:
        """A slot is free again only because every rank has waited for all the others."""
        self.all_gather(x, x.new_empty(len(self._ranks), *x.shape) if out is None else out)

    def check(self) -> None:
        try:
            for message in self._relay.channel.receive() if self._relay else ():
                if isinstance(message, Fault):
                    raise message.error()
        except ChannelClosed:
            raise _relay_lost() from None
        if missed := int(self._gave_up[0]):
            seen = f"The GPU gave up waiting for rank {self._ranks[missed - 1]}."
            raise InspanError(Cause.PEER_UNREACHABLE, seen, _FIX)

    def _start_relay(
        self,
        transport: TransportName,
        bootstrap: Bootstrap,
        board: int,
        islands: dict[int, list[int]],
    ) -> None:
        own = bootstrap.placement.rank
        remotes = [
            relay.Remote(bootstrap.socket_to(rank, local=False).detach(), rank, island)
            for rank, island in islands.items()
            if rank != own
        ]
        sockets = [remote.descriptor for remote in remotes]
        self._relay = Child(relay.__name__, relay.Relaying | Fault, fds=[board, *sockets])
        for descriptor in sockets:
            os.close(descriptor)
        orders = relay.Orders(transport, board, islands[own], remotes)
        try:
            self._relay.ask(orders, Deadline("the relay to start", ARRIVAL_SECONDS))
        except (ChannelClosed, TimeoutError):
            raise _relay_lost() from None


def _relay_lost() -> InspanError:
    return InspanError(Cause.WORKER_DIED, "The relay process has ended, or does not answer.", _FIX)


def map_board(descriptor: int, device: torch.device) -> Tensor:
    board = torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.int64)
    if device.type != "cpu":  # where Triton's interpreter can run the kernel
        runtime = torch.cuda.cudart()
        if code := int(
            runtime.cudaHostRegister(board.data_ptr(), board.nbytes, _PORTABLE_AND_MAPPED)
        ):
            seen = f"The GPU driver cannot map shared host memory (error {code})."
            raise InspanError(Cause.TRANSPORT_BROKEN, seen, "Update the GPU driver.")
        _registered.append(board)
    return board.view(-1, 2, SLOT_WORDS)
