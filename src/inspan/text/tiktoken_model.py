"""Kimi's tokenizer, from tiktoken.model. How it cuts text into words is in no file of data."""

import base64
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from inspan.checkpoint.config import Config
from inspan.checkpoint.files import damaged, read_text
from inspan.text import bpe

TIKTOKEN_FILE = "tiktoken.model"
_RESERVED = 256  # ids after the file's, of which tokenizer_config.json names some
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_BEFORE, _AFTER = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_WORDS = (
    rf"\p{{Han}}+|{_BEFORE}{_UPPER}*{_LOWER}+{_AFTER}|{_BEFORE}{_UPPER}+{_LOWER}*{_AFTER}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def read_tiktoken_model(folder: Path) -> Tokenizer:
    path, config = folder / TIKTOKEN_FILE, Config.if_present(folder / "tokenizer_config.json")
    if (kind := config.get("tokenizer_class", str, "")) != "TikTokenTokenizer":
        fix = "Pass --tokenizer a folder with a tokenizer.json."  # others have words of their own
        raise damaged(path, f"is read only for Kimi's tokenizer_class, and not for {kind!r}", fix)
    try:
        lines = (line.split() for line in read_text(path).splitlines() if line.strip())
        ranked = {int(rank): base64.b64decode(token, validate=True) for token, rank in lines}
        ordinary = [bpe.spelled(ranked[rank]) for rank in range(len(ranked))]
    except (ValueError, KeyError):
        raise damaged(path, "does not have a token in base64 for each rank from 0") from None
    known = set(ordinary)
    if not known.issuperset(bpe.BYTE_OF_CHARACTER):
        raise damaged(path, "does not have a token for each byte")

    named = config.get("added_tokens_decoder", dict[str, dict[str, Any]], {})
    reserved = range(len(ordinary), len(ordinary) + _RESERVED)
    added: dict[str, bool] = {}  # whether each is special
    for token in reserved:
        unnamed = {"content": f"<|reserved_token_{token}|>", "special": True}
        entry = Config(config.path, named.get(str(token), unnamed))
        added[entry.get("content", str)] = entry.get("special", bool, False)
    if len(added) < _RESERVED or not set(named) <= set(map(str, reserved)):
        problem = f"has {len(ordinary):,} tokens, and those of tokenizer_config.json do not follow"
        raise damaged(path, problem)

    splitting = bpe.Splitting((KIMI_WORDS,), whole_words=True)
    merges = bpe.ways_to_make(ordinary, known)
    backend = bpe.byte_level(bpe.token_ids([*ordinary, *added]), merges, splitting)
    for special in (True, False):
        bpe.add_whole_tokens(backend, (text for text in added if added[text] == special), special)
    return backend
