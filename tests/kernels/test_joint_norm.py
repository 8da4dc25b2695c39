from torch import float16, float32

from inspan.kernels import joint_norm
from tests.kernels.support import assert_close, cases, normal, runs_kernel


@runs_kernel
@cases("dtype, over_ranks", [(float32, None), (float16, lambda means: means + means.flip(0))])
def test_kernel_matches_reference(dtype, over_ranks):
    qkv = normal(3, 72 + 2 * 24, dtype=dtype, scale=4)
    norm = joint_norm.JointNorm(normal(96, dtype=dtype), 72, 1 / 144, 1 / 24, 1e-6)
    expected = qkv.float().clone()
    joint_norm.reference(expected, norm, over_ranks)
    joint_norm.joint_norm(qkv, norm, over_ranks)
    assert_close(qkv, expected)
