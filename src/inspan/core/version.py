"""Apart from the package's root, which stands above every layer."""

import hashlib
from pathlib import Path

__version__ = "0.1.0"
_CODE_SUFFIXES = (".py", ".c", ".h")
_DIGEST_DIGITS = 12


def exact_version() -> str:
    """Two clones have the same version whatever their commits, so this has the code's digest."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*")):
        if path.suffix in _CODE_SUFFIXES:
            digest.update(path.read_bytes())
    return f"{__version__} (code {digest.hexdigest()[:_DIGEST_DIGITS]})"
