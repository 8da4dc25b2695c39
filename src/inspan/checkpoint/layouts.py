"""A checkpoint in any layout, seen as transformers would have saved it.

One path says which layout it is: a folder for Hugging Face's, a GGUF file (the first of a split
set), or the params.json of Mistral's own.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from inspan.checkpoint.config import Config
from inspan.checkpoint.tensors import Tensors, check_pickled, entry_file, find_tensors, weight_files


class Checkpoint(Protocol):
    @property
    def folder(self) -> Path: ...

    def config(self) -> Config:
        """In transformers' spelling."""

    def tensors(self, read_pickled: Callable[[Path], Tensors] = check_pickled) -> Tensors:
        """Under transformers' names. Only torch can list those of a pickled file."""

    def files(self, with_weights: bool = True) -> list[str]:
        """The names in `folder` that a worker reads, whether or not they are there yet."""


class HuggingFaceCheckpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def config(self) -> Config:
        return Config.of_model(self.folder)

    def tensors(self, read_pickled: Callable[[Path], Tensors] = check_pickled) -> Tensors:
        return find_tensors(self.folder, read_pickled)

    def files(self, with_weights: bool = True) -> list[str]:
        weights = [entry_file(self.folder), *weight_files(self.folder)] if with_weights else []
        return sorted({"config.json", *weights})


def open_checkpoint(path: Path) -> Checkpoint:
    """Reads nothing yet."""
    return HuggingFaceCheckpoint(path)
