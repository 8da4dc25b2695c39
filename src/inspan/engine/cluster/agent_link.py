"""A node's agent and its processes, as the engine sees them."""

import contextlib
import socket
import threading
from collections.abc import Mapping
from typing import Any

import ray

from inspan.core.deadline import Deadline
from inspan.core.errors import InspanError
from inspan.core.ipc.channel import Channel
from inspan.core.ipc.handshake import dial
from inspan.engine.cluster import lifeline
from inspan.engine.cluster.nodes import Node, out_of_reach, rays_reason, remote_fault

_CALL_SECONDS = 60.0
_PATIENT_SECONDS = 30.0  # a machine that is loading a model may be slow to answer
_BRISK_SECONDS = 3.0
_PING_EVERY_SECONDS = 0.5
_LAST_LINES_SECONDS = 1.0


class AgentLink:
    def __init__(self, node: Node, actor: Any) -> None:
        self.node = node
        self.actor = actor
        self.is_dead = False
        self._ping: Any = None
        self._pinged = Deadline("a ping", 0)

    def result(
        self, call: Any, seconds: float = _CALL_SECONDS, silence: float = _PATIENT_SECONDS
    ) -> Any:
        """Waits up to `seconds`, but only while the agent answers pings within `silence`."""
        deadline = Deadline("its agent", seconds)
        while not _is_ready(call, _PING_EVERY_SECONDS):
            if deadline.passed:
                raise out_of_reach(self.node.host, f"Inspan {deadline}")
            if not self.answers(silence) and not _is_ready(call, 0):
                raise out_of_reach(self.node.host, f"Its agent was silent for {silence:g} s")
        try:
            return ray.get(call, timeout=_BRISK_SECONDS)
        except ray.exceptions.RayError as error:
            if isinstance(error, ray.exceptions.RayTaskError) or "No module named" in str(error):
                raise remote_fault(self.node.host, error) from None
            raise out_of_reach(self.node.host, rays_reason(error)) from None

    def answers(self, seconds: float = _BRISK_SECONDS) -> bool:
        """Time that an earlier ping has gone unanswered counts, so asking again costs none."""
        if self._ping is None or _is_ready(self._ping, 0):
            self._ping = self.actor.ping.remote()
            self._pinged = Deadline("a ping", _PATIENT_SECONDS)
        waited = self._pinged.seconds - self._pinged.remaining
        try:
            ray.get(self._ping, timeout=max(0.0, seconds - waited))
        except ray.exceptions.RayError as error:
            self.is_dead = isinstance(error, ray.exceptions.ActorDiedError)
            return False
        return True


class RemoteProcess:
    """Its channel is a TCP connection straight to the process: Ray carries no message."""

    def __init__(
        self,
        agent: AgentLink,
        address: str,
        secret: bytes,
        module: str,
        incoming_type: Any,
        env: Mapping[str, str],
        silence: float,
    ) -> None:
        self._agent = agent
        invitations = agent.result(agent.actor.invite.remote(address))
        starting = agent.actor.start.remote(invitations, module, dict(env), silence)
        with contextlib.ExitStack() as on_failure:
            try:
                self._connection, self._lifeline = (
                    on_failure.enter_context(dial(invitation, secret)) for invitation in invitations
                )
            except OSError as error:
                raise out_of_reach(agent.node.host, f"Calling {address} failed: {error}") from None
            self.pid: int = agent.result(starting)
            on_failure.pop_all()
        self._connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.channel: Channel[Any] = Channel(self._connection, incoming_type)
        lifeline.tighten(self._lifeline, silence)
        self._relay = threading.Thread(target=self._relay_log, daemon=True)
        self._relay.start()

    def examine(self) -> str:
        try:
            return self._ask(self._agent.actor.examine.remote(self.pid))
        except InspanError as error:
            return error.seen

    def kill(self) -> None:
        _hang_up(self._lifeline, socket.SHUT_WR)

    def stop(self, grace_seconds: float) -> str:
        self.channel.close()
        try:
            ending = self._ask(self._agent.actor.stop.remote(self.pid, grace_seconds))
        except InspanError:
            ending = "was lost with its machine's agent" if self._agent.is_dead else "is cut off"
        else:
            self.kill()
            self._relay.join(_LAST_LINES_SECONDS)
        _hang_up(self._lifeline, socket.SHUT_RDWR)
        self._lifeline.close()
        return ending

    def _ask(self, call: Any) -> str:
        return str(self._agent.result(call, silence=_BRISK_SECONDS))

    def _relay_log(self) -> None:
        try:
            lifeline.relay_log(self._lifeline, f"{self._agent.node.host} pid {self.pid}")
        except OSError:  # its machine is gone, which an idle channel would never show
            _hang_up(self._connection, socket.SHUT_RDWR)


def _is_ready(call: Any, seconds: float) -> bool:
    return bool(ray.wait([call], timeout=seconds)[0])


def _hang_up(connection: socket.socket, how: int) -> None:
    with contextlib.suppress(OSError):  # already closed or broken
        connection.shutdown(how)
