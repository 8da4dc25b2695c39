"""GPT-2."""

from inspan.checkpoint.gguf.architectures.common import Architecture, Keys, Values
from inspan.checkpoint.tensors import Tensors

_NAMES = {
    "attn_norm": "ln_1",
    **{f"attn_{part}": f"attn.c_attn[{index}]" for index, part in enumerate("qkv")},
    "attn_output": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}
_OUTER_NAMES = {"token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f"}


def _config(keys: Keys, common: Values) -> Values:
    return {"n_inner": common["intermediate_size"], "layer_norm_epsilon": common["rms_norm_eps"]}


def _rearranged(tensors: Tensors, keys: Keys) -> Tensors:
    """transformers has a row for each input, which the family turns back."""
    return {
        name.replace("model.layers.", "h."): tensor.transposed() if ".c_" in name else tensor
        for name, tensor in tensors.items()
    }


ARCHITECTURES = {
    "gpt2": Architecture("gpt2", _NAMES, _config, outer_names=_OUTER_NAMES, rearranged=_rearranged)
}
