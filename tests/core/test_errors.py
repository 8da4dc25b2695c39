import pickle
import socket

import pytest

from inspan.core.errors import Cause, Fault, InspanError
from inspan.core.ipc import process
from inspan.core.ipc.channel import Channel

ERROR = InspanError(Cause.PORT_IN_USE, "Port 1 is taken.", "Use another.")


def reported(error):
    def serve(_):
        raise error

    child, parent = socket.socketpair()
    with child, parent, pytest.MonkeyPatch.context() as patch:
        patch.setattr(process, "die_with_parent", lambda: None)
        patch.setattr(process, "channel_to_parent", lambda kind: Channel(child, kind))
        with pytest.raises(SystemExit, match="1"):
            process.run_child("The worker", Fault, serve)
        (fault,) = Channel(parent, Fault).receive()
    return fault.error()


def test_an_error_prints_its_cause_and_fix_even_after_pickling():
    copy = pickle.loads(pickle.dumps(ERROR))
    assert str(copy) == str(ERROR) == "[port-in-use] Port 1 is taken.\nFix: Use another."


def test_a_known_fault_reaches_the_parent_with_no_traceback(capsys):
    assert str(reported(ERROR)) == str(ERROR)
    assert capsys.readouterr().err == ""


def test_a_bug_is_logged_and_reaches_the_parent_as_an_internal_error(capsys):
    error = reported(KeyError("slot"))
    assert (error.cause, error.seen) == ("internal-error", "The worker raised KeyError: 'slot'")
    assert "KeyError" in capsys.readouterr().err
