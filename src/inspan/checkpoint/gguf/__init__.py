"""GGUF: llama.cpp's files, which hold a model's config, tokenizer and weights together."""

import functools
from collections.abc import Callable
from pathlib import Path

from inspan.checkpoint.config import Config
from inspan.checkpoint.gguf.config import model_config, sampling_config
from inspan.checkpoint.gguf.header import Header, read_set
from inspan.checkpoint.gguf.names import renamed_tensors
from inspan.checkpoint.gguf.sets import parts
from inspan.checkpoint.tensors import Tensors
from inspan.checkpoint.weight_files import check_pickled


class GgufCheckpoint:
    def __init__(self, path: Path) -> None:
        self.folder = path.parent
        self._path = path

    @functools.cached_property
    def _header(self) -> Header:
        return read_set(self._path)

    def config(self) -> Config:
        return model_config(self._header)

    def generation_config(self) -> Config:
        return sampling_config(self._header.metadata)

    def tensors(self, read_pickled: Callable[[Path], Tensors] = check_pickled) -> Tensors:
        return renamed_tensors(self._header, self.config())

    def files(self, with_weights: bool = True) -> list[str]:
        return parts(self._path.name)
