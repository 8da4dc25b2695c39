"""Whether Triton can build kernels for this card.

An unfamiliar target is tried in another process, as LLVM may abort on one that it does not know.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys

from inspan.kernels.toolchain import jit, tl, triton

_FAMILIAR = {
    *(80, 86, 89, 90, 100, 120),
    *("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1101", "gfx1151", "gfx1200", "gfx1201"),
}
_TRIAL_SECONDS = 90


def why_triton_is_unusable() -> str | None:
    try:
        found = triton.runtime.driver.active.get_current_target()  # builds a module with $CC
    except Exception as error:
        return f"Triton cannot start ({_reason(str(error))})"
    if found.arch in _FAMILIAR:
        return None
    command = [sys.executable, "-m", __name__, found.backend, str(found.arch), str(found.warp_size)]
    failure = f"Triton cannot compile for {'sm_' * (found.backend == 'cuda')}{found.arch}"
    try:
        trial = subprocess.run(
            command,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_INTERPRET": "0"},
            capture_output=True,
            errors="replace",
            timeout=_TRIAL_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"{failure} within {_TRIAL_SECONDS} s"
    return f"{failure} ({_reason(trial.stderr)})" if trial.returncode else None


def _reason(text: str) -> str:
    """The compiler's first complaint, or else the last line."""
    complaint = re.search(r"\berror ?: (.+)", text)
    return complaint[1] if complaint else text.strip().rpartition("\n")[2]


@jit()
def _square(values: tl.tensor) -> None:
    places = values + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tile = tl.load(places)
    product = tl.dot(tile, tile)
    tl.store(places, (product - tl.max(product, 1)[:, None]).to(tl.float16))


def _compile(backend: str, arch: str, warp_size: str) -> None:
    chip = int(arch) if arch.isdigit() else arch
    target = triton.backends.compiler.GPUTarget(backend, chip, int(warp_size))
    triton.compile(triton.compiler.ASTSource(_square, {"values": "*fp16"}), target=target)


if __name__ == "__main__":
    _compile(*sys.argv[1:])
