"""A reply's Markdown as a tree of elements and text, which the page builds without parsing HTML."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import msgspec

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.tree import SyntaxTreeNode

_MOST_CELLS = 20_000
_LINK_SCHEMES = ("http://", "https://", "mailto:")


class Element(msgspec.Struct, omit_defaults=True):
    tag: str
    children: Sequence["Element | str"] = ()
    attributes: dict[str, str] = {}


class Block(msgspec.Struct):
    line: int  # where it starts, from 0
    element: Element


def blocks(text: str) -> list[Block]:
    """Short rows get empty cells, so a little text could make millions. That stays plain."""
    lines = text.split("\n")
    columns = max((line.count("|") for line in lines if not line.strip("|-:> \t")), default=0)
    if columns * len(lines) <= _MOST_CELLS:
        with contextlib.suppress(RecursionError):  # emphasis nests without limit
            return _parse(text, lines)
    return [Block(0, _plain(text))]


def _plain(text: str) -> Element:
    return Element("p", [text], {"class": "plain"})


def _parse(text: str, lines: list[str]) -> list[Block]:
    """A block that would lose a word, such as a table with an extra cell, stays as it is."""
    from markdown_it.tree import SyntaxTreeNode

    found = []
    for node in SyntaxTreeNode(_parser().parse(text)).children:
        start, end = node.map or (0, 0)
        source, (element,) = "\n".join(lines[start:end]), _convert(node)
        assert isinstance(element, Element)
        if Counter(filter(str.isalnum, source)) - Counter("".join(_texts(element))):
            element = _plain(source)
        found.append(Block(start, element))
    return found


@functools.cache
def _parser() -> "MarkdownIt":
    """With no link definitions, no block depends on another. With no entities, HTML stays text."""
    from markdown_it import MarkdownIt  # most servers never draw a reply

    return MarkdownIt("js-default", {"maxNesting": 20}).disable(["reference", "entity"])


def _convert(node: "SyntaxTreeNode") -> list[Element | str]:
    children = [each for child in node.children for each in _convert(child)]
    match node.type:
        case "inline":
            return children
        case "paragraph" if node.hidden:  # in a tight list
            return [Element("div", children)]
        case "text" | "text_special":
            return [node.content]
        case "softbreak" | "hardbreak":
            return [Element("br")]
        case "code_inline":
            return [Element("code", [node.content])]
        case "fence" | "code_block":
            code = node.content.removesuffix("\n")
            return [Element("pre", [code], {"title": node.info.strip()})]
        case "link" | "image":  # to load a picture would tell its host about the reader
            address = str(node.attrs.get("href") or node.attrs.get("src", ""))
            if not address.lower().startswith(_LINK_SCHEMES):
                return [*children, f" ({address})"]
            title = str(node.attrs.get("title", address))
            return [Element("a", children or [address], {"href": address, "title": title})]
        case "list_item" if node.info:
            return [Element("li", children, {"value": node.info})]
        case "th" | "td" if "style" in node.attrs:
            return [Element(node.tag, children, {"class": str(node.attrs["style"]).split(":")[1]})]
    return [Element(node.tag, children)]


def _texts(node: Element | str) -> Iterator[str]:
    if isinstance(node, str):
        yield node
    else:
        yield from (value for name, value in node.attributes.items() if name != "class")
        for child in node.children:
            yield from _texts(child)
