"""What passes between the processes about memory that outlives a worker."""

import msgspec

from inspan.core.protocol.offload import OffloadPlan


class KeeperAddress(msgspec.Struct, frozen=True):
    socket: bytes  # an abstract Unix one
    owner: int  # the pid that made the socket, which tells it from a later one of that name
    secret: bytes


class Kept(msgspec.Struct, frozen=True):
    """What a rank has in its keeper."""

    fingerprint: str  # of the weights' sizes and bytes
    parked_bytes: int  # of host memory, that a sleep needs; 0 if the device has no other
    is_worth_parking: bool  # false if much of what the rank holds would stay on the device
    offload: OffloadPlan = OffloadPlan()


class Park(msgspec.Struct, frozen=True, tag=True):
    """Save the idle pages to the host's tier, give back the device's memory, and stand by."""

    only_saves: bool = False  # as the workers are about to be ended


class Resume(msgspec.Struct, frozen=True, tag=True):
    """For those that stand by, once no other process can write to the memory."""

    is_trusted: bool = True  # if not, the weights are checked and the cache is dropped
    distrusts_from: int = 0  # and so is what went to disk from this time on, in nanoseconds


class Settled(msgspec.Struct, frozen=True, tag=True):
    """A worker's answer to Park or Resume."""
