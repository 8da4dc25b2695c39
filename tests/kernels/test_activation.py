import pytest
from torch import bfloat16, float16, float32

from inspan.kernels.linear import activation
from tests.kernels.support import assert_close, cases, floats, gpu_only, normal, runs_kernel


@runs_kernel
@cases(
    "rows, width, dtype",
    [(1, 7, float32), (3, 2100, float32), (3, 1024, float16), gpu_only(2048, 14336, bfloat16)],
)
def test_kernel_matches_reference(rows, width, dtype):
    gate_up = normal(rows, 2 * width, dtype=dtype, scale=3)
    assert_close(activation.activate_rows(gate_up), activation.reference(gate_up))


@runs_kernel
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("function", ["gelu", "gelu_tanh", "relu", "squared_relu"])
def test_other_functions(function, gated):
    x = normal(3, 1100, scale=3)
    x[0, :2] = floats([-1e4, 1e4])
    assert_close(
        activation.activate_rows(x, function, gated), activation.reference(x, function, gated)
    )


@runs_kernel
def test_extreme_gates_shut_or_pass_their_value():
    gate_up = floats([[-1e4, 0, 1e4, 2, 2, 2]])
    for activate in (activation.activate_rows, activation.reference):
        assert_close(activate(gate_up), floats([[0, 0, 2e4]]))
