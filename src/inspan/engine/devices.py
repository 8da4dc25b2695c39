"""Checking that each seat has the device that it was given."""

from collections.abc import Sequence

from inspan.core.errors import Cause, InspanError
from inspan.core.seats import DeviceFacts, Seat
from inspan.core.settings import Settings


def require_devices(
    settings: Settings, seats: Sequence[Seat], facts: Sequence[DeviceFacts]
) -> None:
    """Where no machine has a GPU, every rank runs on a CPU."""
    if not any(found.gpus for found in facts) and settings.device_ids is None:
        return
    for seat, found in zip(seats, facts, strict=True):
        if seat.device < len(found.gpus):
            continue
        if settings.device_ids:
            need = f"--device-ids names GPU {seat.device}"
            fix = "Name only GPUs that PyTorch sees, counting from 0, or leave --device-ids out."
        else:
            need = (
                f"{settings.replica_size * settings.data_parallel_size} GPUs are needed "
                f"(tensor {settings.tensor_parallel_size} × pipeline "
                f"{settings.pipeline_parallel_size} × data {settings.data_parallel_size})"
            )
            fix = (
                "Lower the parallel sizes, or use several machines with "
                "--distributed-executor-backend ray. `inspan doctor` finds hidden GPUs."
            )
        seen = f"{need}, and PyTorch sees {len(found.gpus)} on {seat.host}."
        raise InspanError(Cause.NOT_ENOUGH_GPUS, seen, fix)
