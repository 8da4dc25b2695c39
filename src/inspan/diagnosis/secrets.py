"""Taking tokens and keys out of text that will be shared."""

import os
import re

_REMOVED = "[removed]"
_SECRET_NAME = r"(?:token|secret|passw(?:or)?d|credentials?|api[_-]?key|[_-]key|auth)(?![a-z])"
_SHORTEST_SECRET = 8  # a shorter value is more likely a setting, such as "1" or "token"
_PATTERNS = (
    rf"(?i)({_SECRET_NAME}[\w-]*=)[^\s`|]+",
    rf"(?i)({_SECRET_NAME}[\w-]*[\"']\s*:\s*[\"'])[^\"']+",
    r"(?i)(bearer )[\w.~+/=-]+",
    r"(://)[^/\s]+(?=@)",
    r"\b()(?:hf_|sk-|gh[pousr]_|github_pat_|AKIA)[A-Za-z0-9_-]{16,}",
)


def shown_value(name: str, value: str) -> str:
    """A variable's value, or none of it if its name says that it is a secret."""
    return _REMOVED if re.search(_SECRET_NAME, name, re.IGNORECASE) else without_secrets(value)


def without_secrets(text: str) -> str:
    """Removes what looks like a secret, and the values of this process's own secret variables."""
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_SECRET and re.search(_SECRET_NAME, name, re.IGNORECASE):
            text = text.replace(value, _REMOVED)
    for pattern in _PATTERNS:
        text = re.sub(pattern, rf"\1{_REMOVED}", text)
    return text
