import fcntl
import resource
import socket

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inspan.core.deadline import Deadline
from inspan.core.errors import Fault
from inspan.core.ipc.channel import Channel, ChannelClosed, wait
from inspan.core.protocol.messages import (
    Abort,
    EngineToFront,
    EngineToWorker,
    FrontToEngine,
    Notice,
    Occupancy,
    Report,
    Submit,
    WorkerToEngine,
)
from inspan.core.protocol.request import Constraint, Output, Request, Sampling, TokenLogprobs
from inspan.core.protocol.step import Admission, Grant, StepPlan, StepResult

SAMPLING = Sampling(seed=2**64 - 1, logit_bias={7: -1.5}, stop_tokens=frozenset({2}), logprobs=0)
SCORES = [TokenLogprobs(float("-inf"), 3, [1], [-0.25])]
FAULT = Fault("nan-logits", "seen", "fix")


def frame(message):
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(4, "little") + body


@pytest.fixture
def sockets():
    left, right = socket.socketpair()
    with left, right:
        yield left, right


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.builds(Notice, st.text(max_size=300)), min_size=1, max_size=6), st.data())
def test_a_message_arrives_with_its_last_byte_however_the_stream_is_cut(messages, data):
    stream = b"".join(map(frame, messages))
    ends = [sum(len(frame(m)) for m in messages[: n + 1]) for n in range(len(messages))]
    cuts = sorted({*data.draw(st.lists(st.integers(1, len(stream)), max_size=12)), len(stream)})
    left, right = socket.socketpair()
    with left, right:
        channel, received = Channel(right, Notice), []
        for start, cut in zip([0, *cuts], cuts, strict=False):
            left.sendall(stream[start:cut])
            received += channel.receive()
            assert received == messages[: sum(end <= cut for end in ends)]


@pytest.mark.parametrize(
    ("direction", "message"),
    [
        (FrontToEngine, Submit([Request(1, [5, 6], 3, SAMPLING)])),
        (FrontToEngine, Abort([1, 2])),
        (EngineToWorker, StepPlan([0], [0], [2], [Admission(0, [5, 6], 2, SAMPLING)])),
        (EngineToWorker, StepPlan([0], [2], [1], grants=[Grant(0, 0, 1, [9])])),
        (WorkerToEngine, StepResult([[], [4]], {1: SCORES})),
        (WorkerToEngine, FAULT),
        (EngineToFront, Report([Output(1, [4]), Output(2, [], fault=FAULT)], Occupancy(), True)),
        (EngineToFront, Report([Output(1, [4], 16, SCORES, "stop")], Occupancy(1), False)),
    ],
)
def test_messages_arrive_as_sent(sockets, direction, message):
    Channel(sockets[0], direction).send(message)
    assert Channel(sockets[1], direction).receive() == [message]


def _damaged(body, changes, length):
    for place, byte in changes:
        body = body[: place % len(body)] + byte + body[place % len(body) + 1 :]
    return body[:length]


# Headers that promise four billion items or bytes, and nesting without end.
HOSTILE = [b"\xdd\xff\xff\xff\xff", b"\xdf\xff\xff\xff\xff", b"\xc6\xff\xff\xff\xff"]
HOSTILE += [b"\xdb\xff\xff\xff\xff", b"\x91" * 20_000, b"\x81\xa1k" * 10_000]
SOUND = Submit([Request(1, [5, 6], 3, SAMPLING, constraint=Constraint("regex", "é+"))])
BODIES = st.binary(max_size=40) | st.builds(
    _damaged,
    st.just(msgspec.msgpack.encode(SOUND)),
    st.lists(
        st.tuples(
            st.integers(0, 500), st.binary(min_size=1, max_size=1) | st.sampled_from(HOSTILE)
        ),
        max_size=3,
    ),
    st.none() | st.integers(0, 300),
)


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(BODIES)
def test_any_frame_is_a_message_or_ends_the_channel_for_both(body):
    left, right = socket.socketpair()
    with left, right:
        left.sendall(frame(SOUND) + len(body).to_bytes(4, "little") + body + frame(Abort([7])))
        channel = Channel(right, FrontToEngine)
        first, *rest = channel.receive()
        assert first == SOUND
        if rest:
            assert isinstance(rest[0], FrontToEngine) and rest[1:] == [Abort([7])]
        else:
            for end in (channel, Channel(left, EngineToFront)):
                with pytest.raises(ChannelClosed):
                    end.receive()


@settings(derandomize=True, database=None, deadline=None)
@given(st.binary(max_size=64))
def test_a_stream_of_noise_ends_as_a_closed_channel(noise):
    left, right = socket.socketpair()
    with left, right, pytest.raises(ChannelClosed):
        left.sendall(noise)
        left.close()
        channel = Channel(right, FrontToEngine)
        channel.receive()
        channel.receive()  # a short read leaves the stream's end for the next


def test_both_sides_can_send_more_than_the_socket_holds(sockets):
    channels = [Channel(end, Notice) for end in sockets]
    messages = [Notice("a" * 3_000_000), Notice("b")]
    for channel in channels:
        for message in messages:
            channel.send(message)
        assert channel.has_unsent
    received = [[], []]
    deadline = Deadline("both messages", 60)
    while min(map(len, received)) < len(messages):
        assert not deadline.passed, deadline
        wait(channels, deadline.remaining)
        for inbox, channel in zip(received, channels, strict=True):
            inbox += channel.receive()
    assert received == [messages, messages]


def test_last_words_are_read_before_the_loss_is_reported(sockets):
    dying, channel = sockets[0], Channel(sockets[1], Notice)
    channel.send(Notice("never read, which turns the close into a reset"))
    dying.sendall(frame(Notice("last words")) + frame(Notice("cut off"))[:-1])
    dying.close()
    channel.send(Notice("too late"))
    assert not channel.has_unsent
    assert channel.receive() == [Notice("last words")]
    with pytest.raises(ChannelClosed):
        channel.receive()


def test_waiting_works_in_a_process_with_many_open_files(sockets):
    soft, hard = limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < 2048:
        pytest.skip("this process may not open enough files")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    try:
        with socket.socket(fileno=fcntl.fcntl(sockets[1], fcntl.F_DUPFD, 1024)) as high:
            channel = Channel(high, Notice)
            sockets[0].sendall(frame(Notice("hello")))
            wait([channel], 60)
            assert channel.receive() == [Notice("hello")]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
