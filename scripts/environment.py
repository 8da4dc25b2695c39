"""Make the virtual environment that `make serve` and `make test` run in.

A PyTorch that the calling Python already has is borrowed, and its environment is never changed.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from torch_choice import InstalledTorch, SetupError, gpu_vendor, torch_to_install

PROJECT = Path(__file__).resolve().parent.parent
OLDEST_PYTHON = (3, 10)
TRITON_FOR_TESTS = "triton==3.6.0"
_LOOK_SECONDS = 120
_INSTALL_SECONDS = 2 * 3600  # a GPU build of PyTorch is several gigabytes

# Reads torch/version.py alone: importing torch takes seconds, and fails on a broken driver.
_SURVEY = """
import importlib.metadata, importlib.util, json, os, runpy, sys, sysconfig
torch, spec = None, importlib.util.find_spec("torch")
if spec and spec.origin:
    package = os.path.dirname(spec.origin)
    facts = runpy.run_path(os.path.join(package, "version.py"))
    build = "rocm" if facts.get("hip") else "cuda" if facts.get("cuda") else "cpu"
    torch = [importlib.metadata.version("torch"), build, os.path.dirname(package)]
print(json.dumps({
    "version": "%d.%d" % sys.version_info[:2],
    "own_packages": sysconfig.get_path("purelib"),
    "all_packages": [p for p in sys.path if p.endswith(("site-packages", "dist-packages"))],
    "modules": [name for name in ("pip", "triton") if importlib.util.find_spec(name)],
    "torch": torch,
    "tritons": [
        name + "==" + importlib.metadata.version(name)
        for name in sorted(set(importlib.metadata.packages_distributions().get("triton", [])))
    ],
}))
"""


@dataclass(frozen=True)
class Survey:
    """What one Python can import."""

    version: str
    own_packages: str
    all_packages: list[str]
    modules: list[str]
    torch: InstalledTorch | None
    tritons: list[str]  # as requirements; ROCm's has gone by several names


def prepare(venv: Path, caller: Path, vendor: str | None, for_tests: bool) -> None:
    python = venv / "bin" / "python"
    kept = survey(python).torch if python.exists() else None
    lender = None if kept else survey(caller)
    torch = lender.torch if lender else kept
    requirement = torch_to_install(torch, vendor)  # may refuse, so nothing is made before it

    if not python.exists():
        run(caller, "-m", "venv", "--without-pip", venv)
    if "pip" not in survey(python).modules:
        run(python, "-m", "ensurepip", fix="On Debian or Ubuntu, install python3-venv.")
    if lender and lender.torch:
        borrow_packages(venv, survey(python), lender)
    if requirement:
        install(python, requirement)

    inside = survey(python)
    if inside.torch is None:
        raise SetupError(f"{python} cannot find PyTorch.", f"Delete {venv} and run make again.")
    print(f"Using PyTorch {inside.torch.version} ({inside.torch.build}) from {inside.torch.folder}")
    if vendor and inside.torch.build == "cpu":
        print(f"It cannot use this machine's GPU. Install a GPU build and delete {venv} for that.")
    # Named exactly, so that pip fails rather than swap them to satisfy another package.
    wanted = [f"torch=={inside.torch.version}", *inside.tritons, "--editable"]
    wanted.append(f"{PROJECT}[test]" if for_tests else str(PROJECT))
    if for_tests and "triton" not in inside.modules and sys.platform == "linux":
        wanted.append(TRITON_FOR_TESTS)
    install(python, *wanted)


def borrow_packages(venv: Path, borrower: Survey, lender: Survey) -> None:
    """Unlike --system-site-packages, this also reaches into an active virtual environment."""
    if borrower.version != lender.version:
        raise SetupError(
            f"{venv} is for Python {borrower.version}, and your PyTorch for {lender.version}.",
            f"Delete {venv} and run make again.",
        )
    lines = [f"import site; site.addsitedir({folder!r})\n" for folder in lender.all_packages]
    (Path(borrower.own_packages) / "borrowed-packages.pth").write_text("".join(lines))


def survey(python: Path) -> Survey:
    fix = "Repair or uninstall that Python's PyTorch, or choose another with `make PYTHON=...`."
    facts = json.loads(run(python, "-c", _SURVEY, fix=fix).splitlines()[-1])
    return Survey(**{**facts, "torch": facts["torch"] and InstalledTorch(*facts["torch"])})


def run(python: Path, *arguments: str | Path, fix: str = "See the message above.") -> str:
    try:
        return subprocess.check_output([python, *arguments], text=True, timeout=_LOOK_SECONDS)
    except (OSError, subprocess.SubprocessError):
        raise SetupError(f"{python} failed while preparing the environment.", fix) from None


def install(python: Path, *requirements: str) -> None:
    command = [str(python), "-m", "pip", "install", *requirements]
    try:
        subprocess.run(command, check=True, timeout=_INSTALL_SECONDS)
    except subprocess.SubprocessError:
        raise SetupError(
            f"`{' '.join(command)}` did not finish.",
            "See pip's message above, check the network and the disk, and run make again.",
        ) from None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("venv", type=Path)
    parser.add_argument("--tests", action="store_true", help="also install what the tests need")
    args = parser.parse_args()
    try:
        if sys.version_info < OLDEST_PYTHON:
            raise SetupError(
                f"Inspan needs Python 3.10 or newer, and this is {sys.version.split()[0]}.",
                "Name a newer one: `make PYTHON=python3.12 ...`.",
            )
        prepare(args.venv.absolute(), Path(sys.executable), gpu_vendor(), args.tests)
    except SetupError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
