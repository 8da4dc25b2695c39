"""All that the front knows of a model: everything but its weights."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from inspan.checkpoint.config import Config, GenerationDefaults
from inspan.checkpoint.gguf import GgufCheckpoint
from inspan.checkpoint.gguf.remote import fetch_companions, without_weights
from inspan.checkpoint.gguf.sets import is_gguf, towers_near
from inspan.checkpoint.hub import HubError
from inspan.checkpoint.layouts import Checkpoint, open_checkpoint
from inspan.checkpoint.locate import (
    cached_checkpoint,
    fetch_weights,
    is_complete,
    is_from_hub,
    locate_checkpoint,
    require_load_format,
    snapshot_of,
)
from inspan.checkpoint.quantisation import check_matrices, read_scheme
from inspan.checkpoint.stamps import stamp_files
from inspan.core.errors import RequestError, bad_setting
from inspan.core.model.fallback import FALLBACK
from inspan.core.model.spec import ModelSpec
from inspan.core.model.speculation import Mtp, Speculation
from inspan.core.settings import Settings
from inspan.families import FAMILIES
from inspan.front.model import overrides
from inspan.front.model.adapters import Adapters
from inspan.front.model.fallback import choose_spec
from inspan.front.model.pooling import pooling_spec, with_tokenizer
from inspan.front.model.speculation import choose_speculation
from inspan.scheduler.cutting import stage_edges
from inspan.text.chat_template import ChatTemplate
from inspan.text.conversation import plain_messages
from inspan.text.habits import Habits
from inspan.text.images import ImageProcessor
from inspan.text.tokenizer import TOKENIZER_FILE, Tokenizer
from inspan.text.tools import Tool


@dataclass(frozen=True)
class ServedModel:
    folder: Path  # or the file that stands for the checkpoint
    spec: ModelSpec
    defaults: GenerationDefaults
    tokenizer: Tokenizer | None
    chat_template: ChatTemplate | None
    images: ImageProcessor | None = None
    stamps: dict[str, str] = field(default_factory=dict)  # of the files that a restart reads again
    speculation: Speculation = field(default_factory=Speculation)
    adapters: Adapters | None = None

    def require_tokenizer(self, param: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(
                f"`{param}` needs a tokenizer, and the model was loaded without one. "
                "Use token ids.",
                param,
            )
        return self.tokenizer

    def require_generation(self) -> None:
        if head := self.spec.pooling:
            raise RequestError(f"The model does not generate text. {head.purpose}", "model")

    @functools.cached_property
    def habits(self) -> Habits:
        self.require_generation()
        self.require_tokenizer("messages")
        if self.chat_template is None:
            raise RequestError(
                "The model has no chat template. Send a plain prompt as a completion, "
                "or start the server with --chat-template.",
                "messages",
            )
        return Habits(self.chat_template)

    def habits_for(self, tools: Sequence[Tool]) -> Habits:
        return self.habits.with_tools if tools else self.habits

    def render_chat(
        self,
        messages: object,
        add_generation_prompt: bool,
        variables: Mapping[str, Any],
        tools: Sequence[Tool] = (),
        continue_final_message: bool = False,
    ) -> str:
        habits = self.habits_for(tools)
        template = habits.template
        fitted = habits.fit_messages(plain_messages(messages))
        if tools:
            variables = {**variables, "tools": habits.fit_tools(tools)}
        if not continue_final_message:
            return template.render(fitted, add_generation_prompt, variables)
        if add_generation_prompt:
            raise RequestError(
                "`continue_final_message` needs `add_generation_prompt` to be false.",
                "continue_final_message",
            )
        return template.render_unfinished(fitted, variables)


def open_model(settings: Settings, notify: Callable[[str], None]) -> ServedModel:
    try:
        path = locate_checkpoint(settings, notify)
        if _is_gguf_to_fetch(settings, path):
            check_without_weights(settings, path)
            fetch_weights(settings.model, path)
        if is_gguf(path) and is_from_hub(settings.model):
            fetch_companions(snapshot_of(settings.model, path), path, settings)
        return _open(settings, path, notify)
    except HubError as error:  # a new commit's weights failed to come, and an older may be whole
        return _open(settings, cached_checkpoint(settings, error, notify), notify)


def check_without_weights(settings: Settings, path: Path) -> ModelSpec | None:
    """Whatever a start can refuse before the download. None if a GGUF's header does not come."""
    settings = replace(settings, load_format="dummy")
    if not _is_gguf_to_fetch(settings, path):
        return _open(settings, path, lambda _: None).spec
    with without_weights(snapshot_of(settings.model, path), path) as stand_in:
        if not stand_in:
            return None
        spec = _open(settings, stand_in, lambda _: None).spec
        open_checkpoint(stand_in).tensors()
        return spec


def spec_of_config(settings: Settings, path: Path) -> ModelSpec:
    """With no look at the tokenizer or the weights."""
    return _read_config(settings, path, open_checkpoint(path), lambda _: None)[1]


