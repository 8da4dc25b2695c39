"""Causes that keep one card from working."""

from inspan.core.errors import Cause
from inspan.diagnosis.catalogue.entry import Basis, Entry, Program

_NO_GRAPHS = "--enforce-eager turns graphs off."
_OTHER_BACKEND = "For an attention kernel, choose another --attention-backend."

ENTRIES = (
    Entry(
        Cause.GPU_NOT_ACCESSIBLE,
        "The process cannot open the GPU: no driver is loaded, the container was not given the "
        "device files, or the user is not in the group that owns them.",
        "On AMD, pass `--device /dev/kfd --device /dev/dri` to the container, and join the groups "
        "that own those files, by the host's numeric ids. On NVIDIA, install the driver and the "
        "container toolkit, and pass `--gpus all`.",
        Basis.REPORTED,
        ("kyuz0/amd-strix-halo-vllm-toolboxes/issues/6",),
    ),
    Entry(
        Cause.GPU_ARCH_MISSING,
        "Each library carries code for a fixed list of GPUs, and one of them lacks this card. "
        "PyTorch may have it while RCCL or rocBLAS does not, so one GPU can work where two fail.",
        "Install a build or an image made for this card's target. `inspan doctor` lists the "
        "targets in each library.",
        Basis.GENERAL,
        for_program={
            Program.VLLM: "To build vLLM for it, set PYTORCH_ROCM_ARCH or TORCH_CUDA_ARCH_LIST.",
            Program.SGLANG: "sgl-kernel must be built for it too.",
        },
    ),
    Entry(
        Cause.GFX_OVERRIDE_WRONG,
        "HSA_OVERRIDE_GFX_VERSION makes ROCm take every GPU for another target. Code for another "
        "instruction set then faults, or none is found. rocminfo and PyTorch repeat the false "
        "name.",
        "Unset HSA_OVERRIDE_GFX_VERSION, in shell profiles and the image too. If one card of "
        "several needs it, set HSA_OVERRIDE_GFX_VERSION_N for that card's node alone.",
        Basis.CONFIRMED,
        ("ROCm/legacy-rocm-build/issues/5238",),
    ),
    Entry(
        Cause.VISIBLE_DEVICES_CONFLICT,
        "ROCR_VISIBLE_DEVICES filters the GPUs first, and HIP_VISIBLE_DEVICES or "
        "CUDA_VISIBLE_DEVICES counts within what is left. When they disagree, or Ray rewrites "
        "one of them, a rank gets no GPU or another rank's.",
        "Set only one of them, before the program starts: HIP_VISIBLE_DEVICES on AMD, "
        "CUDA_VISIBLE_DEVICES on NVIDIA. Count the cards from 0.",
        Basis.REPORTED,
        ("vllm-project/vllm/issues/12572", "vllm-project/vllm/pull/21522"),
        {Program.VLLM: "Under Ray on AMD, also set RAY_EXPERIMENTAL_NOSET_HIP_VISIBLE_DEVICES=1."},
    ),
    Entry(
        Cause.DRIVER_MISMATCH,
        "The GPU libraries do not fit the kernel driver or the card's firmware. Often the driver "
        "is older than the CUDA that PyTorch was built with, or an image's own libcuda hides the "
        "host's.",
        "Update the driver and reboot, or use a build made for this driver. In a container, put "
        "the host's libcuda first in LD_LIBRARY_PATH.",
        Basis.REPORTED,
        ("gpustack/gpustack/issues/4678", "vllm-project/vllm/pull/28305"),
    ),
    Entry(
        Cause.GPU_FAULTY,
        "The GPU opens, but simple work on it hangs, crashes or gives wrong values, with no "
        "message that names a cause.",
        "Read the driver's messages in `dmesg`. Reboot, which resets the card, and check its "
        "power and cooling. If it persists, try another version of the driver.",
        Basis.OWN_CHECK,
    ),
    Entry(
        Cause.GPU_MEMORY_FAULT,
        "A kernel read or wrote outside its memory, or failed one of its own checks. That is "
        "nearly always a bug in the kernel, for this card, shape or format. The error surfaces "
        "at a later call, so its traceback seldom shows the kernel.",
        "Run once without graphs and with CUDA_LAUNCH_BLOCKING=1, or AMD_SERIALIZE_KERNEL=3 on "
        "AMD, so that the traceback names the kernel. Then upgrade, or turn off the feature that "
        "uses it, and report it.",
        Basis.GENERAL,
        for_program={
            Program.INSPAN: _NO_GRAPHS,
            Program.VLLM: _NO_GRAPHS,
            Program.SGLANG: "--disable-cuda-graph turns graphs off.",
        },
    ),
    Entry(
        Cause.TRITON_KERNEL_FAILED,
        "Triton works here, but one kernel does not compile for this card with this version of "
        "Triton, or its tiles need more shared memory than the card has.",
        "Install the Triton that this PyTorch was released with, and upgrade the server. If it "
        "persists, avoid the kernel with another data type or weight format, and report it.",
        Basis.GENERAL,
        ("vllm-project/vllm/issues/12498",),
        {Program.VLLM: _OTHER_BACKEND, Program.SGLANG: _OTHER_BACKEND},
    ),
    Entry(
        Cause.TRITON_UNUSABLE,
        "Triton cannot build kernels here: it does not know the card's target, or it finds no C "
        "compiler or Python headers for its launchers.",
        "Install the Triton that the card's vendor ships with PyTorch, a C compiler and the "
        "Python headers (apt install gcc python3-dev).",
        Basis.OWN_CHECK,
        for_program={Program.INSPAN: "Without a Triton for the card, slow PyTorch kernels serve."},
    ),
    Entry(
        Cause.MISSING_MODULE,
        "A package or a shared library is absent from the Python that runs the worker, perhaps "
        "on one node only.",
        "Install it in that Python, on every node.",
        Basis.GENERAL,
    ),
    Entry(
        Cause.VERSION_SKEW,
        "Parts that must match do not: an extension was built for another PyTorch or C++ "
        "library, PyTorch is too old or built for another vendor, or nodes run different "
        "versions of Ray, Python or NCCL.",
        "Use one image on every node. Install the PyTorch build for your card, and reinstall "
        "compiled extensions for that PyTorch.",
        Basis.GENERAL,
    ),
    Entry(
        Cause.NOT_ENOUGH_GPUS,
        "The parallel sizes multiply to more GPUs than are free. Ray then waits for a placement "
        "that can never be made.",
        "Lower the tensor, pipeline or data parallel size, free some GPUs, or join the missing "
        "nodes. `ray status` shows what a cluster has.",
        Basis.GENERAL,
    ),
)
