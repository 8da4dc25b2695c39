import torch

from inspan.kernels.delta.recurrent_state import LayerState
from inspan.kernels.delta.weights import DeltaWeights
from inspan.kernels.suite import TRITON
from tests.kernels.compile_cases import ints
from tests.kernels.steps import make_step


def launch_delta_net(dtype, drafts=0):
    weights = DeltaWeights(
        16, 128, torch.empty(4, 8192), *torch.empty(2, 32), torch.empty(128), 1e-6
    )
    state = LayerState(*(torch.empty(1, *shape) for shape in weights.state_shapes(drafts)))
    inputs = torch.empty(4, weights.sizes["WIDTH"], dtype=dtype)
    layout = TRITON.plan_states(
        make_step([(0, 9, 1)] if drafts else [(0, 9, 1), (0, 0, 3)]), ints(1, 1)
    )
    TRITON.delta_net(inputs, weights, state, layout)


CASES = {
    "delta net, bfloat16": lambda: launch_delta_net(torch.bfloat16),
    "delta net, 7 drafts": lambda: launch_delta_net(torch.bfloat16, 7),
}
