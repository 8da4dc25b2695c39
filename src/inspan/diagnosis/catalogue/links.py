"""Causes that appear only when ranks talk to each other."""

from inspan.core.errors import Cause
from inspan.diagnosis.catalogue.entry import Basis, Entry, Program

_NO_CUSTOM_REDUCE = "With NCCL_P2P_DISABLE=1, also pass --disable-custom-all-reduce."
_FALLS_BACK = "Inspan tests each path at start and moves to one that works."

ENTRIES = (
    Entry(
        Cause.P2P_BROKEN,
        "The driver says that the GPUs can write to each other, but ACS or the IOMMU drops the "
        "writes, the BAR is too small, or memory handles cannot be shared between processes. The "
        "first collective then hangs, fails or adds wrongly.",
        "Set NCCL_P2P_DISABLE=1 to go through host memory. To get the direct path back, boot "
        "with iommu=pt, and in the firmware turn ACS off and Resizable BAR on.",
        Basis.REPORTED,
        ("vllm-project/vllm/issues/51513",),
        {
            Program.INSPAN: _FALLS_BACK,
            Program.VLLM: _NO_CUSTOM_REDUCE,
            Program.SGLANG: _NO_CUSTOM_REDUCE,
        },
    ),
    Entry(
        Cause.COLLECTIVE_LIBRARY_BUG,
        "The machine is sound, and this build of RCCL or NCCL is not. On gfx12 cards, RCCL "
        "2.27.7 from ROCm 7.2.1 picks a protocol for small messages whose flags another rank may "
        "never see, so the GPUs spin for ever with no error.",
        "Set NCCL_PROTO=Simple, or install another version of the library.",
        Basis.CONFIRMED,
        ("ROCm/rocm-systems/issues/5480",),
        {
            Program.INSPAN: _FALLS_BACK,
            Program.VLLM: "VLLM_NCCL_SO_PATH swaps only vLLM's copy of it, not PyTorch's.",
        },
    ),
    Entry(
        Cause.PCIE_ATOMICS_MISSING,
        "Some builds of RCCL have kernels that call back to the host, which takes PCIe atomic "
        "operations. Chipset slots, some switches and many virtual machines do not pass those, "
        "so HIP refuses the first collective.",
        "Move the card to a slot on the CPU's own lanes, or use RCCL from ROCm 7.1.1 or 7.2.0. "
        "In a virtual machine, pass the card as a single function with QEMU 8.1 or later.",
        Basis.REPORTED,
        ("ROCm/legacy-rocm-build/issues/6520",),
        {Program.INSPAN: _FALLS_BACK},
    ),
    Entry(
        Cause.TRANSPORT_BROKEN,
        "One of Inspan's own paths through host memory hung, crashed or gave a wrong answer. The "
        "in-graph one needs a GPU that sees writes to host memory while a kernel runs.",
        "Update the GPU driver. If it persists, report it with the output of `inspan links`.",
        Basis.OWN_CHECK,
        for_program={Program.INSPAN: _FALLS_BACK},
    ),
    Entry(
        Cause.SHM_TOO_SMALL,
        "A container gets 64 MB of /dev/shm unless it asks for more. Ranks keep their buffers "
        "there, so making one fails, or touching it later ends the process with a bus error.",
        "Start the container with `--ipc=host` or `--shm-size=8g`. In Kubernetes, mount an "
        "emptyDir with `medium: Memory` at /dev/shm.",
        Basis.CONFIRMED,
        ("NVIDIA/nccl/issues/525", "NVIDIA/nccl/issues/1683"),
    ),
    Entry(
        Cause.WRONG_INTERFACE,
        "Gloo, NCCL, Ray and the server each choose an address. One of them chose loopback, a "
        "container bridge, a VPN, or an interface that this node does not have.",
        "On each node, before `ray start`, set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to the "
        "interface that reaches the other nodes.",
        Basis.REPORTED,
        ("sgl-project/sglang/issues/3226", "vllm-project/vllm/issues/7815"),
        {
            Program.VLLM: "Set VLLM_HOST_IP there too, to the address that Ray has for the node.",
            Program.SGLANG: "Give --dist-init-addr the first node's address on that network.",
        },
    ),
    Entry(
        Cause.PEER_UNREACHABLE,
        "One node cannot connect to another: that one is down, or a firewall drops the traffic. "
        "Opening one port is not enough, as ranks connect on random ports in both directions.",
        "Check that every node is up. Allow all TCP between the nodes, and give containers the "
        "host's network.",
        Basis.GENERAL,
    ),
    Entry(
        Cause.RDMA_MISCONFIGURED,
        "RDMA is set up wrongly: the GID index names another address, the container lacks the "
        "device or a provider library that fits the kernel, or the ports cannot reach each other.",
        "Unset NCCL_IB_GID_INDEX, or set it to the RoCE v2 entry for the node's address, which "
        "`inspan doctor` lists. Give containers /dev/infiniband and the host's provider library. "
        "NCCL_IB_DISABLE=1 falls back to TCP.",
        Basis.CONFIRMED,
        ("NVIDIA/nccl/issues/426",),
    ),
    Entry(
        Cause.MEMLOCK_LIMIT,
        "RDMA pins memory. Past the locked-memory limit it cannot, however much is free. Workers "
        "inherit the limit from Ray, systemd or Slurm, not from your shell.",
        "Run `ulimit -l unlimited` before starting Ray or the server. Use `--ulimit memlock=-1` "
        "for Docker, and `LimitMEMLOCK=infinity` for systemd.",
        Basis.GENERAL,
    ),
)
