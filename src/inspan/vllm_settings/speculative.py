"""vLLM's `--speculative-config`: the flags that stand for its keys, and the keys that are moot."""

import difflib
import logging
from collections.abc import Mapping
from typing import Any, get_args

from inspan.core.errors import bad_setting
from inspan.core.flags import flag_name
from inspan.core.settings import Method, SpeculativeConfig

KEY_FLAGS = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
    "speculative_model": "model",
    "num_speculative_tokens": "num_speculative_tokens",
}
_REASONS = {
    """draft_sample_method draft_temperature_scale acceptance_method posterior_threshold
    posterior_alpha fly_window_size fly_entropy_threshold fly_entropy_top_k""": (
        "A draft holds only if it is the token that the model draws."
    ),
    """draft_tensor_parallel_size tensor_parallel_size draft_decode_context_parallel_size
    draft_enable_eplb enforce_eager max_model_len kv_cache_dtype code_revision""": (
        "A drafter has the model's ranks, graphs, context and type of cache."
    ),
    """num_speculative_tokens_per_batch_size disable_by_batch_size""": (
        "Without num_speculative_tokens, the number of drafts follows the load."
    ),
    """suffix_decoding_max_cached_requests suffix_decoding_corpus_tokens
    suffix_decoding_max_spec_factor suffix_decoding_min_token_prob""": (
        "Lookups take the longest match in the request's own tokens."
    ),
    """attention_backend moe_backend draft_lm_head_quantization draft_load_config
    use_local_argmax_reduction index_share_for_mtp_iteration parallel_drafting
    prefill_skip_draft_verification prefill_context_kv_only dspark_draft_topk xpress_topc
    speculator_options disable_logprobs disable_mqa_scorer disable_padded_drafter_batch
    speculative_token_tree""": "It tunes something that Inspan does in its own way.",
}
_NEEDLESS = {key: reason for keys, reason in _REASONS.items() for key in keys.split()}
_REFUSED = {
    "subfolder": "Download the drafter, and give that folder as its model.",
    "synthetic_acceptance_rates": "Give a whole synthetic_acceptance_length.",
}
_LACKED_METHODS = "eagle medusa mlp_speculator dspark dfly single_forward double_forward".split()  # noqa: SIM905
_METHODS = {"ngram_gpu": "ngram", "[ngram]": "ngram", "dflash2": "dflash"}
_log = logging.getLogger(__name__)


def with_plain_speculation(given: dict[str, Any]) -> dict[str, Any]:
    """The settings, with all of this in a `speculative_config` that `Settings` takes."""
    whole = given.get("speculative_config", {})
    if not isinstance(whole, Mapping):
        return given
    config = {
        str(key).replace("-", "_"): value for key, value in whole.items() if value is not None
    }
    for name, key in KEY_FLAGS.items():
        if name in given and config.setdefault(key, given[name]) != given[name]:
            seen = f"{flag_name(name)} is {given[name]!r}, and another flag has {config[key]!r}."
            raise bad_setting(seen, "Leave one out.")
    rest = {name: given[name] for name in given if name not in (*KEY_FLAGS, "speculative_config")}
    config = _with_our_method(_honoured_keys(config))
    return rest | {"speculative_config": config} if config else rest


def _honoured_keys(config: dict[str, Any]) -> dict[str, Any]:
    known, honoured = SpeculativeConfig.__struct_fields__, {}
    for key, value in config.items():
        if key == "rejection_sample_method" and value in ("block", "fly"):
            _log.warning("%s %s is not needed. %s", key, value, _NEEDLESS["draft_sample_method"])
        elif key in known:
            honoured[key] = value
        elif key in _NEEDLESS:
            _log.warning("%s in --speculative-config is not needed. %s", key, _NEEDLESS[key])
        elif key in _REFUSED:
            raise bad_setting(f"{key} in --speculative-config is not supported.", _REFUSED[key])
        else:
            nearest = difflib.get_close_matches(key, [*known, *_NEEDLESS], n=1)
            fix = f"Did you mean {nearest[0]}?" if nearest else f"Use any of: {', '.join(known)}."
            raise bad_setting(f"--speculative-config has no key {key!r}.", fix)
    return honoured


def _with_our_method(config: dict[str, Any]) -> dict[str, Any]:
    if config.get("model") in ("ngram", "[ngram]", "suffix"):  # as older releases spell them
        config.setdefault("method", config.pop("model"))
    if not isinstance(method := config.get("method"), str):
        return config
    if method in _LACKED_METHODS:  # which changes only the speed, so it stops no start
        _log.warning("Inspan has no %s drafter, so --speculative-config is not used.", method)
        return {}
    method = "mtp" if method.endswith("_mtp") else _METHODS.get(method, method)
    if method not in get_args(Method):
        fix = f"Use one of: {', '.join(get_args(Method))}."
        raise bad_setting(f"There is no speculative method {method!r}.", fix)
    return config | {"method": method}
