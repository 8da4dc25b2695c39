"""Each rank's device: that it is the right one, its runtime, and its share of the model."""

import re
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from inspan.core.errors import Cause, InspanError
from inspan.core.model.spec import ModelSpec
from inspan.core.protocol.cuts import Cuts, Measured
from inspan.core.protocol.messages import Opened, Start
from inspan.core.protocol.pools import StepLimits
from inspan.core.protocol.ranks import DeviceFacts, Rank
from inspan.core.settings import Settings
from inspan.diagnosis.checks.visibility import cards_in_use, hides_every_gpu, visible_cards
from inspan.diagnosis.machine.cards import Card
from inspan.diagnosis.machine.host import Machine
from inspan.diagnosis.targets import is_minor
from inspan.scheduler import cutting
from inspan.scheduler.sizing import room_for_model

_QUEUES = "GPU_MAX_HW_QUEUES"


def runtime_defaults(cards: Sequence[Card], environ: Mapping[str, str]) -> dict[str, str]:
    """On RDNA, a second hardware queue can halve a process's speed or keep an idle card busy."""
    used = [card for card in cards if not is_minor(card.target)] or cards
    is_rdna = any(re.fullmatch(r"gfx1([01].|20).", card.target or "") for card in used)
    return {_QUEUES: "1"} if is_rdna and _QUEUES not in environ else {}


def require_sound_grant(machine: Machine, granted: Mapping[str, str]) -> None:
    """Ray counts no AMD card without amdsmi, and with it counts a processor's small GPU too."""
    large = [card for card in cards_in_use(machine) if not (card.closed or is_minor(card.target))]
    if not large:
        return
    name = f"{large[0].name} ({large[0].target or large[0].slot.address})"
    narrowed = replace(machine, variables={**machine.variables, **granted})
    if hides_every_gpu(narrowed):
        raise InspanError(
            Cause.NOT_ENOUGH_GPUS,
            f"Ray counts no GPUs, though this machine has the {name}.",
            f"Give `ray start` --num-gpus={len(large)} there. To serve on the CPU instead, set "
            "CUDA_VISIBLE_DEVICES=-1 before `ray start`.",
        )
    if small := [card for card in visible_cards(narrowed) if is_minor(card.target)]:
        raise InspanError(
            Cause.NOT_ENOUGH_GPUS,
            f"Ray gave a rank the processor's display GPU ({small[0].target}), beside the {name}.",
            "Before `ray start`, set HIP_VISIBLE_DEVICES there to the large cards alone, and give "
            f"it --num-gpus={len(large)}. `inspan doctor` lists the cards.",
        )


def require_devices(
    settings: Settings, ranks: Sequence[Rank], facts: Sequence[DeviceFacts]
) -> None:
    """Where no machine has a GPU, every rank runs on a CPU."""
    if not (any(found.gpus for found in facts) or settings.device_ids or settings.cpu_stages):
        return
    for rank, found in zip(ranks, facts, strict=True):
        if rank.device is None:
            continue
        if rank.device < len(found.gpus):
            if settings.device_ids is None:
                _refuse_display_gpu(rank, found.gpus)
            continue
        if settings.device_ids:
            need = f"--device-ids names GPU {rank.device}"
            fix = "Name only GPUs that PyTorch sees, counting from 0, or leave --device-ids out."
        else:
            need = (
                f"{settings.gpu_count} {'GPUs are' if settings.gpu_count > 1 else 'GPU is'} needed "
                f"(tensor {settings.tensor_parallel_size} × "
                f"pipeline {settings.pipeline_parallel_size - settings.cpu_stages} × "
                f"data {settings.data_parallel_size})"
            )
            fix = (
                "Lower the parallel sizes, put stages on the CPU with --cpu-stages, or use several "
                "machines with --distributed-executor-backend ray. `inspan doctor` finds hidden "
                "GPUs."
            )
        seen = f"{need}, and PyTorch sees {len(found.gpus)} on {rank.host}."
        raise InspanError(Cause.NOT_ENOUGH_GPUS, seen, fix)


def agree_on_cuts(
    start: Start,
    spec: ModelSpec,
    limits: StepLimits,
    devices: Sequence[Opened],
    measure: Callable[[], list[Measured]],
    notify: Callable[[str], None],
) -> Cuts:
    """A restart cuts as the first start did, unless another machine has taken a rank over."""
    settings, names = start.settings, tuple(f"{one.name}, {one.total_bytes}" for one in devices)
    if start.follows or start.cuts.devices == names:
        return start.cuts
    rooms = [room_for_model(settings, spec, limits, device) for device in devices]
    cuts = even = cutting.cut_by_hand(settings, spec)
    if settings.tensor_split:
        notify(f"By --tensor-split, {cutting.describe_cuts(cuts, settings, len(spec.layers))}.")
    elif not cutting.are_alike(devices, rooms):
        ranks = list(map(cutting.RankFacts, devices, rooms, measure()))
        if (cuts := cutting.choose_cuts(settings, spec, limits, ranks)) != even:
            found = "; ".join(
                f"{rank.room / 2**30:.1f} GiB at {rank.measured.bytes_per_second / 1e9:,.0f} GB/s"
                for rank in ranks
            )
            split = ",".join(map(str, cutting.as_tensor_split(cuts, settings, len(spec.layers))))
            notify(
                f"The ranks' room and speed differ ({found}), so "
                f"{cutting.describe_cuts(cuts, settings, len(spec.layers))}. "
                f"--tensor-split {split} keeps that."
            )
    return replace(cuts, devices=names)


def _refuse_display_gpu(rank: Rank, gpus: Sequence[str]) -> None:
    assert rank.device is not None
    large = [at for at, gpu in enumerate(gpus) if not is_minor(gpu.rpartition("(")[2].rstrip(")"))]
    if large and rank.device not in large:
        raise InspanError(
            Cause.NOT_ENOUGH_GPUS,
            f"GPU {rank.device} on {rank.host} is the processor's display GPU, the "
            f"{gpus[rank.device]}, which would slow or break the model beside the "
            f"{gpus[large[0]]}.",
            "Leave it out of HIP_VISIBLE_DEVICES, or name the GPUs to use: --device-ids "
            f"{','.join(map(str, large))}.",
        )
