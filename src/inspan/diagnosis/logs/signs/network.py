"""Signs that nodes cannot find or reach each other."""

from inspan.core.errors import Cause
from inspan.diagnosis.logs import course, setup
from inspan.diagnosis.logs.sign import AnyOf, Confidence, Sign, either

_LIKELY, _POSSIBLE = Confidence.LIKELY, Confidence.POSSIBLE
_CANNOT_CONNECT = either(
    r"no route to host|network is unreachable",
    r"connect.{0,60} (?:connection timed out|software caused connection abort)",
    r"client socket has (?:timed out|failed to connect to any)",
    r"client socket has failed to connect.{0,80} (?:errno: 11[03])",
    r"gloo.{0,80} connect timeout|timed out connecting|connect\(\) timed out",
    r"(?:failed|unable) to connect to gcs",
    r"failed to connect to remote host: (?:timeout|fd shutdown)",
)
# These also follow when the other side has died.
_NOBODY_CAME = either(
    r"timed out after \d+ seconds waiting for clients",
    r"marked dead because the detector has missed too many heartbeats",
    r"did not receive response from front-end process",
)
_NETWORK_FAILED = either(
    _CANNOT_CONNECT, _NOBODY_CAME, r"connection refused|connectfullmesh failed"
)
_FAILED_CALL = r"(?:connect(?:ing)? to \(?|init_method=tcp://|connect \[|remote=\[?|connect: \[)"
_LOOPBACK = r"(?:127\.\d+\.\d+\.\d+|::1\])"
_BRIDGE = r"(?:172\.17\.\d+\.\d+|192\.168\.122\.\d+|169\.254\.\d+\.\d+|fe80:)"
_UNPLACED = either(
    r"no available node types can fulfill resource request",
    r"waiting for creating a placement group",
    r"cannot provide a placement group of",
)
_TOO_FEW = either(
    r"number of required (?:gpu|device)s exceeds the total number of available",
    r"world size \(\d+\) is larger than the number of available gpus",
    r"parallel_?size \(\d+\) (?:is larger than|cannot be larger than|exceeds) .{0,24} gpus",
    r"please set tensor_parallel_size (?:\(\d+\))? to less than max local gpu count",
    r"not enough resources to allocate \d+",
    r"local_world_size \(\d+\) must be less than or equal to the number of visible",
    r"current node has no gpu available",
    r"ray does not allocate any gpus on the driver node",
)
_ODD_CHOICE = AnyOf(
    (
        setup.ODD_INTERFACE,
        setup.calls_odd_address,
        setup.calls_across_tunnel,
        setup.separate_networks,
    )
)
_VERBS_CALL = r"ibv_(?:reg_mr|reg_dmabuf_mr|create_cq|create_qp)\w{0,8}"
_HTTP_CLIENT = (
    r"huggingface\.co.{0,20}port=443|newconnectionerror|cannot connect to host|usage data"
)

SIGNS = (
    Sign(
        Cause.MEMLOCK_LIMIT,
        "RDMA could not pin memory.",
        either(
            rf"{_VERBS_CALL}.{{0,60}}(?:cannot allocate memory|errno[=:]? 12)",
            r"failed to (?:register memory|create completion queue).{0,40} cannot allocate memory",
        ),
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
            r"net/ib\w?: got completion (?:with error|from peer)",
            r"net/ib\w?: .{0,80} try selecting nics of only one link type",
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
            r"net/ib\w?: unable to open device|no rdma devices found",
            rf"{_VERBS_CALL} failed",
        ),
        given=(r"nccl error|ncclsystemerror|ncclinvalidusage|no rdma devices",),
        confidence=_LIKELY,
        survivable=True,
    ),
    Sign(
        Cause.RDMA_MISCONFIGURED,
        "NCCL was told to use RDMA alone, and found none.",
        r"failed to initialize any net plugin",
        given=(r"nccl_net (?:=|set by environment to) ib",),
    ),
    Sign(
        Cause.WRONG_INTERFACE,
        "The interface or address that was chosen is not this node's.",
        either(
            r"no socket interface found|net/socket: no interface found",
            r"unable to find (?:address|interface) for:",
            r"every node should have a unique ip address",
            r"zmqerror: cannot assign requested address",
            r"ss1\.ss_family == ss2\.ss_family",
        ),
    ),
    Sign(
        Cause.WRONG_INTERFACE,
        "A rank on another node was told to connect to loopback or to a local bridge.",
        rf"{_FAILED_CALL} (?:{_LOOPBACK}|{_BRIDGE})",
        given=(setup.SEVERAL_NODES, _NETWORK_FAILED),
        survivable=True,
    ),
    Sign(
        Cause.WRONG_INTERFACE,
        "The nodes could not connect, and NCCL had chosen an interface that joins none of them.",
        _ODD_CHOICE,
        given=(either(_CANNOT_CONNECT, r"nccl warn.{0,100} connection refused"),),
        confidence=_LIKELY,
        survivable=True,
    ),
    Sign(
        Cause.WRONG_INTERFACE,
        "The nodes stalled, and NCCL had chosen an interface that joins none of them.",
        setup.ODD_INTERFACE,
        given=(setup.SEVERAL_NODES, AnyOf((course.stopped_at_first_collective, course.DIED))),
        confidence=_LIKELY,
        survivable=True,
    ),
    Sign(
        Cause.WRONG_INTERFACE,
        "A rank could not connect to an address on loopback or on a local bridge.",
        rf"{_FAILED_CALL} (?:127\.0\.1\.1|{_BRIDGE}).{{0,80}} (?:refused|route|timed out|abort)",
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
        Cause.PEER_UNREACHABLE,
        "NCCL or Gloo found no way to another node.",
        r"(?:nccl warn|so_error).{0,100} (?:no route to host|connection timed out)",
        confidence=_LIKELY,
        survivable=True,
    ),
    Sign(
        Cause.PEER_UNREACHABLE,
        "Another node refused NCCL's connection, as a firewall does. Its own log may say more.",
        r"nccl warn.{0,100} connection refused",
        given=(setup.SEVERAL_NODES,),
        confidence=_POSSIBLE,
        survivable=True,
    ),
    Sign(
        Cause.PEER_UNREACHABLE,
        "Another node never answered. Its own log may say why.",
        _NOBODY_CAME,
        confidence=_POSSIBLE,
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
        either(
            r"address already in use|eaddrinuse",
            r"port.{0,16} is (?:not available|used by a process|already allocated)",
        ),
        survivable=True,
    ),
)
