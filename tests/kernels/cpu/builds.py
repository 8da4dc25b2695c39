"""The builds of the C kernels that the tests use. Run as a module, it puts them in the cache."""

import os
import platform
import shutil

from inspan.kernels.cpu.build_cache import load_or_build
from inspan.kernels.cpu.compiler import Compiler

COMPILER = os.environ.get("CC") or next(filter(shutil.which, ["cc", "gcc", "clang"]), None)


def commands(has_avx512):
    """One for each vector width that this processor has."""
    targets = {"native": ""}
    if platform.machine() == "x86_64":
        targets["plain"] = "-march=x86-64"
        if has_avx512:
            targets["avx2"] = "-march=haswell"
    return {name: f"{COMPILER} {flag} -Wall -Wextra -Werror" for name, flag in targets.items()}


if __name__ == "__main__":
    for command in commands(has_avx512=True).values():  # asking would take torch
        os.environ["CC"] = command
        load_or_build(Compiler.find())
