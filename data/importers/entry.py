"""What every reader gives."""

import hashlib
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from contour_rl.data.errors import UserError
from contour_rl.data.images import open_picture, orientation_of
from contour_rl.data.sample import Photo, Target

MAX_TARGETS = 10_000
COCO_NAME = re.compile(r"(COCO_[a-z]+201[45]_)?(\d{12})\.jpg")
COCO_SIDE = 640


@dataclass(frozen=True, slots=True)
class PhotoFile:
    """A photo that has been checked, and whose bytes stay on disk until they are stored."""

    path: Path
    digest: str
    """Of the file's content, so that copies under several names are one photo."""
    width: int
    height: int
    orientation: int
    """The file's EXIF tag."""
    oriented: bool = False

    @classmethod
    def inspect(cls, path: Path) -> "PhotoFile":
        """In the frame of the stored pixels."""
        with open_picture(path) as image:
            size = image.size
            image.draft("L", (1, 1))
            image.load()  # Only decoding finds a truncated file. The draft makes it quick.
            return cls(path, hashlib.sha256(path.read_bytes()).hexdigest()[:24], *size, orientation_of(image))

    @property
    def id(self) -> str:
        return self.digest + "-exif" * self.oriented

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    @property
    def coco_id(self) -> str | None:
        """COCO's releases share photos under other names, and mirrors save them again with other bytes."""
        match = COCO_NAME.fullmatch(self.path.name)
        return f"coco/{int(match[2])}" if match and (match[1] or max(self.size) <= COCO_SIDE) else None

    def displayed(self) -> "PhotoFile":
        """In the frame that a viewer shows."""
        if self.orientation == 1:
            return self
        width, height = self.size if self.orientation < 5 else self.size[::-1]
        return replace(self, width=width, height=height, oriented=True)

    def read(self) -> Photo:
        return Photo(self.id, self.path.read_bytes(), *self.size, self.oriented, self.coco_id or self.digest)


@dataclass(frozen=True, slots=True)
class Entry:
    """A sample, but for its photo's bytes."""

    id: str
    photo: PhotoFile
    expression: str
    split: str
    targets: tuple[Target, ...]
    extra: dict[str, Any] = field(default_factory=dict)
    crowds: int = 0

    def __post_init__(self) -> None:
        if len(self.targets) > MAX_TARGETS:
            raise UserError(f"it has {len(self.targets):,} instances, and the limit is {MAX_TARGETS:,}")
