"""Compiling the C sources for this very processor."""

import contextlib
import os
import platform
import shlex
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

SOURCES = Path(__file__).parent
_DEADLINE_SECONDS = 60.0
# Never -ffast-math: the kernels rely on NaN, infinities and the order of their additions.
_FLAGS = ["-std=gnu11", "-O2", "-ftree-vectorize", "-ffp-contract=fast", "-fno-math-errno"]
_LINKING = ["-shared", "-pthread", "-lm"]


class BuildError(Exception):
    """Why there are no C kernels, as a clause."""


@dataclass(frozen=True)
class Compiler:
    command: list[str]

    @classmethod
    def find(cls) -> "Compiler":
        try:
            chosen = shlex.split(os.environ.get("CC", ""))
        except ValueError as error:
            raise BuildError(f"CC cannot be read: {error}") from None
        program, *options = chosen or [next(filter(shutil.which, ["cc", "gcc", "clang"]), "cc")]
        if not any(option.startswith(("-march=", "-mcpu=")) for option in options):
            is_x86 = platform.machine() == "x86_64"
            options.append("-march=native" if is_x86 else "-mcpu=native")
        return cls([program, *options, *_FLAGS])

    def fingerprint(self) -> str:
        """Predefined macros name both the compiler's version and the processor's features."""
        macros = self._run("-dM", "-E", "-x", "c", os.devnull)
        digest = sha256(repr([self.command, sorted(macros.splitlines())]).encode())
        for source in sorted(SOURCES.glob("*.[ch]")):
            digest.update(source.read_bytes())
        return digest.hexdigest()[:32]

    def build(self, library: Path) -> None:
        """Leaves an object file for each source beside `library`."""

        def compile_one(source: Path) -> str:
            output = str(library.with_name(f"{source.stem}.o"))
            self._run("-c", str(source), "-fPIC", "-pthread", "-o", output)
            return output

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_one, sorted(SOURCES.glob("*.c"))))
        self._run(*objects, *_LINKING, "-o", str(library))

    def _run(self, *arguments: str) -> str:
        program = self.command[0]
        try:
            process = subprocess.Popen(
                [*self.command, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                errors="replace",
                start_new_session=True,  # so that its own children can be ended with it
            )
        except OSError as error:
            raise BuildError(f"{program} cannot be run: {error.strerror}") from None
        with process:
            try:
                output, complaints = process.communicate(timeout=_DEADLINE_SECONDS)
            except subprocess.TimeoutExpired:
                raise BuildError(f"{program} took more than {_DEADLINE_SECONDS:g} s") from None
            finally:
                if process.returncode is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
        if process.returncode:
            lines = complaints.strip().splitlines() or [f"exit status {process.returncode}"]
            reason = next((line for line in lines if "error" in line), lines[0])
            raise BuildError(f"{program} failed: {reason}")
        return output
