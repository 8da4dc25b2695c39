"""How a rung fared, going down a chain of rungs, and making a route of those that passed."""

import math
from collections.abc import Callable, Sequence

import msgspec
from msgspec.structs import replace

from inspan.core.errors import Cause, Fault
from inspan.core.protocol.ranks import LinkRoute
from inspan.diagnosis.catalogue import CATALOGUE
from inspan.diagnosis.probe_messages import DECODE_BYTES, TIMED_BYTES

_OTHER_LIBRARY = (
    "Install a PyTorch with another version of the library; NCCL_DEBUG=INFO shows more."
)
_SUSPECTS = {
    "nccl": (Cause.COLLECTIVE_LIBRARY_BUG, _OTHER_LIBRARY),
    "gloo": (Cause.COLLECTIVE_LIBRARY_BUG, "Check GLOO_SOCKET_IFNAME, or try another PyTorch."),
    "rdma": (Cause.TRANSPORT_BROKEN, "Test the link with ibv_rc_pingpong, and check its MTU."),
    "tcp": (Cause.TRANSPORT_BROKEN, "Check the firewall and the MTU between the machines."),
}
_OWN_PATH = (Cause.TRANSPORT_BROKEN, CATALOGUE[Cause.TRANSPORT_BROKEN].fix)
# Other rungs of the same transport would only fail in the same way.
_INCURABLE = (
    Cause.GPU_ARCH_MISSING,
    Cause.MEMLOCK_LIMIT,
    Cause.MISSING_MODULE,
    Cause.PCIE_ATOMICS_MISSING,
    Cause.RDMA_MISCONFIGURED,
    Cause.VISIBLE_DEVICES_CONFLICT,
)
_WORTH_A_SECOND_TRANSPORT = 0.8  # of the first one's time


class Verdict(msgspec.Struct, frozen=True):
    route: LinkRoute
    fault: Fault | None = None
    seconds: dict[int, float] = {}  # for one message, by its size, if it passed

    @classmethod
    def failed(cls, route: LinkRoute, seen: str) -> "Verdict":
        """For a failure that named no cause itself."""
        cause, fix = _OWN_PATH if route.in_graph else _SUSPECTS.get(route.transport, _OWN_PATH)
        return cls(route, Fault(cause.value, seen, fix))

    @property
    def is_incurable(self) -> bool:
        return self.fault is not None and self.fault.cause in _INCURABLE

    def cured_by(self, cure: LinkRoute) -> "Verdict":
        """What cured a failure says what it was."""
        if not self.fault or self.fault.cause != Cause.COLLECTIVE_LIBRARY_BUG:
            return self
        added = set(cure.environment) - set(self.route.environment)
        if not added or "NCCL_PROTO" in added:  # the other cures avoid peer-to-peer access
            return self
        fix = "Boot with iommu=pt and turn ACS off in the firmware. On AMD, try amdgpu-dkms."
        return Verdict(self.route, Fault(Cause.P2P_BROKEN.value, self.fault.seen, fix))


def climb(chain: Sequence[LinkRoute], judge: Callable[[LinkRoute], Verdict]) -> list[Verdict]:
    """The verdicts up to the first pass."""
    failed: list[Verdict] = []
    for route in chain:
        if any(v.is_incurable and v.route.transport == route.transport for v in failed):
            continue
        verdict = judge(route)
        if not verdict.fault:
            return [*(earlier.cured_by(route) for earlier in failed), verdict]
        failed.append(verdict)
    return failed


def fastest(passed: Sequence[Verdict]) -> LinkRoute:
    """The best for decoding, with another for the sizes from which that one is clearly better."""
    small = min(passed, key=lambda verdict: verdict.seconds[DECODE_BYTES])
    bulk = min(passed, key=lambda verdict: verdict.seconds[TIMED_BYTES[-1]])
    last_loss = max(
        index
        for index, size in enumerate(TIMED_BYTES)
        if bulk.seconds[size] >= small.seconds[size] * _WORTH_A_SECOND_TRANSPORT
    )
    if last_loss == len(TIMED_BYTES) - 1:
        return small.route
    return replace(
        small.route,
        environment=small.route.environment | bulk.route.environment,
        bulk=bulk.route,
        bulk_bytes=math.isqrt(TIMED_BYTES[last_loss] * TIMED_BYTES[last_loss + 1]),
    )
