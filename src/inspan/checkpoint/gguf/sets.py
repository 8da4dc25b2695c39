"""The names of GGUF files: the parts of a split set, and picking one model among several."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath

from inspan.core.errors import Cause, InspanError

MAGIC = b"GGUF"
_PART = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_ENDING = r"(-\d{5}-of-\d{5})?\.gguf"
_TOWER_TYPES = ("bf16", "f16", "f32")
_MOST_LISTED = 30
Among = Callable[[Iterable[str]], list[str]]  # picks the files of one kind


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
    """The first file of each model. Towers, MTP heads and importance matrices are GGUF too."""
    return sorted(
        {
            parts(name)[0]
            for name in names
            if name.lower().endswith(".gguf")
            and not re.search(r"mmproj|^mtp-|^imatrix|imatrix\.gguf$|^\.", PurePosixPath(name).name)
        }
    )


def towers_among(names: Iterable[str]) -> list[str]:
    """The best first: 16 bits lose nothing, and take half of 32."""
    towers = (name for name in names if re.fullmatch(r"(?!\.)[^/]*mmproj[^/]*\.gguf", name))
    return sorted(towers, key=lambda name: ([t not in name.lower() for t in _TOWER_TYPES], name))


def heads_among(names: Iterable[str]) -> list[str]:
    """The best first: a head only guesses, so 8 bits are plenty."""
    heads = (name for name in names if re.fullmatch(r"mtp-[^/]*\.gguf", name))
    return sorted(heads, key=lambda name: ("q8_0" not in name.lower(), name))


def folders_near(model: Path) -> list[Path]:
    """A split set often has a folder of its own, below that of its tower and its MTP head."""
    return [model.parent, model.parent.parent] if len(parts(model.name)) > 1 else [model.parent]


def files_near(model: Path, among: Among) -> list[Path]:
    return [
        folder / name
        for folder in folders_near(model)
        for name in among(path.name for path in folder.glob("*.gguf"))
    ]


def towers_near(model: Path) -> list[Path]:
    return files_near(model, towers_among)


def pick(names: Iterable[str], wanted: str, place: str) -> str:
    """`wanted` is a file's name, the type that ends it, or empty for the only model there."""
    names = list(names)
    if wanted in heads_among(names):  # Gemma 4's is a drafter of its own, which may be named
        return wanted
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
