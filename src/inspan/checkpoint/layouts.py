"""A checkpoint in any layout, seen as transformers would have saved it.

One path says which layout it is: a folder for Hugging Face's, a GGUF file (the first of a split
set), or the params.json of Mistral's own.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from inspan.checkpoint.config import Config
from inspan.checkpoint.gguf import GgufCheckpoint
from inspan.checkpoint.gguf.sets import is_gguf
from inspan.checkpoint.mistral import PARAMS_FILE, MistralCheckpoint
from inspan.checkpoint.modules import folders_with_weights
from inspan.checkpoint.tensors import Tensors
from inspan.checkpoint.weight_files import check_pickled, entry_file, files_of, find_tensors


class Checkpoint(Protocol):
    @property
    def folder(self) -> Path: ...

    def config(self) -> Config:
        """In transformers' spelling."""

    def generation_config(self) -> Config: ...

    def tensors(self, read_pickled: Callable[[Path], Tensors] = check_pickled) -> Tensors:
        """Under transformers' names. Only torch can list those of a pickled file."""

    def files(self, with_weights: bool = True) -> list[str]:
        """The names in `folder` that a worker reads, whether or not they are there yet."""


class HuggingFaceCheckpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def config(self) -> Config:
        return Config.of_model(self.folder)

    def generation_config(self) -> Config:
        return Config.of_generation(self.folder)

    def tensors(self, read_pickled: Callable[[Path], Tensors] = check_pickled) -> Tensors:
        return find_tensors(self.folder, read_pickled)

    def files(self, with_weights: bool = True) -> list[str]:
        entry = self.folder / entry_file(self.folder)
        weights = [entry.name, *files_of(entry)] if with_weights else []
        for own in folders_with_weights(self.folder) if with_weights else ():
            weights.append(f"{own}/{entry_file(self.folder / own)}")
        return sorted({"config.json", *weights})


def open_checkpoint(path: Path) -> Checkpoint:
    if path.name == PARAMS_FILE:
        return MistralCheckpoint(path)
    return GgufCheckpoint(path) if is_gguf(path) else HuggingFaceCheckpoint(path)
