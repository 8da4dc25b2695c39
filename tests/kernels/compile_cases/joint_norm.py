from inspan.kernels.joint_norm import JointNorm
from inspan.kernels.suite import TRITON
from tests.kernels.compile_cases import halves


def launch_minimax():
    norm = JointNorm(halves(7168), 6144, 1 / 6144, 1 / 1024, 1e-6)
    for over_ranks in (None, lambda means: means):
        TRITON.joint_norm(halves(4, 8192), norm, over_ranks)


CASES = {"MiniMax-M2's query and key norms": launch_minimax}
