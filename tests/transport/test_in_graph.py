"""The in-graph kernel: on the GPU where there is one, else in Triton's interpreter."""

import pytest
import torch

pytest.importorskip("triton")

from inspan.core.protocol.ranks import LinkRoute
from inspan.keeper.drivers import new_memory
from inspan.transport import board_kernel
from inspan.transport.in_graph import map_board
from inspan.transport.wires.board import GAVE_UP_WORD, HEADER_WORDS, board_bytes
from tests.transport.member import TYPES, members

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::DeprecationWarning:triton")]
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def board(monkeypatch):
    monkeypatch.setattr(board_kernel, "PROGRAMS", 2)
    return map_board(new_memory(board_bytes(2)), DEVICE)


def post(board, number, x):
    """Play member 1."""
    words = x.view(torch.int32).long() & 0xFFFFFFFF
    board[1, number % 2, HEADER_WORDS : HEADER_WORDS + len(words)] = words | (number << 32)


def summed(board, state, x, polls=20):
    x = x.to(DEVICE, copy=True)
    board_kernel.exchange(x, None, board, state, 0, polls)
    return x.cpu()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, on overflow
@pytest.mark.parametrize("dtype", TYPES)
def test_edge_values_round_as_torch_does(board, dtype):
    info = torch.finfo(dtype)
    values = [0, 1, -1, 1 + info.eps, info.eps / 2, info.max, info.tiny, torch.inf, -torch.inf]
    ours, theirs = torch.cartesian_prod(*[torch.tensor([*values, torch.nan])] * 2).T.to(dtype)
    ours, theirs = ours.contiguous(), theirs.contiguous()
    post(board, 1, theirs)
    found = summed(board, board_kernel.new_state(DEVICE), ours)
    torch.testing.assert_close(found, ours + theirs, rtol=0, atol=0, equal_nan=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("last", "then"), [(2**31 - 1, -(2**31)), (-1, 0)])
def test_round_numbers_wrap(board, last, then):
    state = board_kernel.new_state(DEVICE)
    state[:-1] = last
    post(board, then, torch.full((300,), 2.0))
    assert summed(board, state, torch.ones(300)).eq(3).all()
    assert board[0, 0, GAVE_UP_WORD] == 0


def test_a_stale_word_is_waited_for_and_then_given_up_on_for_good(board):
    state = board_kernel.new_state(DEVICE)
    post(board, -1, torch.ones(300))
    post(board, 1, torch.ones(299))
    summed(board, state, torch.ones(300))
    assert board[0, 0, GAVE_UP_WORD] == 2

    polls = board_kernel.polls_within(86400)  # which would outlast the test's limit
    assert polls > 2**32
    summed(board, state, torch.ones(300), polls)


def test_three_processes_by_shared_memory_and_through_relays():
    if DEVICE.type != "cpu":
        pytest.skip("test_two_ranks_on_one_card.py covers this")
    with members(3) as check:
        assert check(LinkRoute("shm", in_graph=True), [0, 0, 0]) == []
        assert check(LinkRoute("tcp", in_graph=True), [0, 1, 0]) == []
