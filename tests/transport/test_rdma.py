"""What can be shown of the RDMA code without a device. scripts/rdma_guest.sh shows the rest."""

import ctypes
import ipaddress
import subprocess
from pathlib import Path

import pytest

from inspan.core.errors import InspanError
from inspan.transport.wires import verbs
from inspan.transport.wires.rdma import path_to
from inspan.transport.wires.rdma_port import find_port

READ_IN_PLACE = {"ibv_context", "ibv_context_ops", "ibv_mr", "ibv_qp"}
CONSTANTS = {
    "IBV_QPT_RC": verbs.QP_RELIABLE,
    "IBV_QPS_INIT": verbs.QP_INIT,
    "IBV_QPS_RTR": verbs.QP_READY_TO_RECEIVE,
    "IBV_QPS_RTS": verbs.QP_READY_TO_SEND,
    "IBV_ACCESS_LOCAL_WRITE": verbs.ACCESS_LOCAL_WRITE,
    "IBV_WR_SEND": verbs.OPCODE_SEND,
    "IBV_QPF_GRH_REQUIRED": verbs.PORT_NEEDS_GRH,
}


@pytest.mark.skipif(not Path("/usr/include/infiniband").exists(), reason="needs libibverbs-dev")
def test_layouts_are_those_of_the_header():
    structs = [s for s in vars(verbs).values() if isinstance(s, type(ctypes.Structure))]
    claims = [f"{name} == {value}" for name, value in CONSTANTS.items()]
    for struct in [*structs, dict(verbs.Context._fields_)["ops"]]:
        name = struct.__name__
        if name not in READ_IN_PLACE:
            claims.append(f"sizeof(struct {name}) <= {ctypes.sizeof(struct)}")
        claims += [
            f"offsetof(struct {name}, {field}) == {getattr(struct, field).offset}"
            for field, _ in struct._fields_
            if not field.startswith("_")
        ]
    assert len(claims) > 100
    source = "#include <infiniband/verbs.h>\n" + "".join(
        f'_Static_assert({claim}, "{claim}");\n' for claim in claims
    )
    command = ["cc", "-fsyntax-only", "-xc", "-"]
    compiler = subprocess.run(command, input=source, text=True, capture_output=True, timeout=60)
    assert compiler.returncode == 0, compiler.stderr


def add_port(root, device, layer, gids, state="4: ACTIVE"):
    files = {"state": state, "link_layer": layer}
    for index, (gid, kind) in enumerate([*gids, ("::", None)]):
        number = int(ipaddress.IPv6Address(gid))
        files[f"gids/{index}"] = ":".join(f"{number:032x}"[i : i + 4] for i in range(0, 32, 4))
        if kind:
            files[f"gid_attrs/types/{index}"] = kind
    for name, text in files.items():
        path = root / "sys/class/infiniband" / device / "ports/1" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")


def roce(address):
    return [(g, k) for g in ("fe80::1", f"::ffff:{address}") for k in ("IB/RoCE v1", "RoCE v2")]


@pytest.fixture
def devices(tmp_path, monkeypatch):
    monkeypatch.delenv("NCCL_IB_HCA", raising=False)
    monkeypatch.delenv("NCCL_IB_GID_INDEX", raising=False)
    add_port(tmp_path, "down0", "Ethernet", roce("192.0.2.9"), state="1: DOWN")
    add_port(tmp_path, "ib0", "InfiniBand", [("fe80::2", "IB/RoCE v1")])
    add_port(tmp_path, "roce1", "Ethernet", roce("192.0.2.1"))
    add_port(tmp_path, "roce10", "Ethernet", roce("192.0.2.10"))
    return tmp_path


@pytest.mark.parametrize(
    ("address", "variables", "expected"),
    [
        ("192.0.2.10", {}, ("roce10", 3)),
        ("192.0.2.9", {}, ("ib0", 0)),
        ("192.0.2.9", {"NCCL_IB_HCA": "^ib"}, ("roce1", 3)),
        ("192.0.2.10", {"NCCL_IB_HCA": "roce1"}, ("roce10", 3)),
        ("192.0.2.10", {"NCCL_IB_HCA": "=roce1:1"}, ("roce1", 3)),
        ("192.0.2.10", {"NCCL_IB_HCA": "=roce1::0:0"}, ("roce1", 3)),
        ("192.0.2.9", {"NCCL_IB_HCA": "^ib0:1:0"}, ("roce1", 3)),
        ("192.0.2.1", {"NCCL_IB_GID_INDEX": "2"}, ("roce1", 2)),
        ("192.0.2.1", {"NCCL_IB_GID_INDEX": "-1"}, ("roce1", 3)),
    ],
)
def test_finding_the_port(devices, monkeypatch, address, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    port = find_port(address, devices)
    assert (port.device, port.gid_index) == expected


def test_no_port_says_why(devices, monkeypatch):
    with pytest.raises(InspanError, match="has no RDMA device"):
        find_port("192.0.2.1", devices / "absent")
    monkeypatch.setenv("NCCL_IB_GID_INDEX", "4")
    with pytest.raises(InspanError, match=r"rdma-misconfigured.*NCCL_IB_GID_INDEX"):
        find_port("192.0.2.1", devices)
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    with pytest.raises(InspanError, match="NCCL_IB_DISABLE=1 turns RDMA off"):
        find_port("192.0.2.1", devices)


def test_the_path_follows_the_ports_flags_and_the_users_class(devices, monkeypatch):
    infiniband = find_port("192.0.2.9", devices)

    def path(flags):
        found = path_to(infiniband, 7, bytes(16), flags)
        return found.is_global, found.grh.traffic_class, found.sl

    assert path(0) == (False, 0, 0)
    monkeypatch.setenv("NCCL_IB_TC", "106")
    monkeypatch.setenv("NCCL_IB_SL", "3")
    assert path(verbs.PORT_NEEDS_GRH) == (True, 106, 3)
    monkeypatch.setenv("NCCL_IB_SL", "16")
    with pytest.raises(InspanError, match="NCCL_IB_SL cannot be '16'"):
        path(0)
