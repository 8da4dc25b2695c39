from unittest.mock import Mock

import pytest

from inspan.core.errors import Cause, InspanError
from inspan.core.messages import Start
from inspan.core.settings import Settings
from inspan.engine.supervisor import Supervisor


@pytest.mark.parametrize("has_served", [True, False])
def test_a_machine_lost_while_workers_start_is_waited_for_once_it_has_served(has_served):
    front, launcher = Mock(), Mock()
    front.start = Start(Settings(model="unused"), 0)
    launcher.start.side_effect = InspanError(Cause.PEER_UNREACHABLE, "No answer.", "")
    launcher.renew.side_effect = InspanError(Cause.PEER_UNREACHABLE, "Waited in vain.", "")
    supervisor = Supervisor(front, launcher)
    supervisor._capacity = Mock() if has_served else None
    with pytest.raises(InspanError, match="Waited in vain" if has_served else "No answer"):
        supervisor.run()
