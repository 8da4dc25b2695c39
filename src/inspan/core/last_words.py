"""How a child process tells its parent why it is ending."""

import traceback
from typing import Any

from inspan.core.channel import Channel, wait
from inspan.core.deadline import Deadline
from inspan.core.errors import Fault, InspanError, as_fault


def report_failure(parent: Channel[Any], error: Exception, who: str) -> None:
    if not isinstance(error, InspanError):
        traceback.print_exception(error)
    parent.send(Fault.of(as_fault(error, who)))
    deadline = Deadline("the parent to read", 5.0)
    while parent.has_unsent and not deadline.passed:
        wait([parent], deadline.remaining)
