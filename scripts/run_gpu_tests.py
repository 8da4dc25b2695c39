"""Run the tests marked `gpu` in parallel, or say why this machine cannot. Arguments go to pytest.

All processes share one card, so a test that starts an engine must give it a cache of fixed size.
"""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import torch

TESTS = Path(__file__).resolve().parent.parent / "tests"
# Only files that name the mark are imported, so the rest of the tests' packages may be absent.
NAMES_THE_MARK = re.compile(r"mark\.gpu|runs_kernel|KERNEL_MARKS")
LONGEST = ("kernels/test_tiles.py", "parity/")
# Their deadlines are seconds, or their ranks wait for each other on the card. They go last.
NEED_QUIET = (
    "recovery/",
    "transport/",
    "cli/",
    "parity/test_ranks.py",
    "parity/test_structured_output.py",
)
QUIET_PROCESSES = 6
BYTES_PER_PROCESS = 4 << 30
NO_TESTS_MATCHED = 5


def why_no_gpu() -> str | None:
    if torch.cuda.is_available():
        return None
    if not (torch.version.cuda or torch.version.hip):
        return f"PyTorch {torch.__version__} is a CPU build"
    platform = "ROCm" if torch.version.hip else "CUDA"
    return f"PyTorch {torch.__version__} finds no {platform} device, or no driver for one"


def gpu_test_files() -> list[Path]:
    files = sorted(TESTS.rglob("test_*.py"), key=lambda file: (not is_in(file, LONGEST), file))
    return [file for file in files if NAMES_THE_MARK.search(file.read_text())]


def is_in(file: Path, places: tuple[str, ...]) -> bool:
    return str(file.relative_to(TESTS)).startswith(places)


def run(files: list[Path], processes: int, options: list[str]) -> int:
    if not files:
        return NO_TESTS_MATCHED
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "--durations=15", "--timeout=480"]
    command += [f"-n{processes}", "--maxschedchunk=1", *options, *map(str, files)]
    return subprocess.run(command).returncode


def main(arguments: list[str]) -> int:
    if reason := why_no_gpu():
        print(f"Skipping the GPU tests: {reason}.")
        print("`make test` runs the kernels in Triton's interpreter instead.")
        return 0
    places = tuple(word.removeprefix("tests/") for word in arguments if word.startswith("tests/"))
    options = [word for word in arguments if not word.startswith("tests/")]
    files = [file for file in gpu_test_files() if is_in(file, places or ("",))]
    quiet = [file for file in files if is_in(file, NEED_QUIET)]
    room = torch.cuda.get_device_properties(0).total_memory // BYTES_PER_PROCESS
    processes = max(1, min(len(os.sched_getaffinity(0)), room))
    began = time.monotonic()
    statuses = {
        run([file for file in files if file not in quiet], processes, options),
        run(quiet, min(processes, QUIET_PROCESSES), options),
    }
    print(f"The GPU tests took {time.monotonic() - began:.0f} s in {processes} processes.")
    return max(statuses - {NO_TESTS_MATCHED}, key=abs, default=NO_TESTS_MATCHED)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
