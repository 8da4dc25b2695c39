"""Run `pytest -m gpu`, or say why this machine cannot. Arguments go to pytest."""

import os
import sys

import torch


def why_no_gpu() -> str | None:
    if torch.cuda.is_available():
        return None
    if not (torch.version.cuda or torch.version.hip):
        return f"PyTorch {torch.__version__} is a CPU build"
    platform = "ROCm" if torch.version.hip else "CUDA"
    return f"PyTorch {torch.__version__} finds no {platform} device, or no driver for one"


if __name__ == "__main__":
    if reason := why_no_gpu():
        print(f"Skipping the GPU tests: {reason}.")
        print("`make test` runs the kernels in Triton's interpreter instead.")
    else:
        os.execv(sys.executable, [sys.executable, "-m", "pytest", "-m", "gpu", *sys.argv[1:]])
