import torch

from inspan.kernels.move_pages import Planes, move_pages


def launch_moves():
    planes = Planes([torch.empty(2, 8, 16, 128, dtype=torch.bfloat16)] * 2)
    stage = torch.empty(2, planes.page_bytes, dtype=torch.uint8)
    move_pages(planes, torch.empty(2, dtype=torch.int64), stage, True)


CASES = {"pages on their way to the host": launch_moves}
