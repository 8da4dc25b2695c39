from unittest.mock import Mock

import torch

from inspan.kernels.moe.expert_routing import Routing
from inspan.kernels.moe.experts import Experts
from inspan.kernels.moe.paging import Buffers, Plane, Residence
from inspan.kernels.suite import TRITON
from tests.kernels.compile_cases import halves, ints


def launch_paging():
    residence, totals = Residence(*(ints(128) for _ in range(4))), torch.empty(2, dtype=torch.int64)
    for chosen in (ints(1, 4), None):
        TRITON.plan_loads(chosen, residence, totals)
    buffer = torch.empty(1 << 30, dtype=torch.uint8, device="meta")
    planes = [Plane(size, 0, 0, 0) for size in (8294400, 518400, 4147200, 259200)]
    TRITON.gather_experts(Buffers(buffer, buffer, buffer, planes), residence, range(4))


def launch_products():
    matrix, bias = halves(128, 2048, 2048), halves(128, 2048)
    cache = Mock(borrow=lambda _: [(halves(32, 2048, 2048), ints(128))])
    layer = Experts(matrix, matrix, Routing(4, True, 0, 128), bias, bias, gated=False, cache=cache)
    for tokens in (1, 4):
        TRITON.mix_experts(halves(tokens, 2048), halves(tokens, 128), layer, ints(4), None, None)


CASES = {"the cache of experts": launch_paging, "products through it": launch_products}
