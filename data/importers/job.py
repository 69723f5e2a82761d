"""What the readers of one import share: the user's choices, the photos found so far, and what was skipped."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from unicodedata import normalize

from contour_rl.data.errors import UserError
from contour_rl.data.importers.entry import PhotoFile


@dataclass(frozen=True)
class Choices:
    images: Sequence[Path] = ()
    crowds: Literal["skip", "objects"] | None = None
    """What `iscrowd` means in a labelling tool's export."""
    unlabelled: Literal["skip", "empty"] | None = None
    """What a photo with no labels means there."""
    frame: Literal["stored", "displayed"] | None = None
    """What coordinates refer to there, on a photo with an EXIF orientation."""
    split: str | None = None
    """For files that state none."""
    skip_bad: bool = False


class Job:
    def __init__(self, sources: Sequence[Path], choices: Choices) -> None:
        self.sources, self.choices = sources, choices
        self._skipped: Counter[str] = Counter()
        self._first_skipped: dict[str, str] = {}
        self._photos: dict[Path, Future[PhotoFile]] = {}
        self._pool = ThreadPoolExecutor(min(16, os.cpu_count() or 1))

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    @contextmanager
    def record(self, place: str) -> Iterator[None]:
        """An error in the block stops the import and names `place`, or with `skip_bad` ends the block alone."""
        try:
            try:
                yield
            except (KeyError, TypeError, AttributeError, ValueError) as error:
                raise UserError(f"a field is missing or of the wrong kind ({error})") from error
        except UserError as error:
            if not self.choices.skip_bad:
                raise UserError(f"{place}: {error}") from None
            self.skip("bad records", f"{place}: {error}")

    def skip(self, what: str, place: str, count: int = 1) -> None:
        self._skipped[what] += count
        self._first_skipped.setdefault(what, place)

    def skipped(self) -> list[tuple[str, int, str]]:
        """What was skipped, how often, and where first."""
        return [(what, count, self._first_skipped[what]) for what, count in self._skipped.items()]

    def keeps_unlabelled(self, place: str) -> bool:
        """Whether a photo with no labels shows none of the objects. Nobody may have looked at it."""
        if self.choices.unlabelled is None:
            raise UserError(
                f"{place} has no labels: give --unlabelled empty if such photos show none of the objects, "
                "or --unlabelled skip if nobody labelled them"
            )
        if self.choices.unlabelled == "skip":
            self.skip("photos with no labels", place)
        return self.choices.unlabelled == "empty"

    def photo(self, name: str, usual: Sequence[Path], subfolder: str = "") -> Future[PhotoFile]:
        """Start checking a photo that is in one of the `usual` folders, or in `--images` or its `subfolder`.

        A path that is absolute or leads upwards may be from the labeller's machine.
        If it leads nowhere, its last part is tried.
        """
        given = [folder / below for folder in self.choices.images for below in (subfolder, "")]
        # Among several sources, --images is for those whose photos are not where they belong.
        folders = [*given, *usual] if len(self.sources) == 1 else [*usual, *given]
        name = name.replace("\\", "/")
        names = [name, name.rpartition("/")[2]] if re.match(r"/|\.\./|\w:/", name) else [name]
        spellings = (s for n in names for s in dict.fromkeys([n, *(normalize(form, n) for form in ("NFC", "NFD"))]))
        paths = (folder / spelling for spelling in spellings for folder in folders)
        if (path := next(filter(os.path.isfile, paths), None)) is None:
            missing: Future[PhotoFile] = Future()
            missing.set_exception(UserError(f"there is no {folders[0] / name}: if it is elsewhere, give --images DIR"))
            return missing
        if path not in self._photos:
            self._photos[path] = self._pool.submit(PhotoFile.inspect, path)
        return self._photos[path]
