import torch

from inspan.kernels.norm import Norm
from inspan.kernels.streams.add import Output
from inspan.kernels.streams.dilated import Dilated
from inspan.kernels.suite import TRITON
from tests.kernels.compile_cases import halves, ints
from tests.kernels.steps import make_step


def launch_streams():
    output = Output(halves(1, 2560), halves(1, 2560), torch.empty(1, 4, 4))
    norm = Norm(halves(10240), 1e-6, True)
    normed, _ = TRITON.add_to_streams(halves(1, 4, 2560), output, norm, halves(4, 10240))
    TRITON.mix_streams(normed, normed, 4)
    weights, rings = Dilated(torch.empty(4, 10240), 3), halves(1 << 14, 13, 10240)
    TRITON.convolve_dilated(normed, weights, rings, ints(4, 1), make_step([(0, 9, 1)]))


CASES = {"Qwen3.8-Flash-Next, over 2 GiB": launch_streams}
