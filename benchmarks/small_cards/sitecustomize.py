"""On PYTHONPATH, this makes one card pass for several: SMALL_CARDS=8,16 has each rank's GiB.

PyTorch's allocator holds each rank to its size, so serve with --no-keeper.
"""

import os
import sys

if sys.orig_argv[-1] == "inspan.worker":
    from dataclasses import replace

    import torch

    from inspan.worker import device as devices

    open_whole = devices.open_device

    def open_part(settings, spec, placement, notify):
        device = open_whole(settings, spec, placement, notify)
        size = int(float(os.environ["SMALL_CARDS"].split(",")[placement.rank]) * 2**30)
        torch.cuda.set_per_process_memory_fraction(size / device.memory().total)
        devices.Device.memory = lambda _: devices.Bytes(size - torch.cuda.memory_reserved(), size)
        return replace(device, sharers=1)

    devices.open_device = open_part
