"""Signs that the GPUs of one machine cannot work together."""

from inspan.core.errors import Cause
from inspan.diagnosis.logs import course, setup
from inspan.diagnosis.logs.sign import Confidence, Sign, either

_LIKELY, _POSSIBLE = Confidence.LIKELY, Confidence.POSSIBLE
_NO_ATOMICS = either(r"pcie atomics not enabled", r"pcie atomic ops is not supported")
_ILLEGAL_STATE = r"the operation cannot be performed in the present state|hiperrorillegalstate"
_PEER_DIRECT = r"via p2p/|missing iommu=pt|acsctl: srcvalid\+"
_PEERS_OFF = r"nccl_p2p_disable set by environment to 1"


def _works_with(setting: str) -> str:
    """How people say that a variable cures the fault."""
    works = r"(?:works?|starts?|runs?|fixed|fine|ok)"
    return either(
        rf"{works} (?:fine|only)? (?:with|by|if|when) (?:i set|setting)? {setting}",
        rf"{setting},? (?:it)? (?:works|starts|fixes|unblocks|helps|makes it|solves|resolves)",
        rf"(?:without|unless|workaround:?) {setting}",
    )


SIGNS = (
    Sign(
        Cause.PCIE_ATOMICS_MISSING,
        "HIP refused a kernel that needs PCIe atomics.",
        r"pcie atomics not enabled, hostcall not supported",
    ),
    Sign(
        Cause.PCIE_ATOMICS_MISSING,
        "HIP refused a kernel, and the driver says that the slot has no PCIe atomics.",
        _ILLEGAL_STATE,
        given=(_NO_ATOMICS,),
    ),
    Sign(
        Cause.PCIE_ATOMICS_MISSING,
        "HIP refused to launch a kernel, as it does without PCIe atomics.",
        _ILLEGAL_STATE,
        given=(either(setup.ROCM, r"hip (?:failure|error)"),),
        confidence=_LIKELY,
    ),
    Sign(
        Cause.PCIE_ATOMICS_MISSING,
        "The driver left out a card whose slot has no PCIe atomics.",
        r"pci rejects atomics",
        survivable=True,
    ),
    Sign(
        Cause.P2P_BROKEN,
        "ROCm could not share GPU memory between processes.",
        r"hipipc(?:get|open)memhandle.{0,60}(?:fail|invalid)|failed to create memory for ipc",
        survivable=True,
        fix="Set HSA_ENABLE_IPC_MODE_LEGACY=0, or 1 if it is 0 now: the legacy mode needs AMD's "
        "DKMS driver. Failing that, set NCCL_P2P_DISABLE=1, and for vLLM or SGLang pass "
        "--disable-custom-all-reduce.",
    ),
    Sign(
        Cause.P2P_BROKEN,
        "One GPU could not map another's memory.",
        either(
            r"peer access is not supported between these two devices",
            r"peer mapping resources exhausted",
            r"failed to (?:peer with device|open cuda ipc handle)",
            r"cudaipc(?:get|open)memhandle failed",
            r"transport/p2p\.cc:\d+ nccl warn (?:cuda|hip) failure \d* (?:invalid|mapping|oper)",
        ),
        survivable=True,
    ),
    Sign(
        Cause.P2P_BROKEN,
        "The IOMMU blocked a transfer while the ranks stood still.",
        r"amd-vi: event logged \[io_page_fault|dmar: \[dma (?:write|read)",
        given=(setup.SEVERAL_RANKS,),
        confidence=_LIKELY,
        survivable=True,
    ),
    Sign(
        Cause.COLLECTIVE_LIBRARY_BUG,
        "The ranks stalled with no error, on gfx12 cards with an RCCL that is known to do so.",
        course.stalled,
        given=(setup.GFX12, setup.RCCL_2_27_7, setup.SEVERAL_RANKS),
        confidence=_LIKELY,
    ),
    Sign(
        Cause.COLLECTIVE_LIBRARY_BUG,
        "The log ends at the first collective, on gfx12 cards with an RCCL that is known to hang.",
        course.stopped_at_first_collective,
        given=(setup.GFX12, setup.RCCL_2_27_7),
        confidence=_LIKELY,
    ),
    Sign(
        Cause.COLLECTIVE_LIBRARY_BUG,
        "The ranks stall unless the library is kept to its Simple protocol.",
        _works_with("nccl_proto=simple"),
        given=(course.stalled,),
        confidence=_LIKELY,
    ),
    Sign(
        Cause.COLLECTIVE_LIBRARY_BUG,
        "The log ends during the start, on gfx12 cards with an RCCL that is known to hang.",
        course.stopped_before_ready,
        given=(setup.GFX12, setup.RCCL_2_27_7, setup.SEVERAL_RANKS),
        unless=(r"nccl_proto (?:=|set by environment to) simple",),
        confidence=_POSSIBLE,
    ),
    Sign(
        Cause.COLLECTIVE_LIBRARY_BUG,
        "The ranks stalled on gfx12 cards. The log does not say which RCCL they use.",
        course.stalled,
        given=(setup.GFX12, setup.SEVERAL_RANKS),
        unless=(setup.OTHER_RCCL,),
        confidence=_POSSIBLE,
    ),
    Sign(
        Cause.COLLECTIVE_LIBRARY_BUG,
        "A collective failed on a Blackwell card, with an NCCL that is too old for it.",
        r"nccl (?:warn cuda failure|error: unhandled cuda error)|an illegal memory access was",
        given=(setup.BLACKWELL, setup.OLD_NCCL, setup.SEVERAL_RANKS),
        confidence=_LIKELY,
        fix="Upgrade NCCL: pip install --upgrade nvidia-nccl-cu12 (or -cu13).",
    ),
    Sign(
        Cause.SHM_TOO_SMALL,
        "There was no room in /dev/shm.",
        either(
            r"failed to extend /dev/shm/",
            r"error while creating shared memory segment.{0,80} no space left",
            r"posix_fallocate failed: no space left",
            r"no space left on device: /(?:psm_|dev/shm)",
            r"unable to (?:write to file </torch_|allocate shared memory)",
            r"insufficient (?:space in /dev/shm|shared memory \(shm\))",
            r"exceeds /dev/shm size",
        ),
        survivable=True,
    ),
    Sign(
        Cause.SHM_TOO_SMALL,
        "NCCL could not make a file in /dev/shm.",
        r"error while creating shared memory segment",
        unless=(r"shmutils\.cc:\d+ nccl warn (?:cuda|hip) failure",),  # made, but not mapped
        survivable=True,
    ),
    Sign(
        Cause.SHM_TOO_SMALL,
        "There was no room for a block of shared memory.",
        r"\[errno 28\] no space left on device",
        given=(r"multiprocessing/(?:shared_memory|synchronize|heap)\.py|shm_broadcast\.py, line",),
        survivable=True,
    ),
    Sign(
        Cause.SHM_TOO_SMALL,
        "A process died of a bus error, as it does on touching shared memory that has no room.",
        r"bus error|sigbus|exit ?code[:=]? (?:-7|135)",
        unless=(r"pcie bus error",),
        confidence=_LIKELY,
    ),
    Sign(
        Cause.P2P_BROKEN,
        "An all-reduce that goes directly between the GPUs failed, or gave wrong sums.",
        r"out of bounds values: [1-9]\d* failed|cuda error [\w/.-]*custom_all_reduce\.cuh",
        unless=(setup.SEVERAL_NODES, _PEERS_OFF),
        confidence=_POSSIBLE,
    ),
    Sign(
        Cause.P2P_BROKEN,
        "A test copied data directly between two GPUs, and it arrived wrong.",
        r"verification error @ element \d",
        given=(r"peer access",),
    ),
    Sign(
        Cause.P2P_BROKEN,
        "The ranks stall unless direct transfers between the GPUs are turned off.",
        _works_with("nccl_p2p_disable=1"),
        given=(course.stalled,),
        confidence=_LIKELY,
    ),
    Sign(
        Cause.P2P_BROKEN,
        "The log ends at the first collective, which was to go directly between the GPUs.",
        course.stopped_at_first_collective,
        given=(_PEER_DIRECT,),
        unless=(setup.SEVERAL_NODES, _PEERS_OFF),
        confidence=_POSSIBLE,
    ),
    Sign(
        Cause.P2P_BROKEN,
        "The log ends at the first collective between the GPUs of one machine.",
        course.stopped_at_first_collective,
        given=(setup.SEVERAL_RANKS,),
        unless=(setup.SEVERAL_NODES, _PEERS_OFF),
        confidence=_POSSIBLE,
    ),
    Sign(
        Cause.P2P_BROKEN,
        "A collective timed out, and it went directly between the GPUs.",
        course.TIMED_OUT,
        given=(_PEER_DIRECT,),
        unless=(setup.SEVERAL_NODES, _PEERS_OFF, course.ANSWERED),
        confidence=_POSSIBLE,
    ),
)
