"""Which devices the ranks get, and what they make of them, on modelled AMD machines."""

from types import SimpleNamespace

import psutil
import pytest
import torch

from inspan.core.errors import InspanError
from inspan.core.protocol.ranks import DeviceFacts, Placement
from inspan.core.settings import Settings
from inspan.diagnosis.machine.cards import read_amd_cards
from inspan.engine.devices import require_devices, require_sound_grant, runtime_defaults
from inspan.engine.launcher import LocalLauncher
from inspan.worker import device
from tests.diagnosis.machines import GIB, Tree

RADEON, DISPLAY, STRIX_HALO, MI210 = 110000, 100306, 110501, 90010


def machine_of(root, *versions, **card):
    tree = Tree(root)
    for version in versions:
        tree.amd_card(version, **card)
    return tree


@pytest.mark.parametrize(
    ("cards", "users", "granted", "refusal"),
    [
        ([STRIX_HALO], {}, "-1", "counts no GPUs.*gfx1151.*\\n.*--num-gpus=1"),
        ([STRIX_HALO], {"CUDA_VISIBLE_DEVICES": "-1"}, "-1", None),
        ([DISPLAY], {}, "-1", None),
        ([RADEON, DISPLAY], {}, "0,1", "display GPU .gfx1036.*\\n.*HIP_VISIBLE_DEVICES"),
        ([DISPLAY, RADEON], {}, "0", "display GPU"),
        ([RADEON, DISPLAY], {}, "0", None),
        ([DISPLAY], {}, "0", None),
    ],
)
def test_ray_may_not_pass_over_a_large_card(tmp_path, cards, users, granted, refusal):
    machine = machine_of(tmp_path, *cards).machine(**users)
    variables = {"HIP_VISIBLE_DEVICES": granted, "CUDA_VISIBLE_DEVICES": granted}
    if refusal is None:
        require_sound_grant(machine, variables)
    else:
        with pytest.raises(InspanError, match=refusal):
            require_sound_grant(machine, variables)


def test_a_display_gpu_gets_a_rank_only_alone_or_by_name():
    def start(gpus, **flags):
        settings = Settings(model="", **flags)
        ranks = LocalLauncher(settings, 0).ranks
        require_devices(settings, ranks, [DeviceFacts(gpus, True, {}, {})] * len(ranks))

    both = ("RX 7900 XTX (gfx1100)", "AMD Radeon Graphics (gfx1036)")
    start(both)
    start(both[1:])
    start(both, device_ids=(1,))
    with pytest.raises(InspanError, match=r"GPU 1 .* display GPU.*\n.*--device-ids 0\."):
        start(both, tensor_parallel_size=2)
    with pytest.raises(InspanError, match=r"GPU 0 .* display GPU.*\n.*--device-ids 1\."):
        start(both[::-1])


@pytest.mark.parametrize(
    ("cards", "users", "queues"),
    [
        ([120001], {}, "1"),
        ([STRIX_HALO], {}, "1"),
        ([RADEON], {"GPU_MAX_HW_QUEUES": "4"}, None),
        ([MI210, DISPLAY], {}, None),
        ([], {}, None),
    ],
)
def test_rdna_cards_get_one_hardware_queue(tmp_path, cards, users, queues):
    found = machine_of(tmp_path, *cards).machine().cards
    assert runtime_defaults(found, users).get("GPU_MAX_HW_QUEUES") == queues


@pytest.mark.parametrize(
    ("version", "vram", "gtt", "total", "available", "free"),
    [
        (STRIX_HALO, 1, 124, 124, 60, 52),
        (STRIX_HALO, 1, 62, 62, 120, 62),
        (STRIX_HALO, 96, 16, 96, 20, 96),
        (RADEON, 24, 64, 24, 10, 24),
    ],
    ids=["a busy host", "a small share", "a large carve-out", "a card of its own"],
)
def test_an_integrated_gpu_is_not_promised_what_the_host_uses(
    tmp_path, monkeypatch, version, vram, gtt, total, available, free
):
    (card,) = machine_of(tmp_path, version, vram=vram * GIB, gtt=gtt * GIB).machine().cards
    properties = SimpleNamespace(
        name="AMD", gcnArchName=card.target, is_integrated=0, multi_processor_count=20
    )
    cuda = {"is_available": True, "get_device_properties": properties}
    cuda |= {"mem_get_info": (total * GIB,) * 2, "set_device": 0, "set_stream": 0, "Stream": 0}
    for name, result in cuda.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, result=result: result)
    monkeypatch.setattr(torch.version, "hip", "7.2")
    monkeypatch.setattr(device, "choose_kernels", lambda *_: None)
    monkeypatch.setattr(device, "read_amd_cards", lambda: read_amd_cards(tmp_path))
    host = SimpleNamespace(total=128 * GIB, available=available * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: host)
    settings = Settings(model="", dtype="half")
    placement = Placement(0, LocalLauncher(settings, 0).ranks, 1, b"")

    opened = device.open_device(settings, None, placement, print)
    assert opened.is_integrated == (version == STRIX_HALO)
    assert opened.memory() == (free * GIB, total * GIB)
    assert card.memory == (vram + gtt if gtt > vram and opened.is_integrated else vram) * GIB
