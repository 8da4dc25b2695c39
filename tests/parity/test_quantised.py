"""Quantised checkpoints through the whole engine, against transformers on their unpacked values.

benchmarks/quantised.py does the same for SmolLM2 in every format.
"""

from types import SimpleNamespace

import pytest
import torch
import transformers

from inspan import LLM
from tests.loading.writers import FORMATS, fp8, mixed, modelopt_mixed, quantise
from tests.parity.llama_like import COMMON, run_traffic
from tests.parity.support import (
    DEVICE,
    TOLERANCES,
    TOP,
    add_noise,
    assert_matches,
    assert_matches_in,
    in_dtype,
    needs_gpu,
    on_the_cpu,
    scored,
    worker,
)

SIZES = COMMON | {"hidden_size": 256, "num_hidden_layers": 2, "num_key_value_heads": 2}
ACTIVE = 2 if DEVICE == "cpu" else 4  # all of them, where 16-bit rounding would break near ties
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(
        intermediate_size=640, num_attention_heads=4, **SIZES
    ),
    # Biases, and ranks whose heads end inside a unit of columns.
    "qwen2": lambda: transformers.Qwen2Config(
        intermediate_size=384, num_attention_heads=6, head_dim=48, **SIZES
    ),
    "qwen3_moe": lambda: transformers.Qwen3MoeConfig(
        moe_intermediate_size=384,
        num_experts=4,
        num_experts_per_tok=ACTIVE,
        num_attention_heads=4,
        **SIZES,
    ),
    # A rank's rows of the fused projection start inside a block of scales.
    "qwen3_next": lambda: transformers.Qwen3NextConfig(
        layer_types=["linear_attention", "full_attention"],
        linear_num_key_heads=3,
        linear_num_value_heads=6,
        linear_key_head_dim=16,
        linear_value_head_dim=32,
        moe_intermediate_size=128,
        shared_expert_intermediate_size=128,
        num_experts=4,
        num_experts_per_tok=ACTIVE,
        num_attention_heads=4,
        head_dim=64,
        **SIZES,
    ),
    "gpt_oss": lambda: transformers.GptOssConfig(
        intermediate_size=288,
        num_local_experts=4,
        num_experts_per_tok=ACTIVE,
        num_attention_heads=4,
        **SIZES,
    ),
}
SCHEMES = FORMATS | {
    "mixed": mixed(
        q_proj="W4A16 act-order",
        k_proj="W4A16 zeros",
        o_proj="W8A16",
        gate_proj="W4A16",
        up_proj="W8A16",
        down_proj="W4A16 act-order",
    ),
    "ModelOpt mixed": modelopt_mixed(SIZES["num_hidden_layers"]),
    "while loading": (None, lambda weight: fp8(weight, (1, 0), "weight_scale")),
}
WORST_WITH_FP8_INPUTS = 0.6  # a card with fp8 products rounds their inputs, by up to 1 part in 16


def prepared(family, scheme, folder):
    """The engine's arguments, and transformers' model."""
    torch.manual_seed(0)
    original = transformers.AutoModelForCausalLM.from_config(CONFIGS[family]())
    add_noise(original)
    original.save_pretrained(folder / "original")
    packed, unpacked = quantise(folder / "original", folder, *SCHEMES[scheme])
    model = transformers.AutoModelForCausalLM.from_pretrained(
        unpacked, dtype=torch.float32, experts_implementation="eager", attn_implementation="eager"
    )
    if scheme == "while loading":
        return {"model": folder / "original", "quantization": "fp8"}, model.to(DEVICE)
    return {"model": packed}, model.to(DEVICE)


def bounds(model, scheme, dtype):
    if dtype == "float32" or not scheme.startswith(("fp8", "while")):
        return {}
    rounded = with_fp8_inputs(in_dtype(model, dtype), 0.05 if scheme == "fp8 tensor" else None)
    return {"rounded": rounded, "worst": WORST_WITH_FP8_INPUTS, "wrong_by": 0.25}


