"""The tokenizer that a GGUF file's metadata describes."""

from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, normalizers

from inspan.checkpoint.config import Config
from inspan.checkpoint.files import damaged
from inspan.checkpoint.gguf.config import END_TOKENS
from inspan.checkpoint.gguf.header import read_header
from inspan.core.errors import Cause, InspanError
from inspan.text import bpe, tekken
from inspan.text.tiktoken_model import KIMI_WORDS

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_SPACE = "▁"
# Some of Gemma's files call these normal, and a chat's markers would then be cut into pieces.
_ALWAYS_CONTROL = END_TOKENS | {"<start_of_turn>"}

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = _ENDINGS + r"|[^\r\n\p{L}\p{N}]?\p{L}+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = _WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_QWEN2 = _WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_QWEN35 = (
    _ENDINGS + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + _SPACES
)
_CASED_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
)
_SIGNS = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_TEKKEN = "|".join([*_CASED_WORDS, r"\p{N}", _SIGNS, _SPACES])
_O200K = "|".join(
    [*(f"{word}{_ENDINGS}?" for word in _CASED_WORDS), r"\p{N}{1,3}", _SIGNS, _SPACES]
)
_DEEPSEEK2 = (
    r"[\r\n]",
    # It lists the letters that have a case, but for these.
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2d\ua790-\uab68"
    r"\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1df2a}]]+",
    r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    r"[\u0800-\u9fa5\uac00-\ud7ff]+",
    r"\p{N}+",
)
_DEEPSEEK3 = (
    r"\p{N}{1,3}",
    r"[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)
_LLAMA3_NAMES, _TEKKEN_NAMES = ("llama-bpe", "llama3", "llama-v3"), ("tekken", "pixtral")
# By the file's `tokenizer.ggml.pre`.
_SPLITTINGS = {
    **dict.fromkeys(_LLAMA3_NAMES, bpe.Splitting((_LLAMA3,), whole_words=True)),
    **dict.fromkeys(_TEKKEN_NAMES, tekken.splitting(_TEKKEN)),
    **dict.fromkeys(
        ("qwen2", "deepseek-r1-qwen"), bpe.Splitting((_QWEN2,), normalizer=normalizers.NFC())
    ),
    "qwen35": bpe.Splitting((_QWEN35,), normalizer=normalizers.NFC()),
    "gpt-4o": bpe.Splitting((_O200K,), whole_words=True),
    "minimax-m2": bpe.Splitting((_O200K,)),
    **dict.fromkeys(("glm4", "glm5"), bpe.Splitting((_LLAMA3,), whole_words=True)),
    "minicpm5": bpe.Splitting((r"\p{N}{1,3}", _LLAMA3), whole_words=True),
    "deepseek-llm": bpe.Splitting(_DEEPSEEK2),
    "deepseek-v3": bpe.Splitting(_DEEPSEEK3),
    "kimi-k2": bpe.Splitting((KIMI_WORDS,), whole_words=True),
    "smaug-bpe": bpe.Splitting((_LLAMA3,)),
    "smollm": bpe.Splitting((r"\p{N}", _GPT2)),
    "gpt-2": bpe.Splitting((_GPT2,)),
}


def has_gguf_tokenizer(path: Path) -> bool:
    return read_header(path).metadata.has("tokenizer.ggml.tokens")


def read_gguf_tokenizer(path: Path) -> bpe.Vocabulary:
    metadata = read_header(path).metadata
    kind = metadata.get("tokenizer.ggml.model", str)
    if kind not in ("gpt2", "llama", "gemma4"):
        raise _unknown(path, f"a tokenizer of the kind {kind[:80]!r}")
    ids, kinds = _read_tokens(metadata)
    spellings = list(ids)
    pre = metadata.get("tokenizer.ggml.pre", str, "default")
    named = _named_tokens(metadata, spellings)
    if kind == "gpt2":
        backend = _byte_level(metadata, ids, pre)
    else:
        merges = _scored_merges(metadata, ids, kinds) if kind == "llama" else _merges(metadata, ids)
        backend = _sentence_piece(metadata, ids, merges, named.get("unk_token"))
    for wanted, special in (((_CONTROL, _UNKNOWN), True), ((_USER_DEFINED,), False)):
        whole = (text for text, own in zip(spellings, kinds, strict=True) if own in wanted)
        bpe.add_whole_tokens(backend, whole, special)
    usually = {"bos": kind != "gpt2" or pre in (*_LLAMA3_NAMES, *_TEKKEN_NAMES), "eos": False}
    ends = {
        role: named[f"{role}_token"]
        for role, default in usually.items()
        if metadata.get(f"tokenizer.ggml.add_{role}_token", bool, default)
        and f"{role}_token" in named
    }
    bpe.surround_texts(backend, ends)
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    templates = {name: metadata.get(key, str, "") for name, key in keys.items()}
    return bpe.Vocabulary(backend, named, templates)


def _read_tokens(metadata: Config) -> tuple[dict[str, int], list[int]]:
    spellings = metadata.get("tokenizer.ggml.tokens", list[str])
    kinds = metadata.get("tokenizer.ggml.token_type", list[int], [_NORMAL] * len(spellings))
    if len(kinds) != len(spellings):
        raise damaged(metadata.path, f"has {len(kinds)} token types for {len(spellings)} tokens")
    count = len(kinds)
    while count and kinds[count - 1] == _UNUSED:  # these pad the model, and spell nothing
        count -= 1
    ids = bpe.token_ids(spellings[:count])
    if not ids or len(ids) != count:
        raise damaged(metadata.path, "has a broken vocabulary")
    for spelling in _ALWAYS_CONTROL & ids.keys():
        kinds[ids[spelling]] = _CONTROL
    return ids, kinds[:count]


def _named_tokens(metadata: Config, spellings: Sequence[str]) -> dict[str, str]:
    tokens = {
        f"{role}_token": metadata.get(f"tokenizer.ggml.{key}_token_id", int, -1)
        for role, key in _ROLES.items()
    }
    return {name: spellings[id] for name, id in tokens.items() if 0 <= id < len(spellings)}


def _byte_level(metadata: Config, ids: dict[str, int], pre: str) -> Tokenizer:
    if pre not in _SPLITTINGS:
        raise _unknown(metadata.path, f"the pre-tokenizer {pre[:80]!r}")
    return bpe.byte_level(ids, _merges(metadata, ids), _SPLITTINGS[pre])


def _merges(metadata: Config, ids: dict[str, int]) -> list[bpe.Merge]:
    merges = []
    for merge in metadata.get("tokenizer.ggml.merges", list[str]):
        left, _, right = merge.partition(" ")
        if left not in ids or right not in ids or left + right not in ids:
            raise damaged(metadata.path, f"has the merge {merge[:80]!r}, of tokens that it lacks")
        merges.append((left, right))
    return merges


def _scored_merges(metadata: Config, ids: dict[str, int], kinds: list[int]) -> list[bpe.Merge]:
    scores = metadata.get("tokenizer.ggml.scores", list[float])
    if len(scores) < len(ids):
        raise damaged(metadata.path, f"has {len(scores)} scores for {len(ids)} tokens")
    normal = (spelling for spelling, token in ids.items() if kinds[token] == _NORMAL)
    merges = bpe.ways_to_make(normal, ids)
    # Runs of spaces have equal scores, and then the leftmost, which has grown the longest, goes on.
    merges.sort(key=lambda merge: (-scores[ids[merge[0] + merge[1]]], -len(merge[0])))
    return merges


def _sentence_piece(
    metadata: Config, ids: dict[str, int], merges: list[bpe.Merge], unknown: str | None
) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unknown, byte_fallback=True))
    before: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    after = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if metadata.get("tokenizer.ggml.add_space_prefix", bool, True):
        before.insert(0, normalizers.Prepend(_SPACE))
        after.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(before)
    tokenizer.decoder = decoders.Sequence(after)
    return tokenizer


def _unknown(path: Path, what: str) -> InspanError:
    return InspanError(
        Cause.MODEL_UNSUPPORTED,
        f"{path} has {what}, which Inspan does not know.",
        "Pass --tokenizer with the folder or hub name of the model that it was made from.",
    )
