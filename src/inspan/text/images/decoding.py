"""From an image file's bytes to upright RGB pixels."""

import io

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from inspan.core.errors import RequestError

MAX_PIXELS = 64_000_000
# Pillow knows dozens more, whose decoders see few hostile files. One of them runs Ghostscript.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_WHITE = (255, 255, 255, 255)
_MOST_EDGE = 65535  # JPEG's. Resizing takes memory by the edge too, however thin the image


def decode(source: bytes | Image.Image, max_pixels: int) -> Image.Image:
    """Of an animation, the first frame."""
    try:
        image = source if isinstance(source, Image.Image) else _opened(source)
        if not 0 < image.width * image.height <= max_pixels or max(image.size) > _MOST_EDGE:
            raise refusal(
                f"An image has {image.width} × {image.height} pixels, and the limit is "
                f"{max_pixels:,} in all and {_MOST_EDGE:,} along an edge. Resize it."
            )
        image.load()
        return _as_rgb(_upright(image))
    except RequestError:
        raise
    except UnidentifiedImageError:
        raise refusal(
            "An image is not a readable PNG, JPEG, WebP, GIF, BMP, TIFF or AVIF file. "
            "Convert it to one."
        ) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise refusal("An image has more pixels than can be decoded. Resize it.") from None
    except Exception as error:  # decoders raise OSError, SyntaxError, ValueError and more
        raise refusal(f"An image is damaged ({error}). Save it again.") from None


def refusal(message: str) -> RequestError:
    return RequestError(message, "messages")


def _opened(file: bytes) -> Image.Image:
    """Only its header is read."""
    return Image.open(io.BytesIO(file), formats=_FORMATS)


def _upright(image: Image.Image) -> Image.Image:
    try:
        return ImageOps.exif_transpose(image)
    except Exception:  # damaged metadata, which viewers pass over too
        return image


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":  # a TIFF's floats run from 0 to 1
        shades = np.nan_to_num(np.asarray(image)).clip(0, 1)
        image = Image.fromarray((shades * 255).round().astype(np.uint8))
    elif image.mode.startswith("I"):
        image = _narrowed(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, _WHITE), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _narrowed(image: Image.Image) -> Image.Image:
    """16-bit grey, which Pillow would clip at 255, leaving nearly all of it white."""
    values = np.asarray(image)
    grey = (values.clip(0, 65535) >> 8).astype(np.uint8)
    if (clear := image.info.get("transparency")) is not None:
        grey[values == clear] = 255
    return Image.fromarray(grey)
