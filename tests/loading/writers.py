"""Checkpoints in each safetensors format, rounded to nearest, with PyTorch alone.

A writer turns a matrix into its stored tensors and the values that they stand for.
test_formats.py checks those against other people's unpackers.
"""

import json
import re
import shutil
from functools import partial

import torch
from safetensors.torch import load_file, save_file

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
PROJECTION = re.compile(r".*(_proj|\.w[123]|_proj_qkvz|_with_mqa|\.wq_b|\.wk)\.weight")


def words(codes, bits):
    fields = codes.long().unflatten(-1, (-1, 32 // bits))
    return (fields << torch.arange(0, 32, bits)).sum(-1).int().contiguous()


def integers(weight, bits, group, symmetric, act_order=False):
    columns, largest = weight.shape[1], 2**bits - 1
    places = torch.randperm(columns, generator=torch.Generator().manual_seed(columns))
    groups = (places if act_order else torch.arange(columns)) // (group if group > 0 else columns)
    members = [weight[:, groups == index] for index in range(groups.max() + 1)]
    low = torch.stack([member.amin(1) for member in members], 1).clamp(max=0)
    high = torch.stack([member.amax(1) for member in members], 1).clamp(min=0)
    scales = ((2 * high.maximum(-low) if symmetric else high - low) / largest).half()
    zeros = (-low / scales).round().clamp(0, largest)
    if symmetric:
        zeros.fill_(2 ** (bits - 1))
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, largest)
    return codes, scales, zeros, groups.int(), (codes - zeros[:, groups]) * scales[:, groups]


def awq(weight, group):
    codes, scales, zeros, _, values = integers(weight, 4, group, symmetric=False)

    def packed(plane):
        return words(plane.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    return {"qweight": packed(codes), "qzeros": packed(zeros), "scales": scales.T}, values


def gptq(weight, bits, group, symmetric, act_order, version):
    codes, scales, zeros, groups, values = integers(weight, bits, group, symmetric, act_order)
    zeros = words(zeros.T - (version == "gptq") * 1, bits)
    stored = {"qweight": words(codes, bits).T, "qzeros": zeros, "scales": scales.T}
    return stored | {"g_idx": groups}, values


def packed_integers(weight, bits, group, symmetric, act_order):
    codes, scales, zeros, groups, values = integers(weight, bits, group, symmetric, act_order)
    stored = {"weight_packed": words(codes, bits), "weight_scale": scales}
    stored["weight_shape"] = torch.tensor(weight.shape)
    if not symmetric:
        stored["weight_zero_point"] = words(zeros.T, bits).T
    return stored | ({"weight_g_idx": groups} if act_order else {}), values


def fp8(weight, tile, scale_name, input_name=None):
    """A 0 in `tile` is the whole of that side."""
    (rows, columns), (high, wide) = weight.shape, tile
    size = (high or rows, wide or columns)
    scales = torch.max_pool2d(weight.abs()[None], size, ceil_mode=True)[0] / 448
    spread = scales.repeat_interleave(size[0], 0).repeat_interleave(size[1], 1)[:rows, :columns]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    stored = {"weight": codes, scale_name: scales if any(tile) else scales.reshape(())}
    return stored | ({input_name: torch.tensor(0.05)} if input_name else {}), codes.float() * spread


def mxfp4(weight):
    blocks = weight.unflatten(-1, (-1, 32))
    exponents = (blocks.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    sizes = torch.bucketize(blocks.abs() / exponents.exp2(), (FP4[1:] + FP4[:-1]) / 2)
    codes = (sizes + 8 * (blocks < 0)).byte()
    stored = {"weight_blocks": codes[..., ::2] | codes[..., 1::2] << 4}
    stored["weight_scales"] = (exponents[..., 0] + 127).byte()
    return stored, (FP4[sizes] * blocks.sign() * exponents.exp2()).flatten(-2)


def flat_mxfp4(weight, name):
    stored, values = mxfp4(weight)
    planes = {name: stored["weight_blocks"].flatten(1), "weight_scale": stored["weight_scales"]}
    return planes, values


def nvfp4(weight, divides):
    """The global scale of compressed-tensors `divides`. ModelOpt's multiplies."""
    groups = weight.unflatten(-1, (-1, 16))
    divisor = 6 * 448 / weight.abs().max()
    whole = (1 / divisor.double()).float()
    steps = (groups.abs().amax(-1, keepdim=True) / 6 / whole).to(torch.float8_e4m3fn)
    scales = steps.float() * whole
    sizes = torch.bucketize(groups.abs() / scales, (FP4[1:] + FP4[:-1]) / 2)
    codes = (sizes + 8 * (groups < 0)).byte().flatten(1)
    pairs = codes[:, ::2] | codes[:, 1::2] << 4
    if divides:
        stored = {"weight_packed": pairs, "weight_global_scale": divisor[None]}
    else:
        stored = {"weight": pairs, "weight_scale_2": whole}
    stored["input_global_scale" if divides else "input_scale"] = torch.ones(1)
    values = (FP4[sizes] * groups.sign() * scales).flatten(1)
    return stored | {"weight_scale": steps[..., 0]}, values


def int8(weight):
    codes, scales, _, _, values = integers(weight, 8, -1, symmetric=True)
    return {"weight": (codes - 128).to(torch.int8), "weight_scale": scales}, values


def compressed_fp4_config(kind, strategy, group):
    weights = {"type": "float", "num_bits": 4, "strategy": strategy, "group_size": group}
    return compressed_config(f"{kind}-pack-quantized", weights)


def quark_config(weight, inputs=None):
    layers = {"weight": weight, "input_tensors": inputs}
    return {"quant_method": "quark", "global_quant_config": layers, "exclude": ["lm_head"]}


def auto_round_config(packing, **changes):
    config = {"quant_method": "auto-round", "bits": 4, "group_size": 64, "sym": True}
    return config | {"packing_format": packing} | changes


def awq_format(group):
    config = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm"}
    return config | {"zero_point": True}, partial(awq, group=group)


def gptq_format(bits, group, symmetric=True, act_order=False, version="gptq"):
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": symmetric}
    config |= {"desc_act": act_order, "checkpoint_format": version}
    return config, lambda weight: gptq(weight, bits, group, symmetric, act_order, version)


def compressed_config(layout, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    config = {"quant_method": "compressed-tensors", "format": layout, "ignore": ["lm_head"]}
    return config | {"config_groups": {"group_0": group}}


def packed_format(bits, group, symmetric=True, act_order=False):
    weights = {"type": "int", "num_bits": bits, "symmetric": symmetric}
    weights |= {"strategy": "group", "group_size": group} if group > 0 else {"strategy": "channel"}
    config = compressed_config("pack-quantized", weights | {"actorder": act_order and "group"})
    return config, lambda weight: packed_integers(weight, bits, group, symmetric, act_order)


def compressed_fp8_format(strategy, tile, input_name=None):
    weights = {"type": "float", "num_bits": 8, "strategy": strategy}
    weights |= {"block_structure": list(tile)} if strategy == "block" else {}
    inputs = {"type": "float", "num_bits": 8, "dynamic": input_name is None}
    config = compressed_config("float-quantized", weights, inputs)
    return config, partial(fp8, tile=tile, scale_name="weight_scale", input_name=input_name)


def fp8_format(tile, scale_name, input_name=None):
    config = {"quant_method": "fp8", "activation_scheme": "static" if input_name else "dynamic"}
    config["weight_block_size"] = list(tile) if all(tile) else None
    return config, partial(fp8, tile=tile, scale_name=scale_name, input_name=input_name)


QUARK_FP8 = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}
QUARK_FP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
# Each name's quantization_config and writer.
FORMATS = {
    "fp8 tensor": fp8_format((0, 0), "weight_scale", "input_scale"),
    "fp8 block": fp8_format((128, 128), "weight_scale_inv"),
    "fp8 Devstral": fp8_format((0, 0), "weight_scale_inv", "activation_scale"),
    "compressed fp8 tensor": compressed_fp8_format("tensor", (0, 0), "input_scale"),
    "compressed fp8 channel": compressed_fp8_format("channel", (1, 0)),
    "compressed fp8 block": compressed_fp8_format("block", (128, 128)),
    "AWQ": awq_format(64),
    "AWQ 96": awq_format(96),
    "GPTQ": gptq_format(4, 128),
    "GPTQ act-order": gptq_format(4, 64, symmetric=False, act_order=True),
    "GPTQ v2": gptq_format(4, 32, symmetric=False, version="gptq_v2"),
    "GPTQ 8": gptq_format(8, -1, symmetric=False),
    "W4A16": packed_format(4, 64),
    "W4A16 zeros": packed_format(4, 64, symmetric=False),
    "W4A16 act-order": packed_format(4, 64, act_order=True),
    "W8A16": packed_format(8, -1),
    "MXFP4": ({"quant_method": "mxfp4"}, mxfp4),
    "compressed int8": (
        compressed_config("int-quantized", {"num_bits": 8, "strategy": "channel"}, {"num_bits": 8}),
        int8,
    ),
    "compressed MXFP4": (
        compressed_fp4_config("mxfp4", "group", 32),
        partial(flat_mxfp4, name="weight_packed"),
    ),
    "compressed NVFP4": (
        compressed_fp4_config("nvfp4", "tensor_group", 16),
        partial(nvfp4, divides=True),
    ),
    "ModelOpt NVFP4": (
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        partial(nvfp4, divides=False),
    ),
    "Quark fp8": (
        quark_config(QUARK_FP8, QUARK_FP8),
        partial(fp8, tile=(0, 0), scale_name="weight_scale", input_name="input_scale"),
    ),
    "Quark MXFP4": (quark_config(QUARK_FP4), partial(flat_mxfp4, name="weight")),
    "AutoRound": (auto_round_config("auto_round:auto_gptq"), gptq_format(4, 64)[1]),
}


def mixed(**formats_by_module):
    """Several of compressed-tensors' formats in one checkpoint. Other modules stay as they are."""
    groups, writers = {}, {}
    for module, name in formats_by_module.items():
        config, writers[module] = FORMATS[name]
        own = {"targets": [f"re:.*{module}$"], "format": config["format"]}
        groups[module] = config["config_groups"]["group_0"] | own
    config = {"quant_method": "compressed-tensors", "format": "mixed-precision"}
    return config | {"config_groups": groups}, writers


def modelopt_mixed(layers):
    """Attention in fp8 and the rest in NVFP4, listed by module as ModelOpt lists them."""
    fp8_parts = [f"self_attn.{part}_proj" for part in "qkvo"]
    algorithms = dict.fromkeys(fp8_parts, "FP8") | {"mlp.experts": "W4A16_NVFP4"}
    listed = {
        f"model.layers.{layer}.{part}": {"quant_algo": algorithm}
        for layer in range(layers)
        for part, algorithm in algorithms.items()
    }
    writers = {part.removeprefix("self_attn."): FORMATS["fp8 tensor"][1] for part in fp8_parts}
    writers |= dict.fromkeys(("gate_proj", "up_proj", "down_proj"), FORMATS["ModelOpt NVFP4"][1])
    config = {"producer": {"name": "modelopt"}, "quant_algo": "MIXED_PRECISION"}
    return config | {"quantized_layers": listed}, writers


def save(folder, tensors):
    own = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(own, folder / "model.safetensors", {"format": "pt"})


def quantise(original, folder, config, writer):
    """Writes `folder`/packed and `folder`/unpacked. `writer` may be one for each module."""
    packed, unpacked = folder / "packed", folder / "unpacked"
    for copy in (packed, unpacked):
        shutil.copytree(original, copy, ignore=shutil.ignore_patterns("model.*"))
    stored, values = {}, load_file(original / "model.safetensors")
    for name, tensor in values.items():
        module = name.removesuffix(".weight")
        write = writer.get(module.rpartition(".")[2]) if isinstance(writer, dict) else writer
        if write is mxfp4 and name.endswith("_proj"):  # gpt-oss's experts: [experts, in, out]
            own, rounded = write(tensor.float().mT.contiguous())
            values[name] = rounded.mT
            stored |= {name + key.removeprefix("weight"): plane for key, plane in own.items()}
        elif write not in (None, mxfp4) and PROJECTION.fullmatch(name):
            own, values[name] = write(tensor.float())
            stored |= {f"{module}.{key}": plane for key, plane in own.items()}
        else:
            stored[name] = tensor
    save(packed, stored)
    save(unpacked, values)
    model_config = json.loads((original / "config.json").read_text())
    (packed / "config.json").write_text(json.dumps(model_config | {"quantization_config": config}))
    return packed, unpacked
