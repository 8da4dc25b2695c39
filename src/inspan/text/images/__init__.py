"""From image files to what a vision tower takes, and to the tokens that stand for them."""

from inspan.text.images.decoding import MAX_PIXELS
from inspan.text.images.processor import ImageProcessor, Picture

__all__ = ["MAX_PIXELS", "ImageProcessor", "Picture"]
