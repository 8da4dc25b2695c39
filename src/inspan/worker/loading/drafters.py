"""Loading the drafter that was asked for."""

from collections.abc import Callable
from pathlib import Path

import torch
from msgspec.structs import replace

from inspan.checkpoint.files import damaged
from inspan.checkpoint.layouts import open_checkpoint
from inspan.checkpoint.tensors import Tensors
from inspan.core.errors import Cause, InspanError
from inspan.core.model.spec import ModelSpec
from inspan.core.model.speculation import Assistant, Dflash, DraftModel, Eagle3, Mtp
from inspan.core.protocol.messages import Load, Model
from inspan.families import FAMILIES, drafters, gemma4_assistant
from inspan.model.decoder import Decoder
from inspan.model.drafters.assistant import AssistantLayers
from inspan.model.drafters.base import Drafter
from inspan.model.drafters.dflash import BlockDrafter
from inspan.model.drafters.draft_model import SmallModel
from inspan.model.drafters.eagle3 import EagleLayer
from inspan.model.drafters.mtp import MtpHead
from inspan.model.drafters.streams_mtp import StreamsMtpHead
from inspan.model.drafters.tapping import OwnTables
from inspan.model.weights import WeightMemory, Weights, WeightSource
from inspan.worker.device import Device
from inspan.worker.loading import CheckedWeights
from inspan.worker.loading.checkpoint import CheckpointWeights
from inspan.worker.loading.dummy import RandomWeights
from inspan.worker.loading.files import CPU, Files
from inspan.worker.loading.pickled import read_pickled
from inspan.worker.loading.scratch import release_scratch

_Source = CheckpointWeights | RandomWeights


def load_drafter(
    load: Load,
    device: Device,
    target: Decoder,
    length: int,
    begin: Callable[[int], Callable[[int], None]],
    notify: Callable[[str], None],
    memory: WeightMemory | None = None,
    share: Callable[[str], list[str]] = lambda own: [own],
) -> Drafter | None:
    """None if it was only a default, and some rank cannot read its part.

    `begin` is as for `CheckedWeights`. `share` gives what every rank has told it.
    """
    asked, kernels = load.model.speculation.drafter, device.kernels
    assert asked

    def weights(source: WeightSource, torch_device: torch.device) -> Weights:
        shared = target.shared if torch_device == device.torch_device else {}
        return Weights(
            source, device.dtype, torch_device, target.shard, shared=shared, memory=memory
        )

    if isinstance(asked, DraftModel):
        _require_here(load, Path(asked.folder))

        def small(spec: ModelSpec, source: WeightSource, torch_device: torch.device) -> Drafter:
            return SmallModel(spec, target, kernels, weights(source, torch_device), length)

        own = replace(load, model=Model(asked.folder, asked.spec))
        return CheckedWeights(own, small, notify).load(device.torch_device, small, begin)

    if not isinstance(asked, Mtp):
        asked = replace(asked, spec=replace(asked.spec, max_length=length))

    def build(torch_device: torch.device) -> Drafter:
        own = weights(source, torch_device)
        if isinstance(asked, Dflash):
            return BlockDrafter(asked, target, kernels, own, tables, load.model.speculation.drafts)
        if isinstance(asked, Eagle3):
            return EagleLayer(asked, target, kernels, own, tables)
        if isinstance(asked, Assistant):
            return AssistantLayers(asked.spec, target, kernels, own)
        head = StreamsMtpHead if target.spec.streams > 1 else MtpHead
        return head(replace(target.spec, max_length=length), target, kernels, own)

    config = load.settings.speculative_config
    is_named = config and (config.method or config.model)
    is_default = isinstance(asked, Mtp | Assistant) and not is_named
    name = "MTP head" if isinstance(asked, Mtp) else "assistant"
    sizes: list[int] = []
    problem, leads = "", target.shard.leads
    try:
        if isinstance(asked, Mtp):
            source = _mtp_source(load, target.spec)
        elif isinstance(asked, Assistant):
            source = _assistant_source(load, asked)
        else:
            source, tables = _published_source(load, asked)
        source.on_bytes = sizes.append
        build(torch.device("meta"))
    except InspanError as error:
        if not is_default:
            raise
        problem = error.seen
    # A rank that drafted alone would wait for the others' sums.
    if is_default and (problem := max(share(problem))):
        if leads:
            notify(f"Drafting by lookups alone, without the {name}. {problem}")
        return None
    if isinstance(source, CheckpointWeights) and isinstance(asked, Dflash | Eagle3) and leads:
        source.account(len(asked.spec.layers), notify)
    try:
        source.on_bytes = begin(sum(sizes))
    except InspanError as error:
        if not is_default:
            raise
        seen = f"The {name} does not fit beside the model. {error.seen}"
        raise InspanError(error.cause, seen, "Pass --spec-method ngram to go without it.") from None
    drafter = build(device.torch_device)
    release_scratch(device.torch_device)
    return drafter


