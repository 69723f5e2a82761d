"""Picture files, as cameras and editors save them."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from contour_rl.data.errors import UserError

MAX_PIXELS = 80_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF")
"""Pillow knows more, and hands some of those to other programs."""
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@contextmanager
def open_picture(path: Path) -> Iterator[Image.Image]:
    """A failure to decode it, in the block too, becomes a message that names the file."""
    try:
        with Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise UserError(f"{path} has more than the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise UserError(f"{path} is not a picture in a format that we read: save it as JPEG or PNG") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise UserError(f"{path} can't be read: {getattr(error, 'strerror', None) or error}") from None


def read_photo(source: str | os.PathLike[str] | Image.Image | np.ndarray) -> Image.Image:
    """RGB pixels, the way up that a viewer shows them."""
    if isinstance(source, str | os.PathLike):
        with open_picture(Path(source)) as image:
            return read_photo(image)
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8 or source.shape[2:] not in ((), (3,), (4,)) or source.ndim < 2:
            raise UserError(f"an array must be uint8 [height, width, 3], not {source.dtype} {list(source.shape)}")
        source = Image.fromarray(source)
    if not 0 < source.width * source.height <= MAX_PIXELS:
        raise UserError(f"the photo is {source.width}x{source.height}, and the limit is {MAX_PIXELS:,} pixels")
    return to_rgb(upright(source))


def photos_in(folder: Path) -> list[Path]:
    """In the order of their names, with numbers by value."""
    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in FORMATS} | {".heic"}
    paths = [p for p in folder.iterdir() if p.suffix.lower() in suffixes and p.name[0] != "." and p.is_file()]
    if not paths:
        raise UserError(f"{folder} holds no photos")
    return sorted(paths, key=lambda path: (re.sub(r"\d+", lambda number: number[0].zfill(20), path.name), path))


def orientation_of(image: Image.Image) -> int:
    """The EXIF tag, from 1 to 8."""
    image.load()  # Loading a TIFF applies its own, and a PNG's may come last.
    tag = image.getexif().get(ExifTags.Base.Orientation)
    return tag if tag in TURNS else 1


def upright(image: Image.Image) -> Image.Image:
    """Pillow's own function writes the other tags again, and fails on any that a camera got wrong."""
    orientation = orientation_of(image)
    if orientation == 1:
        return image
    turned = image.transpose(TURNS[orientation])
    turned.info = {key: value for key, value in image.info.items() if key == "transparency"}  # Never turned twice.
    return turned


def to_rgb(image: Image.Image) -> Image.Image:
    """Eight bits a channel, on white where the picture is transparent."""
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips at 255.
        values = np.asarray(image)
        if image.mode == "F" and values.max() <= 1:
            levels = values * 255 + 0.5
        else:  # Only 16 bits state their range.
            levels = values // 256 if image.mode.startswith("I;16") or values.max() > 255 else values
        image = Image.fromarray(levels.clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
