"""Signs that ranks cannot find or reach each other."""

from inspan.core.errors import Cause
from inspan.diagnosis.logs import course, setup
from inspan.diagnosis.logs.sign import Confidence, Sign, either

_LIKELY, _POSSIBLE = Confidence.LIKELY, Confidence.POSSIBLE
_NO_ATOMICS = either(r"pcie atomics not enabled", r"pcie atomic ops is not supported")
_ILLEGAL_STATE = r"the operation cannot be performed in the present state|hiperrorillegalstate"
_PEER_DIRECT = r"via p2p/|missing iommu=pt|acsctl: srcvalid\+"
_WORKS_WITHOUT_PEERS = either(
    r"(?:works?|starts?|runs?|fixed|fine|ok) (?:fine|only)? (?:with|by|if|when) (?:i set|setting)?"
    r" nccl_p2p_disable=1",
    r"nccl_p2p_disable=1 (?:works|fixes|unblocks|helps|makes it|solves|resolves)",
    r"(?:without|unless|workaround:?) nccl_p2p_disable=1",
)
_PEERS_OFF = r"nccl_p2p_disable set by environment to 1"
_CANNOT_CONNECT = either(
    r"no route to host|network is unreachable",
    r"connect.{0,60} (?:connection timed out|software caused connection abort)",
    r"client socket has (?:timed out|failed to connect)",
    r"timed out after \d+ seconds waiting for clients",
    r"gloo.{0,80} connect timeout|timed out connecting",
    r"(?:failed|unable) to connect to gcs",
    r"marked dead because the detector has missed too many heartbeats",
    r"did not receive response from front-end process",
)
_FAILED_CALL = r"(?:connect(?:ing)? to|connect \[|remote=\[?|connect: \[)"
_LOOPBACK = r"(?:127\.\d+\.\d+\.\d+|::1\])"
_BRIDGE = r"(?:172\.17\.\d+\.\d+|192\.168\.122\.\d+|169\.254\.\d+\.\d+|fe80:)"
_ODD_INTERFACE = (
    r"(?:bootstrap ?: using|net/socket ?: using \[0\]) "
    r"(?:lo:|docker\d|br-|virbr|veth|cni\d|flannel|tailscale|tun\d|wg\d|zt|usb\d|lxcbr)"
)
_UNPLACED = either(
    r"no available node types can fulfill resource request",
    r"waiting for creating a placement group",
    r"cannot provide a placement group of",
)
_TOO_FEW = either(
    r"number of required (?:gpu|device)s exceeds the total number of available",
    r"world size \(\d+\) is larger than the number of available gpus",
    r"parallel.size \(\d+\) (?:is larger than|cannot be larger than|exceeds) .{0,24} gpus",
    r"please set tensor_parallel_size (?:\(\d+\))? to less than max local gpu count",
    r"not enough resources to allocate \d+",
    r"local_world_size \(\d+\) must be less than or equal to the number of visible",
    r"current node has no gpu available",
    r"ray does not allocate any gpus on the driver node",
)
_VERBS_CALL = r"ibv_(?:reg_mr|reg_dmabuf_mr|create_cq|create_qp)\w{0,8}"
_HTTP_CLIENT = r"huggingface\.co.{0,20}port=443|newconnectionerror"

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
        r"hipipc(?:get|open)memhandle.{0,60}(?:fail|invalid)",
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
            r"error while creating shared memory segment",
            r"posix_fallocate failed ?: no space left",
            r"no space left on device: /(?:psm_|dev/shm)",
            r"unable to (?:write to file </torch_|allocate shared memory)",
            r"insufficient (?:space in /dev/shm|shared memory \(shm\))",
            r"exceeds /dev/shm size",
        ),
        survivable=True,
    ),
    Sign(
        Cause.SHM_TOO_SMALL,
        "A process died of a bus error, as it does on touching shared memory that has no room.",
        r"bus error[^:]|sigbus|exit ?code[:=]? (?:-7|135)",
        unless=(r"pcie bus error",),
        confidence=_LIKELY,
    ),
    Sign(
        Cause.MEMLOCK_LIMIT,
        "RDMA could not pin memory.",
        rf"{_VERBS_CALL}.{{0,60}}(?:cannot allocate memory|errno[=:]? 12)",
        survivable=True,
    ),
    Sign(
        Cause.MEMLOCK_LIMIT,
        "RDMA failed under a low limit on locked memory.",
        rf"{_VERBS_CALL} failed|failed to register memory|unhandled system error",
        given=(r"rlimit_memlock is \d+|max locked memory (?:\(kbytes, -l\))? \d",),
        survivable=True,
    ),
    Sign(
        Cause.RDMA_MISCONFIGURED,
        "An RDMA connection could not be made, or its packets did not arrive.",
        either(
            r"ibv_(?:modify_qp|query_gid|open_device|create_ah|create_qp|alloc_pd) failed",
            r"net/ib ?: got completion (?:with error|from peer)",
            r"ibv_wc_retry_exc_err|transport retry counter exceeded",
            r"failed to modify qp to rtr",
            r"error: network ib not found",
        ),
        survivable=True,
    ),
    Sign(
        Cause.RDMA_MISCONFIGURED,
        "A collective failed after RDMA reported trouble.",
        either(
            r"does not support the kernel abi",
            r"no userspace device-specific driver found",
            rf"{_VERBS_CALL} failed",
        ),
        given=(either(r"nccl error|ncclsystemerror|ncclinvalidusage|no rdma devices"),),
        confidence=_LIKELY,
        survivable=True,
    ),
    Sign(
        Cause.WRONG_INTERFACE,
        "The interface or address that was chosen is not this node's.",
        either(
            r"no socket interface found|net/socket ?: no interface found",
            r"unable to find (?:address|interface) for:",
            r"every node should have a unique ip address",
            r"zmqerror: cannot assign requested address",
        ),
    ),
    Sign(
        Cause.WRONG_INTERFACE,
        "A rank on another node was told to connect to loopback or to a local bridge.",
        rf"{_FAILED_CALL} (?:{_LOOPBACK}|{_BRIDGE})",
        given=(setup.SEVERAL_NODES, either(_CANNOT_CONNECT, r"connection refused|fullmesh")),
        survivable=True,
    ),
    Sign(
        Cause.WRONG_INTERFACE,
        "The nodes could not connect, and NCCL had chosen an interface that joins none of them.",
        _ODD_INTERFACE,
        given=(setup.SEVERAL_NODES,),
        confidence=_LIKELY,
        survivable=True,
    ),
    Sign(
        Cause.WRONG_INTERFACE,
        "Gloo offered its peers an address that they cannot use.",
        r"gloo connectfullmesh failed.{0,140}(?:no error|connection refused|ss_family|family)",
        confidence=_LIKELY,
    ),
    Sign(
        Cause.WRONG_INTERFACE,
        "Gloo fell back to loopback, and its peers could not connect.",
        r"using the loopback address as fallback",
        given=(either(_CANNOT_CONNECT, r"connectfullmesh failed"),),
        confidence=_LIKELY,
        survivable=True,
    ),
    Sign(
        Cause.WRONG_INTERFACE,
        "Ray has the GPUs, but no node with the address that the server asks for.",
        _UNPLACED,
        given=(setup.ray_has_the_gpus, r"node:[\w.-]+: 0\.001"),
        unless=(_TOO_FEW,),
        confidence=_LIKELY,
        survivable=True,
    ),
    Sign(
        Cause.WRONG_INTERFACE,
        "The server asks Ray for a node by an address that Ray does not know it by.",
        _UNPLACED,
        given=(setup.wants_unknown_node,),
        unless=(_TOO_FEW, setup.ray_lacks_the_gpus),
        confidence=_LIKELY,
        survivable=True,
    ),
    Sign(Cause.NOT_ENOUGH_GPUS, "More GPUs were asked for than exist.", _TOO_FEW, survivable=True),
    Sign(
        Cause.NOT_ENOUGH_GPUS,
        "Ray could not find the GPUs that were asked for.",
        _UNPLACED,
        confidence=_LIKELY,
        survivable=True,
    ),
    Sign(
        Cause.PEER_UNREACHABLE,
        "A connection to another node timed out, or found no route.",
        _CANNOT_CONNECT,
        unless=(_HTTP_CLIENT,),
        confidence=_LIKELY,
        survivable=True,
    ),
    Sign(
        Cause.WRONG_INTERFACE,
        "Gloo could not connect the ranks to each other.",
        r"gloo connectfullmesh failed",
        confidence=_POSSIBLE,
    ),
    Sign(
        Cause.PORT_IN_USE,
        "A port was already taken.",
        r"address already in use|eaddrinuse|port.{0,16} is (?:not available|used by a process)",
        survivable=True,
    ),
    Sign(
        Cause.P2P_BROKEN,
        "The ranks stall unless direct transfers between the GPUs are turned off.",
        _WORKS_WITHOUT_PEERS,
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
