"""GGUF: llama.cpp's files, which hold a model's config, tokenizer and weights together."""

import functools
import os
from collections.abc import Callable
from pathlib import Path

from inspan.checkpoint.config import Config
from inspan.checkpoint.gguf.assistant import (
    ASSISTANT,
    ASSISTED,
    assistant_config,
    assistant_tensors,
)
from inspan.checkpoint.gguf.config import model_config, sampling_config
from inspan.checkpoint.gguf.header import Header, read_set
from inspan.checkpoint.gguf.mtp import can_take_head, head_beside, with_head
from inspan.checkpoint.gguf.names import renamed_tensors
from inspan.checkpoint.gguf.sets import files_near, heads_among, parts, towers_near
from inspan.checkpoint.gguf.tower import Tower, can_have_tower
from inspan.checkpoint.tensors import Tensors
from inspan.checkpoint.weight_files import check_pickled


class GgufCheckpoint:
    def __init__(self, path: Path) -> None:
        self.folder = path.parent
        self._path = path

    @functools.cached_property
    def _own(self) -> Header:
        return read_set(self._path)

    @functools.cached_property
    def _head(self) -> Header | None:
        return head_beside(self._path, self._own) if files_near(self._path, heads_among) else None

    @property
    def _header(self) -> Header:
        return with_head(self._own, self._head) if self._head else self._own

    @property
    def _architecture(self) -> str:
        name: str = self._own.metadata.get("general.architecture", str)
        return name

    @property
    def is_assistant(self) -> bool:
        return self._architecture == ASSISTANT

    @property
    def lacks_head(self) -> bool:
        if self._architecture == ASSISTED:
            return not files_near(self._path, heads_among)
        return can_take_head(self._header)

    @functools.cached_property
    def tower(self) -> Tower | None:
        may_have_one = towers_near(self._path) and not self.is_assistant
        return Tower.beside(self._header.metadata) if may_have_one else None

    @property
    def lacks_tower(self) -> bool:
        return not self.tower and can_have_tower(self._header.metadata)

    def text_config(self) -> Config:
        return model_config(self._header)

    def config(self) -> Config:
        return self.tower.config(self.text_config()) if self.tower else self.text_config()

    def drafter_config(self) -> Config:
        return assistant_config(self._own) if self.is_assistant else self.config()

    def generation_config(self) -> Config:
        return sampling_config(self._header.metadata)

    def tensors(self, read_pickled: Callable[[Path], Tensors] = check_pickled) -> Tensors:
        if self.is_assistant:
            return assistant_tensors(self._own)
        text = renamed_tensors(self._header, self.text_config())
        return text | self.tower.tensors() if self.tower else text

    def files(self, with_weights: bool = True) -> list[str]:
        own = parts(self._path.name)
        if all((self.folder / name).exists() for name in own):
            others = filter(None, [self.tower.header if self.tower else None, self._head])
            own += [os.path.relpath(header.metadata.path, self.folder) for header in others]
        return own
