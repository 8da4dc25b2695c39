import textwrap

import pytest

from inspan.core.deadline import Deadline
from inspan.core.errors import Fault, InspanError
from inspan.core.ipc.channel import wait
from inspan.core.ipc.process import Child
from inspan.core.protocol.messages import Notice

PREAMBLE = """
import time
from inspan.core.ipc.channel import wait
from inspan.core.protocol.messages import Notice
from inspan.core.ipc.process import channel_to_parent
parent = channel_to_parent(Notice)
"""


@pytest.fixture
def start_child(tmp_path, monkeypatch):
    """The child's module is found only through the parent's sys.path, as in a notebook."""
    children = []

    def start(body):
        (tmp_path / "child_under_test.py").write_text(PREAMBLE + textwrap.dedent(body))
        monkeypatch.syspath_prepend(tmp_path)
        children.append(Child("child_under_test", Notice | Fault))
        return children[-1]

    yield start
    for child in children:
        child.stop(grace_seconds=0)


def next_messages(child):
    deadline = Deadline("the child to speak", 60)
    while not (messages := child.channel.receive()):
        assert not deadline.passed, deadline
        wait([child.channel], deadline.remaining)
    return messages


def test_a_child_answers_and_its_prints_stay_off_stdout(start_child, capfd):
    child = start_child("""
        print("noise")
        wait([parent], 60)
        parent.send(Notice(parent.receive()[0].text.upper()))
        raise SystemExit(3)
    """)
    child.channel.send(Notice("ping"))
    assert next_messages(child) == [Notice("PING")]
    assert child.stop(grace_seconds=60) == "exited with status 3"
    assert capfd.readouterr() == ("", "noise\n")


def test_asking_gives_each_answer_in_turn_and_then_the_childs_fault(start_child):
    child = start_child("""
        from inspan.core.errors import Fault
        question = parent.take()
        for answer in (question, Notice("more"), Fault("gpu-faulty", "It broke.", "")):
            parent.send(answer)
        time.sleep(600)
    """)

    def ask(seconds=60):
        return child.ask(Notice("ping"), Deadline("an answer", seconds))

    assert [ask(), ask()] == [Notice("ping"), Notice("more")]
    with pytest.raises(InspanError, match="gpu-faulty"):
        ask()
    with pytest.raises(TimeoutError, match="for an answer"):
        ask(seconds=0.05)


def test_a_child_that_ignores_the_hang_up_is_killed(start_child):
    child = start_child("""
        parent.send(Notice("stuck"))
        time.sleep(600)
    """)
    next_messages(child)
    assert child.stop(grace_seconds=0).startswith("was ended by signal 9")


def test_a_child_whose_parent_went_while_it_started_ends_at_once(start_child):
    child = start_child("""
        import os
        from inspan.core.ipc.process import die_with_parent
        wait([parent], 60)
        os.dup2(parent.fileno(), 0)  # as it is at the start
        die_with_parent()
        time.sleep(600)
    """)
    assert child.stop(grace_seconds=20) == "exited with status 0"
