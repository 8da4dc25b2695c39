"""The environment of a node's workers: what follows the user's command there, and which GPUs."""

from collections.abc import Mapping, MutableMapping, Sequence

from inspan.engine.cluster.addresses import INTERFACE_VARIABLES, addresses_named

_STEERING_PREFIXES = (
    *("NCCL_", "RCCL_", "GLOO_", "HSA_", "PYTORCH_", "INSPAN_"),
    *("TORCH_NCCL_", "TORCH_BLAS_", "TORCH_ROCM_"),
)
_STEERING = ("GPU_MAX_HW_QUEUES", "HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE")
# These describe one machine's cards, cables or disks.
_PER_MACHINE_SUFFIXES = ("_FILE", "_FILENAME", "_DIR", "_PATH", "_PLUGIN", "_IFNAME")
_PER_MACHINE = (
    "HSA_OVERRIDE_GFX_VERSION",
    "NCCL_COMM_ID",
    "NCCL_HOSTID",
    "NCCL_IB_GID_INDEX",
    "NCCL_IB_HCA",
    "VLLM_HOST_IP",
)
_DEVICE_VARIABLES = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_NO_DEVICES = "-1"


def steering_variables(environ: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in environ.items()
        if name.startswith(_STEERING_PREFIXES) or name in _STEERING or name in _PER_MACHINE
    }


def adopt(
    environ: MutableMapping[str, str], steering: Mapping[str, str], is_local: bool
) -> list[str]:
    """Take on the command's variables. Returns those that this machine is left without."""
    left_out = []
    for name, value in steering.items():
        if is_local or not (name in _PER_MACHINE or name.endswith(_PER_MACHINE_SUFFIXES)):
            environ[name] = value
        elif name in INTERFACE_VARIABLES and addresses_named(name, value):
            environ.setdefault(name, value)
        elif name not in environ and name != "VLLM_HOST_IP":  # the routes stand in for that one
            left_out.append(name)
    return sorted(left_out)


def visible_devices(
    users: Mapping[str, str], environ: Mapping[str, str], granted: Sequence[str]
) -> dict[str, str]:
    """Values on which HIP and CUDA agree. Both count within ROCR_VISIBLE_DEVICES, which stays.

    Ray makes `environ` of `users`. It reads and writes only the variable of the vendor that it
    takes the cards to be from. If that was unset, it grants positions in the other one's list.
    """
    ids = list(granted)
    listed = [users[name].split(",") for name in _DEVICE_VARIABLES if users.get(name)]
    if len(listed) == 1 and all(at.isdigit() and int(at) < len(listed[0]) for at in ids):
        wrote_the_other = all(name in environ for name in _DEVICE_VARIABLES)
        if wrote_the_other or not set(ids) <= set(listed[0]):
            ids = [listed[0][int(at)] for at in ids]
    rocr = environ.get("ROCR_VISIBLE_DEVICES", "").split(",")
    if set(ids) <= set(rocr) and not all(at.isdigit() and int(at) < len(rocr) for at in ids):
        ids = [str(rocr.index(at)) for at in ids]  # one list in both, which would filter twice
    return dict.fromkeys(_DEVICE_VARIABLES, ",".join(sorted(ids)) or _NO_DEVICES)
