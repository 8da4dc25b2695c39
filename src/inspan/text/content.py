"""What a message says: one string or, if it has images or several texts, a list of parts.

A part is `{"type": "text", "text": …}` or `{"type": "image", "image": …}`. An image is at first a
URL or a Python object, and the front replaces that with the picture that it has prepared.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from inspan.core.errors import RequestError

Part = dict[str, Any]
Content = str | list[Part]
_Given = TypeVar("_Given")
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_IMAGE_PARTS = ("image_url", "input_image", "image", "image_pil")
_FILE_PARTS = ("file", "input_file", "input_audio", "audio_url", "video_url")


def plain_content(content: object, where: str) -> Content:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise RequestError(f"`{where}` must be a string or a list of parts.", where)
    return gathered(plain_part(part, f"{where}[{index}]") for index, part in enumerate(content))


def readable(result: object) -> object:
    """A tool's result with words for each file. An agent cannot take one back after a 400."""
    if not isinstance(result, list | tuple):
        return result
    return list(map(readable_part, result))


def readable_part(part: _Given) -> _Given | Part:
    return unseen("a file") if _is_file(part) else part


def unseen(what: str) -> Part:
    return {"type": "text", "text": f"[The tool returned {what}, which this model cannot read.]"}


def plain_part(part: object, where: str) -> Content:
    """From any protocol's spelling."""
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, Mapping) else None
    if not isinstance(part, Mapping) or not isinstance(kind, str):
        raise RequestError(f"`{where}` must be an object with a `type`.", where)
    if kind in _IMAGE_PARTS:
        return [{"type": "image", "image": _image_source(part, where)}]
    if kind not in _TEXT_PARTS:
        raise RequestError(
            f"`{where}` is of type {kind[:80]!r}. Inspan takes text and images, "
            "but no audio, video or files.",
            where,
        )
    return string_field(part, _TEXT_PARTS[kind], where)


def gathered(contents: Iterable[Content]) -> Content:
    """Texts stay apart, since what goes between them depends on the template."""
    parts = [part for content in contents for part in as_parts(content)]
    return parts if len(parts) > 1 else joined([parts])


def joined(contents: Iterable[Content], gap: str = "\n") -> Content:
    """`gap` goes between texts that meet."""
    pieces = itertools.chain.from_iterable(map(as_parts, contents))
    parts: list[Part] = []
    for kind, run in itertools.groupby(pieces, key=lambda part: part["type"]):
        if kind == "text":
            parts += as_parts(gap.join(part["text"] for part in run))
        else:
            parts += run
    return parts if any(images_in(parts)) else "".join(part["text"] for part in parts)


def as_parts(content: Content) -> list[Part]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def images_in(content: Content) -> Iterator[Part]:
    parts = () if isinstance(content, str) else content
    return (part for part in parts if part["type"] == "image")


def final_text(content: Content) -> str:
    """What follows the last image."""
    text: str = as_parts(joined([content]))[-1].get("text", "")
    return text


def string_field(owner: Mapping[str, Any], name: str, where: str) -> str:
    value = owner.get(name)
    if not isinstance(value, str):
        raise RequestError(f"`{where}.{name}` must be a string.", f"{where}.{name}")
    return value


def _is_file(part: object) -> bool:
    match part:
        case {"type": "document", "source": {"type": "base64" | "url" | "file"}}:
            return True
    return isinstance(part, Mapping) and part.get("type") in _FILE_PARTS


def _image_source(part: Mapping[str, Any], where: str) -> object:
    match part:
        case {"image_url": str(url)} | {"image_url": {"url": str(url)}}:
            return url
        case {"source": {"type": "url", "url": str(url)}} | {"url": str(url)}:
            return url
        case {"source": {"type": "base64", "data": str(data)}}:
            return f"data:;base64,{data}"  # the bytes tell the format, better than clients do
        case {"image": image} | {"image_pil": image} if not isinstance(
            image, Mapping | list | int | float | None
        ):
            return image
    raise RequestError(
        f"`{where}` must hold an image's URL or its data in base64. This server keeps no files.",
        where,
    )
