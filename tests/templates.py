"""The real chat templates that the `trl` package ships."""

import importlib.util
from pathlib import Path

import pytest

# Found without importing the package, which is slow and needs much else.
FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if "training" not in path.stem)


def source(name):
    if name not in NAMES:
        pytest.skip(f"this release of trl has no {name} template")
    return (FOLDER / f"{name}.jinja").read_text()
