"""GGUF files of noise under llama.cpp's own names, for which only llama.cpp knows the answers."""

import contextlib
import subprocess

import gguf
import httpx
import numpy as np

from tests.checkpoint.gguf_files import VOCAB, add_byte_vocabulary, finish
from tests.serving import free_port, wait_until

KINDS = gguf.GGUFValueType
HIDDEN, EXPERTS = 256, 4
KEY_HEADS, VALUE_HEADS, DELTA_HEAD = 2, 6, 128
VALUES = VALUE_HEADS * DELTA_HEAD
CHANNELS = 2 * KEY_HEADS * DELTA_HEAD + VALUES
COMMON = {
    "block_count": 2,
    "context_length": 131072,
    "embedding_length": HIDDEN,
    "feed_forward_length": HIDDEN,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.key_length": 64,
    "attention.value_length": 64,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "rope.freq_base": 150000.0,
}
SPARSE = {"expert_count": EXPERTS, "expert_used_count": 2, "expert_feed_forward_length": HIDDEN}
HYBRID = {
    "block_count": 3,
    "nextn_predict_layers": 1,
    "full_attention_interval": 2,
    "rope.dimension_count": 16,
    "rope.dimension_sections": [3, 3, 2, 0],
    "ssm.conv_kernel": 4,
    "ssm.state_size": DELTA_HEAD,
    "ssm.group_count": KEY_HEADS,
    "ssm.time_step_rank": VALUE_HEADS,
    "ssm.inner_size": VALUES,
}
SIGMOIDS = SPARSE | {
    "leading_dense_block_count": 1,
    "rope.dimension_count": 32,
    "expert_shared_count": 1,
    "expert_gating_func": 2,
    "expert_weights_scale": 2.5,
    "expert_weights_norm": True,
}
WITH_A_HEAD = {"block_count": 3, "nextn_predict_layers": 1}
LATENT, PLAIN, VALUE = 96, 64, 128
LATENT_KEYS = SIGMOIDS | {
    "attention.head_count_kv": 1,
    "attention.q_lora_rank": HIDDEN,
    "attention.kv_lora_rank": LATENT,
    "attention.key_length": LATENT + 32,
    "attention.value_length": LATENT,
    "attention.key_length_mla": PLAIN + 32,
    "attention.value_length_mla": VALUE,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "expert_group_count": 2,
    "expert_group_used_count": 1,
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 40.0,
    "rope.scaling.original_context_length": 4096,
    "rope.scaling.yarn_log_multiplier": 0.0707,
}
METADATA = {
    "gpt2": {
        "context_length": 256,
        "attention.head_count_kv": 4,
        "attention.layer_norm_epsilon": 1e-5,
    },
    "glm4moe": SIGMOIDS | WITH_A_HEAD,
    "deepseek2": LATENT_KEYS,
    "glm-dsa": LATENT_KEYS
    | {"attention.indexer.head_count": 2, "attention.indexer.key_length": 64}
    | {"attention.indexer.top_k": 128, "attention.indexer.types": [True, False]}
    | {"rope.scaling.type": "none", "rope.scaling.factor": 1.0},
    "minimax-m2": SPARSE | {"rope.dimension_count": 32, "expert_gating_func": 2},
    "qwen3vlmoe": SPARSE | {"rope.dimension_sections": [11, 11, 10, 0], "n_deepstack_layers": 0},
    "gemma4": SPARSE
    | {  # all that any of its sizes has
        "block_count": 4,
        "feed_forward_length": [HIDDEN] * 2 + [2 * HIDDEN] * 2,
        "attention.head_count_kv": [2, 1] * 2,
        "attention.sliding_window": 16,
        "attention.sliding_window_pattern": [True, False] * 2,
        "attention.shared_kv_layers": 2,
        **dict.fromkeys(["attention.key_length", "attention.value_length"], 128),
        **dict.fromkeys(["attention.key_length_swa", "attention.value_length_swa"], 64),
        "rope.dimension_count": 128,
        "rope.dimension_count_swa": 64,
        "rope.freq_base_swa": 1000.0,
        "embedding_length_per_layer_input": 64,
        "final_logit_softcapping": 3.0,
    },
    "nemotron_h_moe": SIGMOIDS
    | {key: value for key, value in HYBRID.items() if key.startswith("ssm.")}
    | {
        "block_count": 3,
        "feed_forward_length": [0, 0, HIDDEN],
        "attention.head_count_kv": [0, 2, 0],
        "attention.layer_norm_epsilon": 1e-5,
        "expert_shared_feed_forward_length": HIDDEN,
        "moe_latent_size": HIDDEN,
    },
    "qwen35": HYBRID,
    "qwen35moe": HYBRID | SPARSE | {"expert_shared_feed_forward_length": HIDDEN},
    "qwen4exp": HYBRID
    | SPARSE
    | {
        "expert_shared_feed_forward_length": HIDDEN,
        "hyper_connection.count": 2,
        "hyper_connection.low_rank": 32,
        "attention.indexer.head_count": 2,
        "attention.indexer.key_length": 64,
        "attention.indexer.top_k": 16,
        "attention.compress_ratios": [0, 4, 4],
        "ple.layers": [0],
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": 1,
        "ple.conv_kernel": 4,
        "ple.eos_token_id": 7,
        "ple.layer_multipliers": (2**44 + 1, 3, 5),
        "ple.head_offsets": (0, 11),
        "ple.head_vocab_sizes": (11, 13),
    },
    "qwen3next": HYBRID
    | SPARSE
    | {"expert_shared_feed_forward_length": HIDDEN, "block_count": 2, "nextn_predict_layers": 0},
    "gpt-oss": SPARSE
    | {
        "attention.sliding_window": 16,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 32.0,
        "rope.scaling.original_context_length": 4096,
    },
}
METADATA["gemma4-assistant"] = {
    **{key: value for key, value in METADATA["gemma4"].items() if key.startswith(("att", "rope"))},
    "nextn_predict_layers": 2,
    "embedding_length_out": HIDDEN,
    "attention.head_count_kv": [2, 1],
    "attention.sliding_window_pattern": [True, False],
}
SQUARE, PRODUCTS = (HIDDEN, HIDDEN), ("gate", "up", "down")
NORMS = {"attn_norm.weight": (HIDDEN,), "post_attention_norm.weight": (HIDDEN,)}
DELTA_NET = {
    "attn_qkv.weight": (CHANNELS, HIDDEN),
    "attn_gate.weight": (VALUES, HIDDEN),
    "ssm_conv1d.weight": (CHANNELS, 4),
    "ssm_beta.weight": (VALUE_HEADS, HIDDEN),
    "ssm_alpha.weight": (VALUE_HEADS, HIDDEN),
    "ssm_a": (VALUE_HEADS,),
    "ssm_dt.bias": (VALUE_HEADS,),
    "ssm_norm.weight": (DELTA_HEAD,),
    "ssm_out.weight": (HIDDEN, VALUES),
}
ATTENTION = {
    "attn_q.weight": SQUARE,
    "attn_k.weight": (128, HIDDEN),
    "attn_v.weight": (128, HIDDEN),
    "attn_output.weight": SQUARE,
}
GATED_ATTENTION = ATTENTION | {
    "attn_q.weight": (2 * HIDDEN, HIDDEN),
    "attn_q_norm.weight": (64,),
    "attn_k_norm.weight": (64,),
}
DRAFTING = {
    "nextn.eh_proj.weight": (HIDDEN, 2 * HIDDEN),
    "nextn.enorm.weight": (HIDDEN,),
    "nextn.hnorm.weight": (HIDDEN,),
    "nextn.shared_head_norm.weight": (HIDDEN,),
}
ROUTED = {"ffn_gate_inp.weight": (EXPERTS, HIDDEN)}
ROUTED |= {f"ffn_{product}_exps.weight": (EXPERTS, *SQUARE) for product in PRODUCTS}
SHARED = {"ffn_gate_inp_shexp.weight": (1, HIDDEN)}
SHARED |= {f"ffn_{product}_shexp.weight": SQUARE for product in PRODUCTS}
DENSE = {f"ffn_{product}.weight": SQUARE for product in PRODUCTS}
BIASED = ROUTED | {"exp_probs_b.bias": (EXPERTS,)}
BIASED_AND_SHARED = BIASED | {name: shape for name, shape in SHARED.items() if "inp" not in name}
PLAIN_NORMS = {"attn_norm.weight": (HIDDEN,), "ffn_norm.weight": (HIDDEN,)}
LATENT_ATTENTION = PLAIN_NORMS | {
    "attn_q_a.weight": SQUARE,
    "attn_q_a_norm.weight": (HIDDEN,),
    "attn_q_b.weight": (4 * (PLAIN + 32), HIDDEN),
    "attn_kv_a_mqa.weight": (LATENT + 32, HIDDEN),
    "attn_kv_a_norm.weight": (LATENT,),
    "attn_k_b.weight": (4, LATENT, PLAIN),
    "attn_v_b.weight": (4, VALUE, LATENT),
    "attn_output.weight": (HIDDEN, 4 * VALUE),
}
INDEXER = {
    **dict.fromkeys(["indexer.k_norm.weight", "indexer.k_norm.bias"], (64,)),
    "indexer.proj.weight": (2, HIDDEN),
    "indexer.attn_k.weight": (64, HIDDEN),
    "indexer.attn_q_b.weight": (128, HIDDEN),
}
MAMBA = {
    "ssm_in.weight": (VALUES + CHANNELS + VALUE_HEADS, HIDDEN),
    "ssm_conv1d.weight": (CHANNELS, 4),
    "ssm_conv1d.bias": (CHANNELS,),
    "ssm_dt.bias": (VALUE_HEADS,),
    **dict.fromkeys(["ssm_a", "ssm_d"], (VALUE_HEADS, 1)),
    "ssm_norm.weight": (KEY_HEADS, VALUES // KEY_HEADS),
    "ssm_out.weight": (HIDDEN, VALUES),
}
LAST_NORM = {"output_norm.weight": (HIDDEN,)}
NGRAMS = {
    "per_layer_token_embd.weight": (24, 64),
    "blk.0.ple_key.weight": (2 * HIDDEN, 128),
    "blk.0.ple_value.weight": (HIDDEN, 128),
    "blk.0.ple_conv1d.weight": (2 * HIDDEN, 4),
    **{f"blk.0.ple_norm_{part}.weight": (2 * HIDDEN,) for part in ("key", "query", "conv")},
}
LAYER_INPUTS = {
    "per_layer_token_embd.weight": (VOCAB, 4 * 64),
    "per_layer_model_proj.weight": (4 * 64, HIDDEN),
    "per_layer_proj_norm.weight": (64,),
    "rope_freqs.weight": (64,),
}
# What newer converters join, and along which dimension.
FUSED = {
    "attn_qkv_gate": (["attn_qkv", "attn_gate"], 0),
    "ssm_beta_alpha": (["ssm_beta", "ssm_alpha"], 0),
    "attn_qkv": (["attn_q", "attn_k", "attn_v"], 0),
    "ffn_gate_up_exps": (["ffn_gate_exps", "ffn_up_exps"], 1),
}


def write_noise(architecture, path, fused=False, only_head=False, name="Noise", rounded=()):
    """`only_head` writes the MTP head of an architecture whose usual file here has none."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_name(name)
    layers = _layers(architecture)
    head_keys = WITH_A_HEAD | {"block_count": len(layers) + 1} if only_head else {}
    for key, value in (COMMON | METADATA[architecture] | head_keys).items():
        add = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
        add[bool] = writer.add_bool
        add[tuple] = lambda key, longs: writer.add_key_value(key, longs, KINDS.ARRAY, KINDS.UINT64)
        add.get(type(value), writer.add_array)(f"{architecture}.{key}", value)
    add_byte_vocabulary(writer)
    shapes = dict.fromkeys(["token_embd.weight", "output.weight"], (VOCAB, HIDDEN))
    shapes |= {"gemma4": LAST_NORM | LAYER_INPUTS, "qwen4exp": NGRAMS | _mix("output_hc")}.get(
        architecture, LAST_NORM
    )
    if architecture == "gpt2":
        shapes |= {"position_embd.weight": (256, HIDDEN), "output_norm.bias": (HIDDEN,)}
    if architecture == "gemma4-assistant":
        shapes |= {"nextn.pre_projection.weight": (HIDDEN, 2 * HIDDEN), "rope_freqs.weight": (64,)}
        shapes |= {"nextn.post_projection.weight": SQUARE}
    if only_head:
        attention = NORMS | ATTENTION if architecture == "nemotron_h_moe" else {}
        layers = [{}] * len(layers) + [attention | layers[-1] | DRAFTING]
    for index, layer in enumerate(layers):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    random = np.random.default_rng(0)
    tensors = {name: _noise(random, name, shape) for name, shape in shapes.items()}
    for index in range(len(layers) * fused):
        for whole, (parts, dimension) in FUSED.items():
            for kind in ("weight", "bias"):
                names = [f"blk.{index}.{part}.{kind}" for part in parts]
                if names[0] in tensors:
                    joined = np.concatenate([tensors.pop(name) for name in names], dimension)
                    tensors[f"blk.{index}.{whole}.{kind}"] = joined
    for name, values in tensors.items():
        kind = gguf.GGMLQuantizationType["Q8_0" if name.endswith(rounded) else "F32"]
        writer.add_tensor(name, gguf.quantize(values.astype(np.float32), kind), raw_dtype=kind)
    finish(writer)
    return path


@contextlib.contextmanager
def llama_cpp(path):
    """Gives a function from a prompt's tokens to the next one's log-probabilities."""
    url = f"http://127.0.0.1:{free_port()}"
    flags = f"--port {url.rpartition(':')[2]} -c 256 -t 1 -np 1 -ctk f32 -ctv f32 -fa off"

    def is_up():
        assert server.poll() is None
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{url}/health").is_success

    def scores(tokens):
        body = {"prompt": tokens, "n_predict": 1, "n_probs": 50, "cache_prompt": False}
        body["grammar"] = 'root ::= "a"'  # or it fails on a byte that is not text
        reply = httpx.post(f"{url}/completion", json=body, timeout=60).raise_for_status().json()
        return {t["id"]: t["logprob"] for t in reply["completion_probabilities"][0]["top_logprobs"]}

    with subprocess.Popen(["llama-server", "-m", path, *flags.split()]) as server:
        try:
            wait_until(is_up, "llama-server")
            yield scores
        finally:
            server.kill()


def _layers(architecture):
    if architecture == "gpt-oss":
        return [NORMS | _with_biases(ATTENTION | ROUTED) | {"attn_sinks.weight": (4,)}] * 2
    if architecture == "gpt2":
        matrices = {f"{part}.weight": SQUARE for part in ("attn_output", "ffn_up", "ffn_down")}
        return [_with_biases(PLAIN_NORMS | matrices | {"attn_qkv.weight": (768, HIDDEN)})] * 2
    if architecture in ("deepseek2", "glm-dsa"):
        mixer = LATENT_ATTENTION | (INDEXER if architecture == "glm-dsa" else {})
        return [mixer | DENSE, mixer | BIASED_AND_SHARED]
    if architecture == "minimax-m2":
        joint = {"attn_q_norm.weight": (HIDDEN,), "attn_k_norm.weight": (128,)}
        return [PLAIN_NORMS | ATTENTION | joint | BIASED] * 2
    if architecture == "qwen3vlmoe":
        return [PLAIN_NORMS | GATED_ATTENTION | ATTENTION | ROUTED] * 2
    if architecture == "gemma4":
        return [_gemma4_layer(size, widths * HIDDEN) for widths in (1, 2) for size in (64, 128)]
    if architecture == "gemma4-assistant":
        own = ("attn_norm", "attn_q", "attn_o", "post_att", "post_ffw_norm.", "ffn_norm", "layer_")
        layers = (_gemma4_layer(size, HIDDEN).items() for size in (64, 128))
        return [DENSE | {name: s for name, s in one if name.startswith(own)} for one in layers]
    if architecture == "qwen4exp":
        rest = (
            ROUTED | SHARED | _mix("hc_attn", "down_inject", 34) | _mix("hc_ffn", "down_inject", 34)
        )
        indexed = rest | GATED_ATTENTION | {f"indexer.{part}_norm.weight": (64,) for part in "qk"}
        indexed |= {"indexer.q_proj.weight": (128, HIDDEN), "indexer.k_proj.weight": (64, HIDDEN)}
        head = DRAFTING | _mix("nextn.hc_head") | {"nextn.hnorm.weight": (2 * HIDDEN,)}
        del head["nextn.shared_head_norm.weight"]
        return [rest | DELTA_NET, indexed, indexed | head]
    if architecture == "nemotron_h_moe":
        sparse = {name: shape for name, shape in BIASED_AND_SHARED.items() if "gate_e" not in name}
        del sparse["ffn_gate_shexp.weight"]
        sparse |= dict.fromkeys(["ffn_latent_down.weight", "ffn_latent_up.weight"], SQUARE)
        return [{"attn_norm.weight": (HIDDEN,)} | block for block in (MAMBA, ATTENTION, sparse)]
    if architecture == "glm4moe":
        biases = {f"attn_{part}.bias": ATTENTION[f"attn_{part}.weight"][:1] for part in "qkv"}
        mixer = NORMS | GATED_ATTENTION | ATTENTION | biases
        sparse = mixer | BIASED_AND_SHARED
        return [mixer | DENSE, sparse, sparse | DRAFTING]
    rest = NORMS | (DENSE if architecture == "qwen35" else ROUTED | SHARED)
    if architecture == "qwen3next":
        gates = ("ssm_beta.weight", "ssm_alpha.weight")
        delta_net = {name: shape for name, shape in DELTA_NET.items() if name not in gates}
        delta_net["ssm_ba.weight"] = (2 * VALUE_HEADS, HIDDEN)
        return [rest | delta_net, rest | GATED_ATTENTION]
    return [rest | DELTA_NET, rest | GATED_ATTENTION, rest | GATED_ATTENTION | DRAFTING]


def _with_biases(shapes):
    return shapes | {
        name.replace("weight", "bias"): own[:-1] or own for name, own in shapes.items()
    }


def _mix(name, down="down", rows=32):
    shapes = {"norm": (2 * HIDDEN,), down: (rows, 2 * HIDDEN), "up": (2 * HIDDEN, 32)}
    return {f"{name}_{part}.weight": shape for part, shape in shapes.items()}


def _gemma4_layer(head_size, width):
    norms = ["post_ffw_norm", "post_ffw_norm_1", "post_ffw_norm_2", "pre_ffw_norm_2", "post_norm"]
    shapes = {
        **dict.fromkeys(norms, (HIDDEN,)),
        **dict.fromkeys(["attn_q_norm", "attn_k_norm"], (head_size,)),
        **dict.fromkeys(["attn_k", "attn_v"] if head_size == 64 else ["attn_k"], (128, HIDDEN)),
        **dict.fromkeys(["ffn_gate", "ffn_up"], (width, HIDDEN)),
        "attn_q": (4 * head_size, HIDDEN),
        "attn_output": (HIDDEN, 4 * head_size),
        "ffn_down": (HIDDEN, width),
        "inp_gate": (64, HIDDEN),
        "proj": (HIDDEN, 64),
        "layer_output_scale": (1,),
    }
    scales = {"ffn_gate_inp.scale": (HIDDEN,), "ffn_down_exps.scale": (EXPERTS,)}
    own = {f"{name}.weight": shape for name, shape in shapes.items()}
    return NORMS | PLAIN_NORMS | ROUTED | scales | own


def _noise(random, name, shape):
    if name.endswith("ssm_a"):
        return -np.exp(np.linspace(-6, 0, shape[0])).reshape(shape)
    if name == "rope_freqs.weight":
        return np.where(np.arange(shape[0]) < shape[0] // 4, 1, 1e30)
    is_matrix = len(shape) > 1 and name.endswith("weight")
    is_gain = "norm" in name or "scale" in name
    return random.normal(is_gain, shape[-1] ** -0.5 if is_matrix else 0.2, shape)
