"""The part of libibverbs that a wire needs. A test holds these layouts against the C header."""

import ctypes
import functools
from ctypes import c_char_p, c_int, c_size_t, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p

QP_RELIABLE = 2
QP_INIT, QP_READY_TO_RECEIVE, QP_READY_TO_SEND = 1, 2, 3
ACCESS_LOCAL_WRITE = 1
OPCODE_SEND = 2
PORT_NEEDS_GRH = 1  # a global route header, as on some virtual InfiniBand ports
# The bit with which ibv_modify_qp is told that a field is set.
QP_FIELD_BITS = {
    "qp_state": 1 << 0,
    "qp_access_flags": 1 << 3,
    "pkey_index": 1 << 4,
    "port_num": 1 << 5,
    "ah_attr": 1 << 7,
    "path_mtu": 1 << 8,
    "timeout": 1 << 9,
    "retry_cnt": 1 << 10,
    "rnr_retry": 1 << 11,
    "rq_psn": 1 << 12,
    "max_rd_atomic": 1 << 13,
    "min_rnr_timer": 1 << 15,
    "sq_psn": 1 << 16,
    "max_dest_rd_atomic": 1 << 17,
    "dest_qp_num": 1 << 20,
}


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


def _struct(name: str, *runs: list[tuple[str, type]]) -> type[ctypes.Structure]:
    """Named as in the header. Fields that begin with _ stand for ones that are not used."""
    return type(name, (ctypes.Structure,), {"_fields_": [field for run in runs for field in run]})


# These three are only ever read through pointers, so they stop at the last field that is used.
Context = _struct(
    "ibv_context",
    _fields(c_void_p, "device"),
    _fields(
        _struct(
            "ibv_context_ops",
            _fields(c_void_p * 11, "_before"),
            _fields(c_void_p, "poll_cq"),
            _fields(c_void_p * 13, "_between"),
            _fields(c_void_p, "post_send post_recv"),
        ),
        "ops",
    ),
)
Region = _struct(
    "ibv_mr",
    _fields(c_void_p, "context pd addr"),
    _fields(c_size_t, "length"),
    _fields(c_uint32, "handle lkey"),
)
QueuePair = _struct(
    "ibv_qp",
    _fields(c_void_p, "context qp_context pd send_cq recv_cq srq"),
    _fields(c_uint32, "handle qp_num"),
)

PortAttributes = _struct(
    "ibv_port_attr",
    _fields(c_int, "state max_mtu active_mtu"),
    _fields(c_uint32 * 5, "_limits"),
    _fields(c_uint16, "pkey_tbl_len lid"),
    _fields(c_uint8 * 11, "_between"),
    _fields(c_uint8, "flags"),
    _fields(c_uint32 * 5, "_rest"),
)
Capacities = _struct(
    "ibv_qp_cap",
    _fields(c_uint32, "max_send_wr max_recv_wr max_send_sge max_recv_sge max_inline_data"),
)
NewQueuePair = _struct(
    "ibv_qp_init_attr",
    _fields(c_void_p, "qp_context send_cq recv_cq srq"),
    _fields(Capacities, "cap"),
    _fields(c_int, "qp_type sq_sig_all"),
)
GlobalRoute = _struct(
    "ibv_global_route",
    _fields(c_uint64 * 2, "dgid"),
    _fields(c_uint32, "flow_label"),
    _fields(c_uint8, "sgid_index hop_limit traffic_class"),
)
Path = _struct(
    "ibv_ah_attr",
    _fields(GlobalRoute, "grh"),
    _fields(c_uint16, "dlid"),
    _fields(c_uint8, "sl src_path_bits static_rate is_global port_num"),
)
QueuePairAttributes = _struct(
    "ibv_qp_attr",
    _fields(c_int, "qp_state cur_qp_state path_mtu path_mig_state"),
    _fields(c_uint32, "qkey rq_psn sq_psn dest_qp_num qp_access_flags"),
    _fields(Capacities, "cap"),
    _fields(Path, "ah_attr alt_ah_attr"),
    _fields(c_uint16, "pkey_index alt_pkey_index"),
    _fields(c_uint8, "en_sqd_async_notify sq_draining max_rd_atomic max_dest_rd_atomic"),
    _fields(c_uint8, "min_rnr_timer port_num timeout retry_cnt rnr_retry alt_port_num alt_timeout"),
    _fields(c_uint32, "rate_limit"),
)
Span = _struct("ibv_sge", _fields(c_uint64, "addr"), _fields(c_uint32, "length lkey"))
_REQUEST = _fields(c_uint64, "wr_id") + _fields(c_void_p, "next sg_list") + [("num_sge", c_int)]
ReceiveRequest = _struct("ibv_recv_wr", _REQUEST)
SendRequest = _struct(
    "ibv_send_wr", _REQUEST, _fields(c_int, "opcode send_flags"), _fields(c_uint64 * 11, "_rest")
)
Completion = _struct(
    "ibv_wc", _fields(c_uint64, "wr_id"), _fields(c_int, "status"), _fields(c_uint32 * 9, "_rest")
)

# These are inline in the header, so they are called through the context's table. None blocks.
Post = ctypes.PYFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)
Poll = ctypes.PYFUNCTYPE(c_int, c_void_p, c_int, c_void_p)

_SIGNATURES: dict[str, tuple[type | None, list[type]]] = {
    "ibv_get_device_list": (ctypes.POINTER(c_void_p), [c_void_p]),
    "ibv_free_device_list": (None, [c_void_p]),
    "ibv_get_device_name": (c_char_p, [c_void_p]),
    "ibv_open_device": (c_void_p, [c_void_p]),
    "ibv_query_port": (c_int, [c_void_p, c_uint8, c_void_p]),
    "ibv_alloc_pd": (c_void_p, [c_void_p]),
    "ibv_reg_mr": (c_void_p, [c_void_p, c_void_p, c_size_t, c_int]),
    "ibv_create_cq": (c_void_p, [c_void_p, c_int, c_void_p, c_void_p, c_int]),
    "ibv_create_qp": (c_void_p, [c_void_p, c_void_p]),
    "ibv_modify_qp": (c_int, [c_void_p, c_void_p, c_int]),
    "ibv_wc_status_str": (c_char_p, [c_int]),
}


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL("libibverbs.so.1", use_errno=True)
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded
