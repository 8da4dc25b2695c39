import torch

from inspan.kernels.mamba.weights import MambaState, MambaWeights
from inspan.kernels.suite import TRITON
from tests.kernels.compile_cases import ints
from tests.kernels.steps import make_step


def launch_mamba(key_size=128, drafts=7):
    filters = torch.empty(5, 4096 + 16 * key_size)
    small = *torch.empty(3, 64), torch.empty(4096)
    weights = MambaWeights(8, key_size, filters[:4], filters[4], *small, 1e-5)
    # A layer's states pass 2 GiB with a thousand cells.
    shapes = weights.state_shapes(drafts)
    state = MambaState(*(torch.empty(2048, *shape, device="meta") for shape in shapes))
    inputs = torch.empty(4, weights.sizes["WIDTH"], dtype=torch.bfloat16)
    layout = TRITON.plan_states(make_step([(0, 9, 1), (0, 0, 3)]), ints(1, 1))
    TRITON.mamba(inputs, weights, state, layout)


CASES = {"Mamba-2, 7 drafts, states over 2 GiB": launch_mamba}