def _read_config(
    settings: Settings, path: Path, checkpoint: Checkpoint, notify: Callable[[str], None]
) -> tuple[Config, ModelSpec]:
    config = overrides.model_config(settings, checkpoint, notify).overridden(settings.hf_overrides)
    if not settings.max_images:
        config = config.changed(vision_config=None)
    spec = pooling_spec(settings, path, config, notify)
    spec = spec or choose_spec(settings, path, config, notify)
    if scheme := read_scheme(config, settings.quantization, is_gguf(path)):
        spec = replace(spec, quantisation=scheme)
    return config, spec


def _is_gguf_to_fetch(settings: Settings, path: Path) -> bool:
    return is_gguf(path) and is_from_hub(settings.model) and not is_complete(path)


def _open(settings: Settings, path: Path, notify: Callable[[str], None]) -> ServedModel:
    """Whatever can be refused is refused before the weights are downloaded."""
    checkpoint = open_checkpoint(path)
    config, spec = _read_config(settings, path, checkpoint, notify)
    _check_fit(settings, spec)
    generation = checkpoint.generation_config()
    defaults = overrides.generation_defaults(settings, config, generation, notify)
    tokenizer = _open_tokenizer(settings, path, notify)
    chat_template = overrides.chat_template(settings, tokenizer, notify) if tokenizer else None
    images = _open_images(settings, path, checkpoint, spec, tokenizer, notify)
    spec = replace(spec, vision=images.spec if images else None)
    if spec.pooling:
        spec = with_tokenizer(settings, spec, tokenizer, chat_template, notify)
    speculation = choose_speculation(settings, spec, tokenizer, notify, path)
    if settings.load_format != "dummy":
        fetch_weights(settings.model, path)
        require_load_format(settings, path)
        tensors = checkpoint.tensors()  # which names a damaged file
        if spec.family != FALLBACK:
            check_matrices(spec.quantisation, FAMILIES[spec.family].arrange(tensors))
    files = [checkpoint.folder / name for name in checkpoint.files(settings.load_format != "dummy")]
    if spec.family == FALLBACK and settings.trust_remote_code:
        files += sorted(checkpoint.folder.glob("*.py"))
    if tokenizer:
        files += tokenizer.files
    if (drafter := speculation.drafter) and not isinstance(drafter, Mtp):
        own = open_checkpoint(Path(drafter.folder))
        files += [own.folder / name for name in own.files(settings.load_format != "dummy")]
    stamps = stamp_files(files)
    return ServedModel(path, spec, defaults, tokenizer, chat_template, images, stamps, speculation)


def _open_tokenizer(
    settings: Settings, model_path: Path, notify: Callable[[str], None]
) -> Tokenizer | None:
    if settings.skip_tokenizer_init:
        return None
    if path := overrides.tokenizer_path(settings, model_path, notify):
        return Tokenizer(path)
    missing = TOKENIZER_FILE if model_path.is_dir() else "tokenizer"
    notify(f"{model_path} has no {missing}, so prompts and outputs are token ids only.")
    return None


def _open_images(
    settings: Settings,
    path: Path,
    checkpoint: Checkpoint,
    spec: ModelSpec,
    tokenizer: Tokenizer | None,
    notify: Callable[[str], None],
) -> ImageProcessor | None:
    gguf = checkpoint if isinstance(checkpoint, GgufCheckpoint) else None
    if spec.vision and tokenizer:
        source = gguf.tower.image_config() if gguf and gguf.tower else checkpoint.folder
        return ImageProcessor(spec.vision, source, tokenizer, settings.mm_processor_kwargs)
    if gguf and gguf.lacks_tower and settings.max_images and (others := towers_near(path)):
        notify(
            f"No images are served: {others[0].name} is damaged, of another kind, "
            "or has another general.name than this model."
        )
    if settings.mm_processor_kwargs:
        notify("--mm-processor-kwargs has no effect: no images are served.")
    return None


def _check_fit(settings: Settings, spec: ModelSpec) -> None:
    if settings.max_model_len and settings.max_model_len > spec.max_length:
        raise bad_setting(
            f"--max-model-len is {settings.max_model_len}, "
            f"but the model was made for at most {spec.max_length} tokens.",
            f"Lower --max-model-len to {spec.max_length}, or leave it out.",
        )
    most = len(stage_edges(spec)) - 1
    if spec.layers and settings.pipeline_parallel_size > most:
        tied = ", of which those that share a cache or an image's features need one stage"
        raise bad_setting(
            f"--pipeline-parallel-size is {settings.pipeline_parallel_size}, "
            f"and the model has {len(spec.layers)} layers{tied * (most < len(spec.layers))}.",
            f"Lower it to {most}, or use --tensor-parallel-size.",
        )
    if spec.has_images_in_every_layer and settings.pipeline_parallel_size > 1:
        raise bad_setting(
            "Every layer of this model reads an image's features, and with "
            "--pipeline-parallel-size only the first stage has them.",
            "Use --tensor-parallel-size, or pass --language-model-only.",
        )
