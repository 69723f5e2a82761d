"""What every reader gives, and the checks that they share."""

import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, UnidentifiedImageError

from contour_rl.data.errors import UserError
from contour_rl.data.sample import Photo, Target

MAX_PIXELS = 80_000_000
MAX_EXPRESSION = 1000
"""Characters."""
MAX_TARGETS = 1000


@dataclass(frozen=True)
class PhotoFile:
    """A photo that has been checked, and whose bytes stay on disk until they are stored."""

    id: str
    """From the file's content, so that copies under several names are one photo."""
    path: Path = field(compare=False)
    width: int
    height: int
    oriented: bool

    @classmethod
    def inspect(cls, path: Path, *, oriented: bool) -> "PhotoFile":
        with open_picture(path) as (encoded, image):
            (width, height), orientation = image.size, image.getexif().get(ExifTags.Base.Orientation, 1)
            image.draft(None, (1, 1))
            image.load()  # Only decoding finds a truncated file. The draft makes it quick.
        oriented = oriented and orientation in range(2, 9)
        if oriented and orientation >= 5:
            width, height = height, width
        return cls(hashlib.sha256(encoded).hexdigest()[:24] + "-exif" * oriented, path, width, height, oriented)

    def read(self) -> Photo:
        return Photo(self.id, self.path.read_bytes(), self.width, self.height, self.oriented)


@dataclass(frozen=True)
class Entry:
    """A sample, but for its photo's bytes."""

    id: str
    photo: PhotoFile
    expression: str
    split: str
    targets: tuple[Target, ...]
    extra: dict[str, Any] = field(default_factory=dict)


def clean_expression(text: str) -> str:
    if len(text) > MAX_EXPRESSION:
        raise UserError(f"the expression has {len(text):,} characters, and the limit is {MAX_EXPRESSION:,}")
    if not text.strip():
        raise UserError("the expression is empty")
    return " ".join(text.split())


@contextmanager
def open_picture(path: Path) -> Iterator[tuple[bytes, Image.Image]]:
    """A failure to decode it, in the block too, becomes a message that names the file."""
    try:
        encoded = path.read_bytes()
        image = Image.open(io.BytesIO(encoded))
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        yield encoded, image
    except Image.DecompressionBombError:
        raise UserError(f"{path} has more than the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise UserError(f"{path} is not a picture in a format that Pillow reads") from None
    except (OSError, SyntaxError) as error:
        raise UserError(f"{path} can't be read: {getattr(error, 'strerror', None) or error}") from None


@contextmanager
def at(place: str) -> Iterator[None]:
    """Say which file and record an error in the block is about."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from None
