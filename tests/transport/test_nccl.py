from types import SimpleNamespace

import pytest

from inspan.transport import nccl
from inspan.transport.nccl import explain, prepare_environment
from tests.transport.ranks import placements

CUDA_ERROR, SYSTEM_ERROR, INTERNAL_ERROR, INVALID_USAGE, REMOTE_ERROR = 1, 2, 3, 5, 6


@pytest.mark.parametrize(
    ("said", "code", "cause"),
    [
        ("Duplicate GPU detected : rank 0 and rank 1", INVALID_USAGE, "visible-devices-conflict"),
        ("Multiple Ranks are using the same GPU", INVALID_USAGE, "visible-devices-conflict"),
        ("HIP failure 'invalid device function'", CUDA_ERROR, "gpu-arch-missing"),
        ("hipIpcGetMemHandle failed : invalid argument", CUDA_ERROR, "p2p-broken"),
        ("Cuda failure 2 'out of memory'", CUDA_ERROR, "gpu-out-of-memory"),
        ("Error while creating shared memory segment /dev/shm/", SYSTEM_ERROR, "shm-too-small"),
        ("Call to ibv_modify_qp failed with error", SYSTEM_ERROR, "rdma-misconfigured"),
        ("ibv_reg_mr failed with error Cannot allocate memory", SYSTEM_ERROR, "memlock-limit"),
        ("Bootstrap : no socket interface found", INTERNAL_ERROR, "wrong-interface"),
        ("socketProgress: Connection closed by remote peer", REMOTE_ERROR, "peer-unreachable"),
        ("internal error", INTERNAL_ERROR, "collective-library-bug"),
    ],
)
def test_the_librarys_words_name_a_cause(said, code, cause):
    error = explain(f"ncclCommInitRank: {said}", code)
    assert error.cause == cause and said in error.seen


def test_rccl_is_understood_when_it_speaks_of_cuda(monkeypatch):
    said = "ncclAllReduce: Cuda failure 'the operation cannot be performed in the present state'"
    monkeypatch.setattr("torch.version.hip", "7.2.1")
    assert explain(said, CUDA_ERROR).cause == "pcie-atomics-missing"


def test_an_old_warning_does_not_hide_the_error(monkeypatch):
    library = SimpleNamespace(
        ncclAllReduce=lambda: INVALID_USAGE,
        ncclGetErrorString=lambda _: b"invalid usage",
        ncclGetLastError=lambda _: b"Missing an optional plugin\n",
    )
    monkeypatch.setattr(nccl, "_library", lambda: library)
    with pytest.raises(nccl.InspanError, match=r"invalid usage.*optional plugin"):
        nccl._call("ncclAllReduce")


@pytest.mark.parametrize(("machines", "interface"), [([0, 0], "=lo"), ([0, 1], "eth0")])
def test_graphs_may_mix_with_eager_calls_and_one_machine_keeps_to_loopback(machines, interface):
    environ = {"NCCL_SOCKET_IFNAME": "eth0"}
    prepare_environment(environ, placements(machines)[0])
    assert environ == {"NCCL_SOCKET_IFNAME": interface, "NCCL_GRAPH_MIXING_SUPPORT": "1"}
