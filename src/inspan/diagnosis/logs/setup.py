"""What a log tells of the machine and the software that it came from."""

import itertools
import re
from collections.abc import Sequence

from inspan.diagnosis import targets
from inspan.diagnosis.logs.course import starts
from inspan.diagnosis.logs.scan import Hit, Log
from inspan.diagnosis.logs.signs import TERMS

_LOCAL_ONLY = TERMS["local_only"]
_ADDRESS = r"(\d+\.\d+\.\d+\.\d+)"
_ODD_ADDRESS = rf"(?:using|\]) {_LOCAL_ONLY}:{_ADDRESS}<"
_BOOTSTRAP_ADDRESS = rf"bootstrap: using [\w.-]+:{_ADDRESS}<"
_CALLED_ADDRESS = rf"connect(?:ing)? to {_ADDRESS}<"
_VPN_RANGE = re.compile(r"100\.(?:6[4-9]|[7-9]\d|1[01]\d|12[0-7])\.")
_OVERRIDE = TERMS["override"]
_CARD_NAME = rf"(?:instinct|radeon|amd|ryzen|gpu:?|\dx) (?:ai)? (?:pro)? ({targets.CARD_NAMES})"
_CARD_TARGET = r"(?:name:|arch:?|archname[=:]|\(|gpu:?|gfx version:) (gfx(?:9\w\w|1\d\d\w))[^;]"
_KFD_TARGET = r"gfx_target_version:? (9\d{4}|1\d{5})"
_NCCL_VERSION = r"(?:nccl==|[nr]ccl version :?) (2\.\d+\.\d)"
_WANTED_GPUS = r"(?:world_size|tensor_parallel_size)[=:] (\d+)"
_RAY_GPUS = r"[\d.]+/(\d+)\.0 gpu"
_RAY_NODE = rf"(?:existing ray cluster at address:|local node ip:|/1\.0 node:) {_ADDRESS}"
_WANTED_NODE = r"node:([\w.-]+): 0\.001"
PATTERNS = (
    *(_OVERRIDE, _CARD_NAME, _CARD_TARGET, _KFD_TARGET),
    *(_NCCL_VERSION, _WANTED_GPUS, _RAY_GPUS, _RAY_NODE, _WANTED_NODE),
    *(_ODD_ADDRESS, _BOOTSTRAP_ADDRESS, _CALLED_ADDRESS),
)


def foreign_override(log: Log) -> Sequence[Hit]:
    """An override for another family than the card's, or a card that goes by such a name."""
    named = [(hit, targets.gfx_like_card(hit.groups[0])) for hit in log.hits(_CARD_NAME)]
    named += [(hit, targets.gfx_of_kfd(int(hit.groups[0]))) for hit in log.hits(_KFD_TARGET)]
    reported = [(hit, hit.groups[0]) for hit in log.hits(_CARD_TARGET)]
    for override in log.hits(_OVERRIDE):
        posed = targets.gfx_of_override(override.groups[0]) or ""
        for card, gfx in (*named, *reported):
            if gfx and not targets.are_siblings(gfx, posed):
                return [override, card]
    for (card, gfx), (report, posed) in itertools.product(named, reported):
        if card.line == report.line and gfx and not targets.are_siblings(gfx, posed):
            return [card]
    return []


def mixed_nccl(log: Log) -> Sequence[Hit]:
    """Two versions within one run."""
    for one, other in itertools.pairwise(log.hits(_NCCL_VERSION)):
        same_run = not any(one.position < start < other.position for start in starts(log))
        if same_run and one.groups != other.groups:
            return [one, other]
    return []


def calls_odd_address(log: Log) -> Sequence[Hit]:
    """A rank connects to an address that NCCL lists on a bridge or a tunnel."""
    pairs = itertools.product(log.hits(_CALLED_ADDRESS), log.hits(_ODD_ADDRESS))
    return next(([odd, call] for call, odd in pairs if call.groups == odd.groups), [])


def calls_across_tunnel(log: Log) -> Sequence[Hit]:
    """A rank connects within the range that VPNs take, and NCCL lists an interface there."""
    odd, calls = (
        [hit for hit in log.hits(pattern) if _VPN_RANGE.match(hit.groups[0])]
        for pattern in (_ODD_ADDRESS, _CALLED_ADDRESS)
    )
    return [odd[0], calls[0]] if odd and calls else []


def separate_networks(log: Log) -> Sequence[Hit]:
    """Two nodes chose addresses that have not even their first two numbers in common."""
    for one, other in itertools.pairwise(log.hits(_BOOTSTRAP_ADDRESS)):
        if one.groups[0].split(".")[:2] != other.groups[0].split(".")[:2]:
            return [one, other]
    return []


def ray_has_the_gpus(log: Log) -> Sequence[Hit]:
    wanted = max((int(hit.groups[0]) for hit in log.hits(_WANTED_GPUS)), default=1)
    return [hit for hit in log.hits(_RAY_GPUS) if int(hit.groups[0]) >= wanted]


def ray_lacks_the_gpus(log: Log) -> Sequence[Hit]:
    return [] if ray_has_the_gpus(log) else log.hits(_RAY_GPUS)


def wants_unknown_node(log: Log) -> Sequence[Hit]:
    """vLLM pins its first worker to its own address, which Ray may know by another."""
    known = log.hits(_RAY_NODE)
    addresses = [hit.groups for hit in known]
    strangers = [hit for hit in log.hits(_WANTED_NODE) if hit.groups not in addresses]
    return [strangers[0], known[0]] if strangers and known else []
