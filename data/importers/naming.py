"""Names for the set and the split of files that state neither."""

import re
from pathlib import Path

SPLIT_WORDS = {
    "train": r"train(ing)?",
    "val": r"(mini)?val(id|idation)?|dev|eval(uation)?",
    "test": r"test(ing|dev|a|b)?|(hold|held)out",
}
FILLERS = {"", "a", "b", "set", "split", "data", "annotations", "labels", "images", "photos"}
"""Words that say nothing of which set a folder holds."""


def split_in(name: str) -> str | None:
    """The one split that a name such as `instances_val2017` speaks of."""
    found = set(filter(None, map(_split, _words(name))))
    return found.pop() if len(found) == 1 else None


def split_of(folder: Path, stem: str = "", given: str | None = None) -> str:
    """`<set>/<split>`. The set is the nearest folder whose name says more than a split.

    Unless the split is `given`, it is the nearest that the file's `stem` names, or that a folder's name ends in.
    """
    split = given or split_in(stem)
    for name in reversed(folder.resolve().parts[1:]):
        words = [word for word in _words(name) if word not in FILLERS]
        split = split or (_split(words[-1]) if words else None)
        if not all(map(_split, words)) or not re.search("[a-zA-Z]{3}", name):
            return f"{name}/{split or 'train'}"
    return split or "train"


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _split(word: str) -> str | None:
    return next((split for split, words in SPLIT_WORDS.items() if re.fullmatch(f"({words})(set)?", word)), None)
