"""The layout that `doctor` advises. It names only the devices, since a start makes the cuts."""

from collections.abc import Sequence
from typing import NamedTuple

from inspan.cli.doctor.model import ModelFacts
from inspan.diagnosis.probe_messages import Gpu
from inspan.diagnosis.targets import is_minor
from inspan.scheduler.offload_room import usual_room_for_weights

_WITH_A_CACHE = 1.1  # times the weights
_WORTH_A_SECOND_CPU = 1 << 30  # a smaller model's token is too quick to pay for the messages


class Host(NamedTuple):
    gpus: Sequence[Gpu]
    has_rdma: bool = False


class _Card(NamedTuple):
    host: int
    device: int
    target: str
    room: int


def advise_flags(model: ModelFacts, hosts: Sequence[Host]) -> list[str]:
    """For a model that fits: the fewest cards that hold it, as a second costs every token time."""
    assert model.weights
    on_ray = len(hosts) > 1
    ray = ["--distributed-executor-backend", "ray"] * on_ray
    cards = [
        _Card(host, device, gpu.target, usual_room_for_weights(gpu.memory))
        for host, own in enumerate(hosts)
        for device, gpu in enumerate(own.gpus)
    ]
    cards = [card for card in cards if not is_minor(card.target)] or cards
    splits = model.runs == "native"
    if not cards:
        gains = on_ray and splits and model.weights >= _WORTH_A_SECOND_CPU
        return ["-tp", str(len(hosts)), *ray] if gains else []

    # Ray chooses among the cards, so there the smallest must do.
    cards.sort(key=lambda card: card.room, reverse=not on_ray)
    need = model.weights * _WITH_A_CACHE
    counts = (n for n in range(1, len(cards)) if sum(card.room for card in cards[:n]) >= need)
    taken = cards[: next(counts, len(cards)) if splits else 1]
    # Experts are better off in host memory, where the cards still compute them.
    overflows = sum(card.room for card in taken) < model.weights
    if splits and overflows and model.takes_stages and not model.has_experts:
        flags = ["-pp", str(len(taken) + 1), "--cpu-stages", "1"]
    elif len(taken) == 1:
        taken = [card for card in cards if card.room >= need] or taken
        flags = ["-dp", str(len(taken))] * (len(taken) > 1)
    else:
        by_stages = model.takes_stages and not _suit_tensors(taken, cards, hosts)
        flags = ["-pp" if by_stages else "-tp", str(len(taken))]
    devices = sorted(card.device for card in taken)
    if on_ray or devices == list(range(len(taken))):
        return flags + ray
    return [*flags, "--device-ids", ",".join(map(str, devices))]


def _suit_tensors(taken: Sequence[_Card], cards: Sequence[_Card], hosts: Sequence[Host]) -> bool:
    """Ranks that split a layer need one type, which their targets decide, and a quick link."""
    if len({card.target for card in (cards if len(hosts) > 1 else taken)}) > 1:
        return False
    most_in_one = max(sum(card.host == host for card in cards) for host in range(len(hosts)))
    return len(taken) <= most_in_one or all(hosts[card.host].has_rdma for card in cards)
