"""Texts on which tokenizers tend to differ."""

from hypothesis import strategies as st

_FRAGMENTS = [
    *("the", "The", "HTTPServer", "tokenization", "it's", "WE'LL", "x", "_", "a/b", "://"),
    *(" ", "  ", " " * 7, " " * 19, "\n", "\n\n", "\r\n", "\t", "\u00a0", ".", "...", "!?", "/"),
    *("7", "2025", "1234567", "½", "٣٤", "é", "e\u0301", "Привет", "你好世界", "हिन्दी", "🙂", "𝔘"),
]
texts = st.lists(st.sampled_from(_FRAGMENTS), max_size=14).map("".join)
