"""The environment of a node's workers: what follows the user's command there, and which GPUs."""

from collections.abc import Mapping, MutableMapping, Sequence

from inspan.engine.cluster.addresses import INTERFACE_VARIABLES, addresses_named

_STEERING_PREFIXES = ("NCCL_", "RCCL_", "GLOO_", "TORCH_NCCL_", "HSA_", "PYTORCH_", "INSPAN_")
_HUB = ("HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE")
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
        if name.startswith(_STEERING_PREFIXES) or name in _HUB or name in _PER_MACHINE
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
    environ: Mapping[str, str], granted: Sequence[str], are_positions: bool
) -> dict[str, str]:
    """Values on which HIP and CUDA agree. Both count within ROCR_VISIBLE_DEVICES, which stays.

    Ray reads and writes only the variable of the vendor that it takes the cards to be from. If
    that one was unset, what it grants `are_positions` in the list that the other one may hold.
    """
    ids = list(granted)
    if are_positions:
        lists = [environ[name].split(",") for name in _DEVICE_VARIABLES if environ.get(name)]
        for users in lists:
            if sorted(users) != sorted(ids) and all(int(at) < len(users) for at in ids):
                ids = [users[int(at)] for at in ids]
                break
    rocr = environ.get("ROCR_VISIBLE_DEVICES", "").split(",")
    if set(ids) <= set(rocr) and not all(at.isdigit() and int(at) < len(rocr) for at in ids):
        ids = [str(rocr.index(at)) for at in ids]  # one list in both, which would filter twice
    return dict.fromkeys(_DEVICE_VARIABLES, ",".join(sorted(ids)) or _NO_DEVICES)
