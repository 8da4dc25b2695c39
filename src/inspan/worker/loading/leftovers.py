"""Stored tensors that the config has no use for."""

import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from inspan.checkpoint.files import damaged

# What exporters save needlessly, scales for what stays in 16 bits, and a head that only drafts.
_NEEDLESS = re.compile(
    r".*(inv_freq|(cos|sin)_cached|_zero_point|_extra_state|\.(attn|attention)\.(masked_)?bias"
    r"|\.(q|k|v|kv|prob|input|activation|output|weight|input_global)_scale|\.weight_shape|g_idx"
    r"|\.qscale_(act|weight))|mtp\..*"
)
_LAYER = re.compile(r"(?!vision\.).*?\.\d+\.")
_EXPERT = re.compile(r"(?<=\.experts\.)\d+")


def is_needless(name: str) -> bool:
    return bool(_NEEDLESS.fullmatch(name))


def as_first_expert(name: str) -> str:
    return _EXPERT.sub("0", name)


def refuse_lost_tensors(path: Path, unused: Iterable[str], used: Collection[str]) -> None:
    """A tensor beside used ones, or in their layer, is a part of the model that would be lost.

    Another rank may hold an expert that this one does not.
    """
    alike = {as_first_expert(name) for name in used}
    places = {place for name in alike for place in _places(name)}
    for name in unused:
        plain = as_first_expert(name)
        if plain not in alike and not places.isdisjoint(_places(plain)):
            fix = "Use the config.json that came with these weights, or take the tensor out."
            raise damaged(path, f"has the tensor {name}, which its config has no place for", fix)


def tell_of_unused(unused: Collection[str], notify: Callable[[str], None]) -> None:
    if unused:
        notify(f"The config leaves {len(unused)} stored tensors unused, such as {min(unused)}.")


def _places(name: str) -> list[str]:
    module, layer = name.rpartition(".")[0], _LAYER.match(name)
    return [module, layer[0]] if layer else [module]
