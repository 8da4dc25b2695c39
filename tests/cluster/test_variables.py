import importlib.util
import socket
import sys
from types import SimpleNamespace

import psutil
import pytest

from inspan.core.errors import InspanError
from inspan.engine.cluster.addresses import chosen_address
from inspan.engine.cluster.attach import attach
from inspan.engine.cluster.copies import differences
from inspan.engine.cluster.variables import adopt, steering_variables, visible_devices

HIP, CUDA, ROCR = (f"{name}_VISIBLE_DEVICES" for name in ("HIP", "CUDA", "ROCR"))
INTERFACES = {"lo": "127.0.0.1", "eth0": "192.0.2.1", "eth01": "192.0.2.2", "ib0": "192.0.2.3"}


@pytest.fixture(autouse=True)
def interfaces(monkeypatch):
    table = {
        name: [SimpleNamespace(family=socket.AF_INET, address=address)]
        for name, address in INTERFACES.items()
    }
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: table)


@pytest.mark.parametrize(
    ("environ", "interface"),
    [
        ({}, None),
        ({"VLLM_HOST_IP": "192.0.2.3", "NCCL_SOCKET_IFNAME": "eth0"}, "ib0"),
        ({"NCCL_SOCKET_IFNAME": "ib,wlan"}, "ib0"),
        ({"NCCL_SOCKET_IFNAME": "eth0"}, "eth01"),  # of two that match, the one that Ray uses
        ({"NCCL_SOCKET_IFNAME": "=eth0"}, "eth0"),
        ({"NCCL_SOCKET_IFNAME": "^eth"}, "ib0"),
        ({"GLOO_SOCKET_IFNAME": "eth0"}, "eth0"),
    ],
)
def test_the_users_choice_of_interface_is_honoured(environ, interface):
    assert chosen_address(environ, INTERFACES["eth01"]) == INTERFACES.get(interface)


@pytest.mark.parametrize(
    ("name", "value"),
    [("VLLM_HOST_IP", "192.0.2.9"), ("NCCL_SOCKET_IFNAME", "wlan"), ("GLOO_SOCKET_IFNAME", "eth")],
)
def test_a_choice_that_the_machine_lacks_is_refused(name, value):
    with pytest.raises(InspanError, match=rf"wrong-interface.*{name}.*ib0 \(192.0.2.3\)"):
        chosen_address({name: value}, INTERFACES["eth0"])


def test_only_what_suits_another_machine_is_copied_to_it():
    shared = {"NCCL_PROTO": "Simple", "HF_TOKEN": "t", "GLOO_SOCKET_IFNAME": "ib0"}
    shared |= {"GPU_MAX_HW_QUEUES": "2", "TORCH_BLAS_PREFER_HIPBLASLT": "1", "TORCH_ROCM_X": "1"}
    particular = {"NCCL_SOCKET_IFNAME": "wlan", "NCCL_IB_HCA": "a", "NCCL_TOPO_FILE": "/t"}
    steering = steering_variables(
        shared | particular | {"VLLM_HOST_IP": "192.0.2.9", "HOME": "/h", CUDA: "1"}
    )
    far = {"NCCL_PROTO": "LL", "NCCL_IB_HCA": "b"}
    assert adopt(far, steering, is_local=False) == ["NCCL_SOCKET_IFNAME", "NCCL_TOPO_FILE"]
    assert far == shared | {"NCCL_IB_HCA": "b"}
    near = {}
    assert adopt(near, steering, is_local=True) == []
    assert near == shared | particular | {"VLLM_HOST_IP": "192.0.2.9"}


@pytest.mark.parametrize(
    ("users", "ray_writes", "granted", "expected"),
    [
        ({}, CUDA, "1", "1"),
        ({}, None, "1,0", "0,1"),  # RAY_EXPERIMENTAL_NOSET_*
        ({CUDA: "0,1,2,3"}, HIP, "1", "1"),
        ({HIP: "1,2"}, CUDA, "1", "2"),  # AMD cards taken for NVIDIA's
        ({HIP: "1,2"}, None, "0", "1"),
        ({HIP: "1,2"}, HIP, "1", "1"),
        ({HIP: "1,2", CUDA: "1,2"}, CUDA, "1", "1"),
        ({CUDA: "GPU-a,GPU-b"}, CUDA, "GPU-b", "GPU-b"),
        ({ROCR: "2,3"}, CUDA, "1", "1"),
        ({ROCR: "2,3", HIP: "2,3"}, HIP, "3", "1"),
        ({HIP: "0"}, None, "", "-1"),
    ],
)
def test_device_variables_agree(users, ray_writes, granted, expected):
    environ = users | ({ray_writes: granted} if ray_writes else {})
    ids = granted.split(",") if granted else []
    assert visible_devices(users, environ, ids) == {HIP: expected, CUDA: expected}


def test_differences_name_the_machine_and_both_values():
    same = {"torch": "2.9", "triton": "3.5"}
    assert differences({"a": same, "b": same}) == ""
    assert differences({"a": same, "b": same, "c": {"torch": "2.10"}}) == (
        "torch is 2.9 on a but 2.10 on c; triton is 3.5 on a but missing on c"
    )


def test_the_extra_is_named_when_ray_is_missing(monkeypatch):
    monkeypatch.delitem(sys.modules, "ray", raising=False)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InspanError, match=r"inspan\[ray\]"):
        attach()
