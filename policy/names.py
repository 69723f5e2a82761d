"""From what a user calls a model to its folders: `tiny`, a folder, a hub name, an S3 address, or TOWER+LANGUAGE."""

import os
import re
from contextlib import suppress
from pathlib import Path

from contour_rl.data.errors import UserError
from contour_rl.data.s3 import SCHEME, S3Path, place
from contour_rl.policy.config import TINY, UNTRAINED
from contour_rl.policy.stand_ins import stand_in

WORD = r"\w[\w.-]*"
HUB_NAME = re.compile(rf"(?P<owner>{WORD})/{WORD}(@{WORD}(/{WORD})*)?", re.ASCII)
"""OWNER/NAME, or OWNER/NAME@REVISION with a commit, a tag or a branch."""
CONFIG = ["config.json"]
EVERYTHING = ["*.json", "merges.txt", "*.safetensors"]
"""No code and no pickle is ever downloaded."""
_commits: dict[str, str] = {}
"""What each hub name first meant in this process, so that a config and its weights are of one commit."""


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
        if "@" in model:
            raise UserError(f"no model at {model}: a revision follows a hub name only, as in OWNER/NAME@REVISION")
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
    return _path(name).is_dir() or name.startswith(SCHEME) or (match is not None and not Path(match["owner"]).exists())


def _download(name: str, weights: bool) -> Path:
    """The cache is asked first, so a warm one needs no network."""
    files = EVERYTHING if weights else CONFIG
    if isinstance(remote := place(name), S3Path):
        return remote.cached(files)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import RevisionNotFoundError

    repository, _, asked = name.partition("@")
    revision = _commits.get(name, asked or "main")

    def snapshot(*, cached: bool) -> Path:
        folder = snapshot_download(
            repository, revision=revision, allow_patterns=files, ignore_patterns="*/*", local_files_only=cached
        )
        _commits[name] = Path(folder).name
        return Path(folder)

    with suppress(OSError, ValueError):
        folder = snapshot(cached=True)
        if (folder / CONFIG[0]).exists() and (not weights or any(folder.glob("*.safetensors"))):
            return folder
    try:
        return snapshot(cached=False)
    except RevisionNotFoundError:
        raise UserError(f"{repository} has no commit, tag or branch {revision} on the Hugging Face hub") from None
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise UserError(f"{name} is not a folder, and can't be had from the Hugging Face hub: {reason}") from None
