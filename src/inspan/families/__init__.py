"""One short file per model family: its config as a ModelSpec, and its weights' names."""

from inspan.checkpoint.config import Config
from inspan.core.model.spec import ModelSpec
from inspan.families import (
    bert,
    deepseek_v2,
    deepseek_v3,
    deepseek_v32,
    gemma3,
    gemma4,
    glm4_moe,
    glm4_moe_lite,
    glm_moe_dsa,
    gpt2,
    gpt_oss,
    idefics3,
    kimi_k25,
    llama,
    minimax_m2,
    ministral3,
    mistral,
    mistral3,
    mixtral,
    nemotron_h,
    opt,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    qwen3_next,
    qwen3_vl,
    qwen4,
)
from inspan.families.common import Family, unsupported

FAMILIES: dict[str, Family] = {
    family.model_type: family
    for family in (
        llama.FAMILY,
        qwen2.FAMILY,
        qwen3.FAMILY,
        mistral.FAMILY,
        ministral3.FAMILY,
        mistral3.FAMILY,
        gemma3.FAMILY,
        gemma3.WITH_IMAGES,
        *gemma4.FAMILIES,
        gpt2.FAMILY,
        opt.FAMILY,
        mixtral.FAMILY,
        qwen3_moe.FAMILY,
        qwen3_next.FAMILY,
        qwen3_vl.FAMILY,
        qwen3_vl.WITH_EXPERTS,
        qwen3_5.FAMILY,
        qwen3_5.WITH_IMAGES,
        qwen3_5_moe.FAMILY,
        qwen3_5_moe.WITH_IMAGES,
        *qwen4.FAMILIES,
        gpt_oss.FAMILY,
        glm4_moe.FAMILY,
        minimax_m2.FAMILY,
        deepseek_v2.FAMILY,
        deepseek_v3.FAMILY,
        deepseek_v3.KIMI_K2,
        kimi_k25.FAMILY,
        nemotron_h.FAMILY,
        glm4_moe_lite.FAMILY,
        deepseek_v32.FAMILY,
        glm_moe_dsa.FAMILY,
        idefics3.FAMILY,
        *bert.FAMILIES,
    )
}


def read_spec(config: Config) -> ModelSpec:
    model_type = config.get("model_type", str)
    architectures = config.get("architectures", list[str], [])
    family = FAMILIES.get(model_type)
    # Tools that take a model's tower out often leave the whole model's class.
    whole = FAMILIES.get(model_type.removesuffix("_text"))
    classes = {known.architecture for known in (family, whole) if known}
    if family is None or (architectures and classes.isdisjoint(architectures)):
        name = f"{architectures[0]} (model_type {model_type!r})" if architectures else model_type
        served = dict.fromkeys(known.architecture for known in FAMILIES.values())
        raise unsupported(f"the architecture {name}", f"Use one of: {', '.join(served)}.")
    return family.read_spec(config)
