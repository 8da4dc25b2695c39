"""Causes in the model's files, its shape and its size."""

from inspan.core.errors import Cause
from inspan.diagnosis.catalogue.entry import Basis, Entry, Program

_LESS_FOR_STEPS = (
    "Lower --max-num-seqs or --max-num-batched-tokens, or raise --tensor-parallel-size. If the "
    "cache was already made, lower --gpu-memory-utilization."
)
_MORE_FOR_CACHE = (
    "Lower --max-model-len, or raise --gpu-memory-utilization. With --kv-cache-dtype fp8 it holds "
    "twice the tokens."
)
_NO_FP8 = "In place of FP8, use a checkpoint and a cache format that the card has."

ENTRIES = (
    Entry(
        Cause.MODEL_NOT_FOUND,
        "The name is neither a folder with a model nor a repository that you may read. A path "
        "that is not mounted gets taken for a hub name, and a gated model needs a token.",
        "Check the name. Put the folder at the same path on every node and in every container. "
        "For a gated model, get access to it and set HF_TOKEN on every node.",
        Basis.GENERAL,
    ),
    Entry(
        Cause.HUB_UNREACHABLE,
        "The model hub did not answer: it is down, it limits your rate, or this machine's "
        "network, proxy or certificates keep it out of reach.",
        "Try again later, and check HTTPS_PROXY and HF_ENDPOINT. If the model was downloaded "
        "before, set HF_HUB_OFFLINE=1 or give its folder.",
        Basis.GENERAL,
    ),
    Entry(
        Cause.MODEL_DAMAGED,
        "A file of the model is cut short or malformed, or is a Git LFS pointer in place of the "
        "file.",
        "Download the file again. In a Git clone, run `git lfs pull`.",
        Basis.OWN_CHECK,
    ),
    Entry(
        Cause.MODEL_UNSUPPORTED,
        "This version of the server does not know the model's architecture or weight format.",
        "Upgrade the server, or use another model.",
        Basis.GENERAL,
        for_program={
            Program.INSPAN: "Other decoders run through transformers, if that is installed. "
            "docs/models.md and docs/quantisation.md say what is refused.",
            Program.VLLM: "Upgrade transformers with it.",
            Program.SGLANG: "Upgrade transformers with it.",
        },
    ),
    Entry(
        Cause.DTYPE_UNSUPPORTED,
        "The card has no instructions for the number format. On NVIDIA, bfloat16 needs compute "
        "capability 8.0 and FP8 needs 8.9. On AMD, FP8 needs gfx942, gfx950 or gfx12.",
        "Use `--dtype half` in place of bfloat16.",
        Basis.GENERAL,
        ("vllm-project/vllm/issues/16394",),
        for_program={Program.VLLM: _NO_FP8, Program.SGLANG: _NO_FP8},
    ),
    Entry(
        Cause.HEADS_NOT_DIVISIBLE,
        "Tensor parallelism splits attention heads and quantisation blocks between the ranks, "
        "and this model cannot be split that many ways.",
        "Choose a tensor parallel size that divides the model's heads and blocks, and use "
        "pipeline parallelism for the other GPUs.",
        Basis.GENERAL,
    ),
    Entry(
        Cause.GPU_OUT_OF_MEMORY,
        "The weights, a step or the graphs do not fit in the GPU's memory, or another process "
        "holds part of it.",
        "End other programs on the card, or use a smaller or quantised model.",
        Basis.GENERAL,
        for_program={
            Program.INSPAN: _LESS_FOR_STEPS,
            Program.VLLM: _LESS_FOR_STEPS,
            Program.SGLANG: "Lower --mem-fraction-static, --chunked-prefill-size or "
            "--cuda-graph-max-bs, or raise --tp-size.",
        },
    ),
    Entry(
        Cause.KV_CACHE_TOO_SMALL,
        "The weights fit, but what is left cannot hold one sequence of the full length.",
        "Shorten the context, or give the cache more memory or more GPUs.",
        Basis.GENERAL,
        for_program={
            Program.INSPAN: _MORE_FOR_CACHE,
            Program.VLLM: _MORE_FOR_CACHE,
            Program.SGLANG: "Raise --mem-fraction-static, or lower --context-length.",
        },
    ),
    Entry(
        Cause.TOO_FEW_STATES,
        "A model with Mamba or linear-attention layers keeps one recurrent state for each "
        "running sequence, and the memory holds fewer states than sequences are allowed.",
        "Allow fewer sequences at once, or give the cache more memory.",
        Basis.CONFIRMED,
        ("vllm-project/vllm/issues/49064",),
        {
            Program.VLLM: "Lower --max-num-seqs to the number in the message, or raise "
            "--gpu-memory-utilization.",
            Program.SGLANG: "Lower --max-running-requests, or raise --mamba-full-memory-ratio.",
        },
    ),
    Entry(
        Cause.HOST_OUT_OF_MEMORY,
        "The machine or the container ran out of main memory. The kernel or Ray then kills a "
        "process, which leaves no traceback, only status -9 or 137.",
        "Give the container or the job more memory, or load a smaller model. `dmesg` shows "
        "whether the kernel killed the process.",
        Basis.GENERAL,
        for_program={Program.VLLM: "Lower --swap-space and --cpu-offload-gb."},
    ),
    Entry(
        Cause.NAN_LOGITS,
        "The model's output is not a number. float16 overflowed, or the weights are damaged.",
        "Use `--dtype bfloat16` or `--dtype float32`. If that does not help, download the "
        "weights again.",
        Basis.OWN_CHECK,
    ),
)