def with_fp8_inputs(model, fixed_scale):
    """transformers' experts are not modules, so it is the function that is wrapped."""
    named = model.named_parameters()
    layers = {weight.untyped_storage().data_ptr() for name, weight in named if "_proj" in name}

    class Rounding(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            is_product = function is torch.nn.functional.linear
            if is_product and args[1].untyped_storage().data_ptr() in layers:
                x = args[0].float()
                scale = fixed_scale or x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
                x = (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
                args = (x.to(args[0].dtype), *args[1:])
            return function(*args, **kwargs or {})

    def forward(*args, plain=model.forward, **options):
        with Rounding():
            return plain(*args, **options)

    model.forward = forward
    return model


@on_the_cpu
@pytest.mark.parametrize(
    "family, scheme, ranks",
    [
        ("llama", "while loading", 1),
        ("qwen2", "mixed", 2),
        ("qwen3_moe", "AWQ", 1),
        ("qwen3_moe", "GPTQ act-order", 2),
        ("qwen3_next", "fp8 block", 2),
        ("qwen3_moe", "ModelOpt mixed", 1),
        ("gpt_oss", "MXFP4", 2),
    ],
)
def test_on_the_cpu(family, scheme, ranks, tmp_path):
    arguments, model = prepared(family, scheme, tmp_path)
    with LLM(**arguments, dtype="float32", tensor_parallel_size=ranks, transport="shm") as llm:
        results = llm.generate([list(range(3, 60)), [7, 8]], [scored(6), scored(3)])
    assert_matches(model, results, TOLERANCES["float32"])


@pytest.mark.skipif(DEVICE != "cpu", reason="it is the C kernels that round a lone row")
def test_one_stream_on_the_cpu_in_16_bits(tmp_path):
    arguments, model = prepared("qwen2", "mixed", tmp_path)
    with LLM(**arguments, dtype="float16") as llm:
        results = llm.generate([list(range(3, 60))], scored(12))
    assert_matches(model, results, TOLERANCES["float16"])


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize(
    "family, scheme, dtype",
    [
        ("llama", "AWQ", "bfloat16"),
        ("llama", "fp8 tensor", "bfloat16"),
        ("llama", "while loading", "bfloat16"),
        ("qwen2", "mixed", "float16"),
        ("qwen2", "fp8 block", "float32"),
        ("qwen3_moe", "fp8 block", "bfloat16"),
        ("qwen3_moe", "GPTQ act-order", "bfloat16"),
        ("llama", "ModelOpt NVFP4", "bfloat16"),
        ("gpt_oss", "MXFP4", "bfloat16"),
    ],
)
def test_on_the_gpu(family, scheme, dtype, tmp_path):
    arguments, model = prepared(family, scheme, tmp_path)
    with LLM(**arguments, dtype=dtype, max_num_seqs=32, num_gpu_blocks_override=2000) as llm:
        assert worker(llm).graphs
        results = run_traffic(llm, rows=24)
    assert_matches_in(dtype, model, results, **bounds(model, scheme, dtype))


@pytest.mark.parametrize("scheme, wrong_by", [("fp8 block", 0.25), ("AWQ", 0.1)])
def test_the_bounds_in_16_bits_catch_a_wrong_scale_in_any_one_matrix(scheme, wrong_by, tmp_path):
    """transformers, rounding as the engine does, stands in for an engine with that fault."""
    _, model = prepared("llama", scheme, tmp_path)
    options = bounds(model, scheme, "bfloat16")
    stand_in = bounds(model, scheme, "bfloat16").get("rounded") or in_dtype(model, "bfloat16")
    assert_matches_in("bfloat16", model, [result_of(stand_in)], **options)
    for name, matrix in stand_in.model.layers[0].named_parameters():
        if matrix.ndim == 2:
            right = matrix.data.clone()
            matrix.data *= 1 + wrong_by
            with pytest.raises(AssertionError, match=r"^Mean error"):
                print(name)
                assert_matches_in("bfloat16", model, [result_of(stand_in)], **options)
            matrix.data.copy_(right)


@torch.no_grad()
def result_of(model):
    first, *tokens = range(100, 165)
    rows = model(torch.tensor([[first, *tokens[:-1]]], device=DEVICE)).logits[0].float()
    logprobs = [
        {id: SimpleNamespace(logprob=row[id].item()) for id in [token, *row.topk(TOP)[1].tolist()]}
        for token, row in zip(tokens, rows.log_softmax(1), strict=True)
    ]
    output = SimpleNamespace(token_ids=tokens, logprobs=logprobs)
    return SimpleNamespace(prompt_token_ids=[first], outputs=[output])
