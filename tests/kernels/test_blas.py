import pytest
import torch

from inspan.kernels.linear import blas
from tests.kernels.support import gpu_only


@pytest.mark.parametrize(
    "default, seconds, variable, chosen",
    [
        ("cublas", {"cublas": 5, "cublaslt": 1}, None, "cublaslt"),
        ("cublaslt", {"cublas": 1, "cublaslt": 2}, None, "cublas"),
        ("cublas", {"cublas": 1.2, "cublaslt": 1}, None, "cublas"),
        ("cublas", {"cublas": 5}, None, "cublas"),
        ("cublas", {"cublas": 5, "cublaslt": 1}, "TORCH_BLAS_PREFER_HIPBLASLT", "cublas"),
    ],
)
def test_the_library_changes_only_for_a_clear_gain(default, seconds, variable, chosen, monkeypatch):
    history, notices = [default], []

    def prefer(library=None):
        if library:
            history.append(getattr(library, "name", library).lower())
        return getattr(torch._C._BlasBackend, history[-1].capitalize())

    def time(dtype):
        if history[-1] not in seconds:
            raise RuntimeError("HIPBLAS_STATUS_NOT_SUPPORTED")
        return seconds[history[-1]]

    monkeypatch.setattr(torch.backends.cuda, "preferred_blas_library", prefer)
    monkeypatch.setattr(blas, "_seconds", time)
    if variable:
        monkeypatch.setenv(variable, "0")
    blas.prefer_the_faster_library(torch.bfloat16, notices.append)
    assert (history[-1], len(notices)) == (chosen, chosen != default)


@pytest.mark.gpu
@pytest.mark.parametrize("least_gain", [gpu_only(0), gpu_only(1000)])
def test_both_libraries_run_on_the_card(least_gain, monkeypatch):
    prefer = torch.backends.cuda.preferred_blas_library
    default, notices = prefer(), []
    monkeypatch.setattr(blas, "_LEAST_GAIN", least_gain)
    blas.prefer_the_faster_library(torch.float16, notices.append)
    has_changed = prefer() != default
    prefer(default)
    assert has_changed == bool(notices) and not (has_changed and least_gain)
