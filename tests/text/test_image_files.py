"""Image files as people have them, and as they should not."""

import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from inspan.core.errors import RequestError
from inspan.text.images.decoding import MAX_PIXELS, decode

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)
FORMATS = ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"]


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def filled(mode, colour):
    return Image.new(mode, (16, 8), colour)


def png_claiming(width, height):
    """A few bytes that would decode to a great many."""
    file = saved(filled("L", 0))
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


def is_near(image, place, colour):
    return np.abs(np.subtract(image.getpixel(place), colour)).max() <= 4


COLOURS = {
    **{format: (saved(filled("RGB", RED), format), RED) for format in FORMATS},
    "grey": (saved(filled("L", 90)), (90, 90, 90)),
    "compressed TIFF": (saved(filled("RGB", RED), "TIFF", compression="tiff_lzw"), RED),
    "floats": (saved(filled("F", 0.5), "TIFF"), (128, 128, 128)),
    "one bit": (saved(filled("1", 1)), WHITE),
    "16-bit grey": (saved(filled("I;16", 90 * 257)), (90, 90, 90)),
    "clear 16-bit grey": (saved(filled("I;16", 300), transparency=300), WHITE),
    "clear": (saved(filled("RGBA", (0, 0, 0, 0))), WHITE),
    "half clear": (saved(filled("RGBA", (*RED, 128))), (255, 127, 127)),
    "half clear grey": (saved(filled("LA", (0, 128))), (127, 127, 127)),
    "palette": (saved(filled("P", BLUE)), BLUE),
    "clear palette": (saved(filled("P", BLUE), "GIF", transparency=0), WHITE),
    "clear colour": (saved(filled("RGB", BLUE), transparency=BLUE), WHITE),
    "CMYK": (saved(filled("CMYK", (0, 255, 255, 0)), "JPEG"), RED),
    "animation": (
        saved(filled("RGB", RED), "GIF", save_all=True, append_images=[filled("RGB", BLUE)]),
        RED,
    ),
    "damaged EXIF": (saved(filled("RGB", RED), exif=b"Exif\0\0nonsense"), RED),
}


@pytest.mark.parametrize("kind", COLOURS)
def test_colours(kind):
    file, colour = COLOURS[kind]
    image = decode(file, MAX_PIXELS)
    assert (image.mode, image.size) == ("RGB", (16, 8))
    assert is_near(image, (3, 3), colour)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_a_photo_is_turned_as_its_exif_says(format):
    photo, exif = Image.new("RGB", (64, 32), BLUE), Image.Exif()
    photo.paste(RED, (0, 0, 32, 32))
    exif[0x0112] = 6  # its left edge is the top
    image = decode(saved(photo, format, exif=exif), MAX_PIXELS)
    assert image.size == (32, 64)
    assert is_near(image, (16, 4), RED)
    assert is_near(image, (16, 60), BLUE)


@pytest.mark.parametrize(
    "file, message",
    [
        (b"", "not a readable PNG"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "not a readable PNG"),
        (saved(filled("RGB", RED), "EPS"), "not a readable PNG"),
        (saved(filled("RGB", RED), "PCX"), "not a readable PNG"),
        (saved(filled("RGB", RED), "BMP")[:-50], "damaged"),
        (png_claiming(9000, 8000), "9000 × 8000 pixels, and the limit is 64,000,000"),
        (png_claiming(1, 70000), "65,535 along an edge"),
        (png_claiming(60000, 60000), "more pixels than can be decoded"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(file, message):
    with pytest.raises(RequestError, match=message):
        decode(file, MAX_PIXELS)


def test_the_limit_holds_for_images_in_memory():
    assert decode(filled("L", 0), 128).size == (16, 8)
    with pytest.raises(RequestError, match="the limit is 127"):
        decode(filled("L", 0), 127)


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.sampled_from(list(COLOURS)), st.data())
def test_a_damaged_file_is_read_or_refused(kind, data):
    file = bytearray(COLOURS[kind][0])
    places = st.integers(0, len(file) - 1)
    for place, value in data.draw(st.dictionaries(places, st.integers(0, 255), max_size=4)).items():
        file[place] = value
    try:
        image = decode(bytes(file[: data.draw(st.none() | places)]), 10_000)
    except RequestError as error:
        assert str(error).startswith("An image ")
    else:
        assert len(image.tobytes()) == 3 * image.width * image.height
