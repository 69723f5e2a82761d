"""Names for the set and the split of files that state neither."""

import re
from pathlib import Path

SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("val", "valid", "validation", "minival", "dev", "eval"), "val"
)
CONTAINERS = ("annotations", "labels", "images")


def split_in(name: str) -> str | None:
    """The one split that a name such as `instances_val2017` speaks of."""
    found = {SPLITS[word] for word in re.findall("[a-z]+", name.lower()) if word in SPLITS}
    return found.pop() if len(found) == 1 else None


def split_of(folder: Path, stem: str = "") -> str:
    """`<set>/<split>`. The set is the nearest folder that is not named after a split or after what it holds."""
    split = split_in(stem)
    for name in reversed(folder.resolve().parts[1:]):
        word = name.lower().rstrip("0123456789")
        if word not in SPLITS and word not in CONTAINERS:
            return f"{name}/{split or 'train'}"
        split = split or SPLITS.get(word)
    return split or "train"
