"""The names of GGUF files: the parts of a split set, and picking one model among several."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from inspan.core.errors import Cause, InspanError

MAGIC = b"GGUF"
_PART = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_ENDING = r"(-\d{5}-of-\d{5})?\.gguf"
_MOST_LISTED = 30


def is_gguf(path: Path) -> bool:
    if path.suffix.lower() == ".gguf":
        return not path.is_dir()
    try:
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def parts(name: str) -> list[str]:
    """Every file of the set that this one belongs to."""
    part = _PART.fullmatch(name)
    if not part or not int(part["count"]):
        return [name]
    stem, count, suffix = part.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def models_among(names: Iterable[str]) -> list[str]:
    """The first file of each model. Vision towers and importance matrices are GGUF files too."""
    return sorted(
        {
            parts(name)[0]
            for name in names
            if name.lower().endswith(".gguf")
            and not re.search(r"mmproj|^imatrix|imatrix\.gguf$|^\.", PurePosixPath(name).name)
        }
    )


def pick(names: Iterable[str], wanted: str, place: str) -> str:
    """`wanted` is a file's name, the type that ends it, or empty for the only model there."""
    models = models_among(names)
    pattern = rf"(.*[-._/])?{re.escape(wanted)}({_ENDING})?" if wanted else ".*"
    found = [name for name in models if re.fullmatch(pattern, name, re.IGNORECASE)]
    found = [name for name in models if wanted in parts(name)] or found
    # Repositories hold UD-Q4_K_M beside Q4_K_M, and a split copy beside a whole one.
    if wanted and found and all(_is_variant(name, min(found, key=len)) for name in found):
        return min(found, key=len)
    if len(found) == 1:
        return found[0]
    listed = ", ".join((found or models)[:_MOST_LISTED])
    seen = f"{place} has {'several GGUF models' if found else 'no GGUF model'}"
    raise InspanError(
        Cause.MODEL_NOT_FOUND,
        f"{seen} called {wanted}." if wanted else f"{seen}.",
        f"Name one, as in {place}:Q4_K_M or {place}:FILE. It has {listed}."
        if models
        else "Check the name.",
    )


def _is_variant(name: str, plain: str) -> bool:
    def stem(path: str) -> str:
        return re.sub(f"{_ENDING}$", "", PurePosixPath(path).name.lower()).replace("-ud-", "-")

    return stem(name) == stem(plain)
