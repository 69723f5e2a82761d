"""From what a user calls a model to its folders: `tiny`, a folder, a hub name, or TOWER+LANGUAGE."""

import os
import re
from contextlib import suppress
from pathlib import Path

from contour_rl.data.errors import UserError
from contour_rl.policy.config import TINY, UNTRAINED

HUB_NAME = re.compile(r"(\w[\w.-]*)/\w[\w.-]*", re.ASCII)
CONFIG = ["config.json"]
EVERYTHING = ["*.json", "merges.txt", "*.safetensors"]
"""No code and no pickle is ever downloaded."""


def absolute(model: str) -> str:
    """The name that means the same from any directory."""
    if model in (TINY, UNTRAINED):
        return model
    return "+".join(str(_path(part).resolve()) if _path(part).is_dir() else part for part in _parts(model))


def locate(model: str, *, weights: bool = True) -> list[Path]:
    """The model's folder, or its tower's and its language model's. Without `weights`, only configs are fetched."""
    if model == UNTRAINED:
        return []
    if model == TINY:
        return [Path(__file__).with_name(TINY)]
    parts = _parts(model)
    if not all(_path(part).is_dir() or _is_hub_name(part) for part in parts):
        raise UserError(
            f"no model at {model}: give a folder such as RUN/final, a hub name, TOWER+LANGUAGE to assemble, or {TINY}"
        )
    return [_path(part).resolve() if _path(part).is_dir() else _download(part, weights) for part in parts]


def _path(name: str) -> Path:
    return Path(name).expanduser()


def _parts(model: str) -> list[str]:
    """A folder's own name may hold a plus, as `refcoco+` does."""
    splits = ([model[: plus.start()], model[plus.end() :]] for plus in re.finditer(r"(?<=.)\+(?=.)", model))
    pairs = (pair for pair in splits if all(_path(part).is_dir() or _is_hub_name(part) for part in pair))
    return [model] if _path(model).is_dir() else next(pairs, [model])


def _is_hub_name(name: str) -> bool:
    """A slip in `runs/one` must not be sent to the hub."""
    match = HUB_NAME.fullmatch(name)
    return match is not None and not Path(match[1]).exists()


def _download(name: str, weights: bool) -> Path:
    """The cache is asked first, so a warm one needs no network, and every worker gets the same revision."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import snapshot_download

    def snapshot(*, cached: bool) -> Path:
        files = EVERYTHING if weights else CONFIG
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
