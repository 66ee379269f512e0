"""Turns an image file into the upright RGB picture that a person would see."""

from contextlib import suppress
from io import BytesIO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

MAX_PIXELS = 2**26
MAX_SIDE = 2**15
"""A resize needs memory for each pixel of a side, so a long thin image costs more than its area suggests."""

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF")


class ImageError(Exception):
    """The text completes "The image ..."."""


def decode(data: bytes) -> Image.Image:
    """The first frame, with anything transparent on white."""
    image = _load(data)
    with suppress(Exception):  # Cameras and editors leave broken EXIF in sound pictures, which viewers still show.
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "I;16":
        image = _to_8_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _load(data: bytes) -> Image.Image:
    too_large = ImageError(f"is over the limit of {MAX_PIXELS:,} pixels, or of {MAX_SIDE:,} on a side")
    try:
        image = Image.open(BytesIO(data), formats=_FORMATS)
        if fits := image.width * image.height <= MAX_PIXELS and max(image.size) <= MAX_SIDE:
            image.load()
    except UnidentifiedImageError:
        raise ImageError("is not a JPEG, PNG, WebP or GIF file") from None
    except Image.DecompressionBombError:
        raise too_large from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise ImageError(f"is corrupt: {error}") from None
    if not fits:
        raise too_large
    return image


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips, which turns nearly all of a 16-bit picture white."""
    values = np.asarray(image)
    grey = (values >> 8).astype(np.uint8)
    if (transparent := image.info.get("transparency")) is not None:
        grey[values == transparent] = 255
    return Image.fromarray(grey)