def _require_here(load: Load, path: Path) -> None:
    if load.settings.load_format != "dummy" and not path.exists():
        raise InspanError(
            Cause.MODEL_NOT_FOUND,
            f"The drafter is at {path} on the first machine, and this one has no such path.",
            "Copy it to one path on every machine, and give that path as the drafter.",
        )


def _mtp_source(load: Load, spec: ModelSpec) -> _Source:
    path, names = Path(load.model.folder), FAMILIES[spec.family].mtp_names
    if load.settings.load_format == "dummy":
        return RandomWeights(path, spec, (load.settings.seed or 0) + 1, names)
    return CheckpointWeights.of_model(path, spec, names)


def _assistant_source(load: Load, asked: Assistant) -> _Source:
    path, names = Path(asked.folder), gemma4_assistant.WEIGHT_NAMES
    _require_here(load, path)
    if load.settings.load_format == "dummy":
        return RandomWeights(path, asked.spec, (load.settings.seed or 0) + 1, names)
    tensors = gemma4_assistant.arrange(open_checkpoint(path).tensors(read_pickled))
    return CheckpointWeights(path, tensors, names, asked.spec.quantisation)


def _published_source(load: Load, asked: Dflash | Eagle3) -> tuple[_Source, OwnTables]:
    path, spec, names = Path(asked.folder), asked.spec, drafters.WEIGHT_NAMES
    _require_here(load, path)
    is_short = asked.head_size != spec.vocab_size
    if load.settings.load_format == "dummy":
        tokens = torch.arange(asked.head_size) * spec.vocab_size // asked.head_size
        source = RandomWeights(path, spec, (load.settings.seed or 0) + 1, names)
        return source, OwnTables(False, is_short, tokens if is_short else None)
    tensors = drafters.arrange(open_checkpoint(path).tensors(read_pickled))
    head_tokens = _head_tokens(path, tensors, asked) if is_short else None
    tensors.pop("d2t", None)
    if isinstance(asked, Dflash) or asked.borrows_embedding:
        tensors.pop(f"{names['embedding']}.weight", None)
    modules = {name.rpartition(".")[0] for name in tensors}
    own = OwnTables(
        names["embedding"] in modules, is_short or names["head"] in modules, head_tokens
    )
    return CheckpointWeights(path, tensors, names, spec.quantisation), own


def _head_tokens(path: Path, tensors: Tensors, asked: Dflash | Eagle3) -> torch.Tensor:
    """`d2t` says how far each row's token lies past the row."""
    stored = tensors.get("d2t")
    if stored and stored.shape == (asked.head_size,) and stored.dtype in ("I32", "I64"):
        tokens = Files().read(stored, CPU) + torch.arange(asked.head_size)
        if tokens.min() >= 0 and tokens.max() < asked.spec.vocab_size:
            return tokens
    raise damaged(path, f"has no d2t that maps its head's {asked.head_size:,} rows to tokens")
