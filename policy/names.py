"""From what a user calls a model to its folders: `tiny`, a folder, a hub name, an S3 address, or TOWER+LANGUAGE."""

import os
import re
from contextlib import suppress
from pathlib import Path

from contour_rl.data.errors import UserError
from contour_rl.data.s3 import SCHEME, S3Path, place
from contour_rl.policy.config import TINY, UNTRAINED
from contour_rl.policy.stand_ins import stand_in

HUB_NAME = re.compile(r"(\w[\w.-]*)/\w[\w.-]*", re.ASCII)
CONFIG = ["config.json"]
EVERYTHING = ["*.json", "merges.txt", "*.safetensors"]
"""No code and no pickle is ever downloaded."""


def absolute(model: str) -> str:
    """The name that means the same from any directory."""
    if model in (TINY, UNTRAINED) or stand_in(model):
        return model
    return "+".join(str(_path(part).resolve()) if _path(part).is_dir() else part for part in _parts(model))


def locate(model: str, *, weights: bool = True) -> list[Path]:
    """The model's folder, or its tower's and its language model's. Without `weights`, only configs are fetched."""
    if model == UNTRAINED or stand_in(model):
        return []
    if model == TINY:
        return [Path(__file__).with_name(TINY)]
    parts = _parts(model)
    if not all(map(_may_exist, parts)):
        raise UserError(
            f"no model at {model}: give a folder such as RUN/final, a hub name, TOWER+LANGUAGE to assemble, or {TINY}"
        )
    return [_path(part).resolve() if _path(part).is_dir() else _download(part, weights) for part in parts]


def files_of(folder: Path) -> list[Path]:
    """All that loading may read."""
    return sorted({path for pattern in EVERYTHING for path in folder.glob(pattern) if path.name[0] != "."})


def _path(name: str) -> Path:
    return Path(name).expanduser()


def _parts(model: str) -> list[str]:
    """A folder's own name may hold a plus, as `refcoco+` does."""
    splits = ([model[: plus.start()], model[plus.end() :]] for plus in re.finditer(r"(?<=.)\+(?=.)", model))
    pairs = (pair for pair in splits if all(map(_may_exist, pair)))
    return [model] if _path(model).is_dir() or model.startswith(SCHEME) else next(pairs, [model])


def _may_exist(name: str) -> bool:
    """A slip in `runs/one` must not be sent to the hub."""
    match = HUB_NAME.fullmatch(name)
    return _path(name).is_dir() or name.startswith(SCHEME) or (match is not None and not Path(match[1]).exists())


def _download(name: str, weights: bool) -> Path:
    """The cache is asked first, so a warm one needs no network, and every worker gets the same revision."""
    files = EVERYTHING if weights else CONFIG
    if isinstance(remote := place(name), S3Path):
        return remote.cached(files)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import snapshot_download

    def snapshot(*, cached: bool) -> Path:
        return Path(snapshot_download(name, allow_patterns=files, ignore_patterns="*/*", local_files_only=cached))

    with suppress(OSError, ValueError):
        folder = snapshot(cached=True)
        if (folder / CONFIG[0]).exists() and (not weights or any(folder.glob("*.safetensors"))):
            return folder
    try:
        return snapshot(cached=False)
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise UserError(f"{name} is not a folder, and can't be had from the Hugging Face hub: {reason}") from None
