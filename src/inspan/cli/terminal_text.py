"""Making a server's text safe to print."""

# Every terminal command begins with one of these, so no sequence can be split to slip through.
_CONTROLS = [*range(0x20), *range(0x7F, 0xA0)]
_VISIBLE = {code: f"\\x{code:02x}" for code in _CONTROLS if chr(code) not in "\n\t"}
_VISIBLE[ord("\r")] = ""


def printable(text: str) -> str:
    return text.translate(_VISIBLE)


def one_line(text: str, limit: int = 400) -> str:
    line = printable(" ".join(text.split()))
    return line if len(line) <= limit else f"{line[:limit]}..."
