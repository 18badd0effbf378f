"""One image file to the square of RGB pixels that a network sees."""

from typing import IO

import numpy as np
import PIL
from PIL import Image, ImageOps

from secure_dbfed.errors import InputError

# Part of every cache key. Raise the number whenever `decode` would give other pixels.
DECODER = f"1, Pillow {PIL.__version__}"
MOST_PIXELS = 64_000_000
EXTENSIONS = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")

# Pillow knows more, but some of those start other programs (EPS runs Ghostscript).
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")


class UnreadableImageError(Exception):
    """Its text completes "the file is ..."."""


def decode(file: IO[bytes], size: int, name: str) -> np.ndarray:
    """Upright, RGB and stretched to uint8 [3, size, size]."""
    try:
        with Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            # No `draft`, though it is faster: a JPEG and its PNG copy must stay identical.
            image.load()
            _turn_upright(image)
            square = _rgb(image).resize((size, size), Image.Resampling.BICUBIC, reducing_gap=3)
    except Image.DecompressionBombError as error:
        raise InputError(
            f"{name} has more than the limit of {MOST_PIXELS:,} pixels. Shrink it, or leave it out."
        ) from error
    except PIL.UnidentifiedImageError as error:
        raise UnreadableImageError("not an image of a known format") from error
    except (UnreadableImageError, MemoryError):
        raise
    except Exception as error:  # Pillow's parsers raise nearly every built-in error on bad bytes
        raise UnreadableImageError("damaged") from error
    return np.ascontiguousarray(np.asarray(square).transpose(2, 0, 1))


def _turn_upright(image: Image.Image) -> None:
    image.getexif()  # Pillow keeps what it parsed
    image.info.pop("exif", None)  # or it would write the tags out again, and fail on a faulty one
    ImageOps.exif_transpose(image, in_place=True)


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow's own conversion clips at 255, which turns a 16-bit image white.
        white = 1 if image.mode == "F" else 65535
        values = np.asarray(image, np.float32)
        if not (values.min() >= 0 and values.max() <= white):
            raise UnreadableImageError(f"grey with values outside 0 to {white}")
        image = Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:  # the colour stored under a transparent pixel is arbitrary
        page = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(page, image.convert("RGBA"))
    return image.convert("RGB")
