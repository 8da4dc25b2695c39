import re

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inspan.server.page.markdown import blocks

MARKS = ["\n", "\n", "\n\n", " ", "   ", "```", "`", "**", "|", "|-|\n", "- ", "3. ", "> ", "# "]
MARKS += ["[", "](", ")", "]: ", "![", "<", ">", "&", ";", '"', "\\", "~~", "---", "http://"]
PIECES = st.lists(st.one_of(st.sampled_from(MARKS), st.just("word")), max_size=40)
TAGS = "p div br hr a em strong s code pre blockquote ul ol li table thead tbody tr th td"


def elements(text):
    return [block.element for block in blocks(text)]


def numbered(pieces):
    return "".join(f"w{at}w" if piece == "word" else piece for at, piece in enumerate(pieces))


@settings(derandomize=True, max_examples=300, deadline=None)
@given(PIECES.map(numbered))
def test_no_word_is_lost_and_no_strange_element_is_made(text):
    drawn = msgspec.json.encode(elements(text)).decode()
    assert set(re.findall(r"w\d+w", text)) == set(re.findall(r"w\d+w", drawn))
    assert set(re.findall(r'"tag":"(?!h\d)(\w+)"', drawn)) <= set(TAGS.split())
    assert set(re.findall(r'"href":"(.{7})', drawn)) <= {"http://"}


@settings(derandomize=True, max_examples=200, deadline=None)
@given(PIECES.map(numbered), PIECES.map(numbered))
def test_all_but_the_last_two_blocks_are_settled(text, more):
    """Which lets the page send only the end of a reply that is still growing."""
    so_far = blocks(text)
    settled, line = (so_far[:-2], so_far[-2].line) if len(so_far) > 2 else ([], 0)
    rest = "\n".join((text + more).split("\n")[line:])
    assert [block.element for block in settled] + elements(rest) == elements(text + more)


@pytest.mark.parametrize(
    "text", ["| a |\n|---|\n| b | lost |", "> " * 200 + "lost", "```py lost", "[a]: lost"]
)
def test_words_that_markdown_drops_are_kept(text):
    assert "lost" in repr(elements(text))


@pytest.mark.parametrize(
    "text",
    ["|a" * 200 + "\n" + "|-" * 200 + "\nx" * 200, "*a " * 1000 + "b" + " a*" * 1000],
    ids=["a sparse table", "deep emphasis"],
)
def test_text_that_would_grow_out_of_bounds_stays_plain(text):
    assert [element.children for element in elements(text)] == [[text]]
