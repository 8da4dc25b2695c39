"""Each architecture that llama.cpp names and Inspan runs."""

from inspan.checkpoint.config import Config
from inspan.checkpoint.gguf.architectures import (
    delta_nets,
    gemma,
    gpt2,
    llama,
    nemotron,
    qwen4,
    routed,
)
from inspan.checkpoint.gguf.architectures.common import Architecture
from inspan.core.errors import Cause, InspanError

ARCHITECTURES: dict[str, Architecture] = {
    **llama.ARCHITECTURES,
    **delta_nets.ARCHITECTURES,
    **qwen4.ARCHITECTURES,
    **gemma.ARCHITECTURES,
    **routed.ARCHITECTURES,
    **nemotron.ARCHITECTURES,
    **gpt2.ARCHITECTURES,
}
_DRAFTER = "This file is a drafter. The model's own file runs without it."
_NO_MODELS = {
    "clip": "This file is a vision tower. Give the model's own file.",
    "gemma4-assistant": "This file is a drafter. Give the model's own file, and --spec-model.",
    **dict.fromkeys(["dflash", "eagle3"], _DRAFTER),
}


def architecture_name(metadata: Config) -> str:
    name: str = metadata.get("general.architecture", str)
    if name not in ARCHITECTURES:
        usual = (
            f"Use a GGUF file of: {', '.join(ARCHITECTURES)}. Or see with `inspan doctor MODEL` "
            "whether this model's safetensors run."
        )
        seen = f"Inspan does not run the GGUF architecture {name[:80]!r}."
        raise InspanError(Cause.MODEL_UNSUPPORTED, seen, _NO_MODELS.get(name, usual))
    return name
