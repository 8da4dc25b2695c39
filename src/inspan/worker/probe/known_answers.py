"""Small pieces of work whose results are checked on the CPU."""

import torch

from inspan.diagnosis.probe_messages import Outcome, Probe

_SIDE = 128
_COPIED_VALUES = (256, 1 << 22)  # small and large copies take different paths


def run_probe(probe: Probe) -> Outcome:
    places = [torch.device("cuda", index) for index in probe.gpus] or [torch.device("cpu")]
    try:
        if probe.gpus:
            torch.cuda.set_device(places[0])
        if probe.name == "peer copy":
            return _peer_copy(*places)
        work = {"tensor": _tensor, "matrix product": _product, "Triton kernel": _triton_kernel}
        return _outcome(work[probe.name](places[0]))
    except Exception as error:
        return Outcome("failed", f"{type(error).__name__}: {error}")


def _tensor(torch_device: torch.device) -> bool:
    return torch.equal(
        (torch.arange(_SIDE, device=torch_device) * 3).cpu(), torch.arange(_SIDE) * 3
    )


def _product(torch_device: torch.device) -> bool:
    """Sums of small whole numbers are exact in float16, in any order."""
    left, right = _whole_numbers(), _whole_numbers().flip(0)
    dtype = torch.float32 if torch_device.type == "cpu" else torch.float16
    product = left.to(torch_device, dtype) @ right.to(torch_device, dtype)
    return torch.equal(product.cpu().long(), left @ right)


def _triton_kernel(torch_device: torch.device) -> bool:
    import triton  # noqa: F401 (so that its absence is what gets reported)

    from inspan.kernels.linear import activation

    values = _whole_numbers().float()
    computed = activation.activate_rows(values.to(torch_device)).cpu()
    return torch.allclose(computed, activation.reference(values), atol=1e-3)


def _peer_copy(source: torch.device, destination: torch.device) -> Outcome:
    if not torch.cuda.can_device_access_peer(source.index, destination.index):
        return Outcome("skipped", "the driver offers no direct path, so host memory is used")
    sent = [torch.arange(count, dtype=torch.int32) + source.index for count in _COPIED_VALUES]
    return _outcome(all(torch.equal(one.to(source).to(destination).cpu(), one) for one in sent))


def _whole_numbers() -> torch.Tensor:
    return torch.randint(-3, 4, (_SIDE, _SIDE), generator=torch.Generator().manual_seed(0))


def _outcome(is_right: bool) -> Outcome:
    return Outcome("passed") if is_right else Outcome("failed", "It gave wrong values.")
