"""What a model's config.json says it is: one of our checkpoints, LocateAnything, or half of a model to assemble."""

import shlex
from pathlib import Path
from typing import Any, get_args

from contour_rl.data.errors import UserError, at
from contour_rl.data.folders import Format, read_json
from contour_rl.data.jsonlines import validated
from contour_rl.data.s3 import Place
from contour_rl.data.settings import flatten
from contour_rl.data.syntax import require_parser
from contour_rl.policy.config import TINY_CONFIG, UNTRAINED, Architecture, Head, ModelConfig
from contour_rl.policy.names import locate
from contour_rl.policy.stand_ins import stand_in

FORMAT = Format("checkpoint", "config.json", version=2)
OURS = "contour_rl"
"""Our part of config.json. The rest is the language model's own config, so transformers reads the folder too."""
TOWERS, LANGUAGE_MODELS = ("moonvit", "dinov2"), ("qwen2", "llama")
LOADING_HINTS = ("auto_map", "architectures", "dtype", "torch_dtype", "transformers_version", "use_cache")


def read_config(model: str) -> ModelConfig:
    if model == UNTRAINED:
        return TINY_CONFIG
    if config := stand_in(model):
        return config
    folders = locate(model, weights=False)
    if len(folders) == 2:
        return _from_parts(model, *map(_read, folders))
    fields = _read(folders[0])
    if is_locate_anything(folders[0]):
        return _from_parts(model, fields.get("vision_config", {}), fields.get("text_config", {}))
    if fields.get("model_type") in TOWERS + LANGUAGE_MODELS and "format" not in fields:
        raise UserError(f"{model} is only half of a model: give TOWER+LANGUAGE to assemble one")
    fields = FORMAT.read(folders[0])
    with at(str(folders[0] / FORMAT.manifest)):
        return validated(ModelConfig, {**fields.pop(OURS, {}), "text": fields})


def write_config(config: ModelConfig, folder: Path) -> None:
    FORMAT.write(folder, **config.text, **{OURS: config.model_dump(exclude={"text"})})


def is_locate_anything(folder: Path) -> bool:
    return _read(folder).get("model_type") == "locateanything"


def settle(model: str, asked: Architecture) -> Architecture:
    """The model's own sizes, under those that `asked` sets. A part that has been trained can't change."""
    own = read_config(model)
    sizes, changes = own.model_dump(include=set(Architecture.model_fields)), asked.model_dump(exclude_unset=True)
    before = dict(flatten(sizes))
    for key, value in flatten(changes):
        if value != before[key] and key != "max_patches" and key.startswith(own.trained_sizes):
            raise UserError(f"{model} was trained with architecture.{key}={before[key]}, not {value}: set it back")
    return Architecture(**sizes | changes | {head: sizes[head] | changes.get(head, {}) for head in get_args(Head)})


def require_head(model: str, data: Place | None = None, *, contours_for: str = "") -> None:
    """A trained head of either kind, unless `contours_for` names something that needs the contour head."""
    config = read_config(model)
    small = config.vision["model_type"] == "dinov2"
    preset = "tiny" if config.vision == TINY_CONFIG.vision else "small" if small else "paper"
    stage = 1 if config.head == "ssvg" and config.new_tokens else 2  # SSVG does not teach the added tokens.
    command = shlex.join(["contour-rl", "sft", preset, f"stage={stage}", f"model={model}", f"data={data or 'DATASET'}"])
    if config.head == "ssvg" and contours_for:
        raise UserError(f"{contours_for} needs the contour head, and {model} has the SSVG head: run {command}")
    if not config.head_steps:
        raise UserError(f"{model} has no trained contour head: run {command}")
    if config.head == "ssvg":
        require_parser()


def require_verifier(model: str) -> None:
    if (config := read_config(model)).head != "ssvg" or not config.ssvg.verify:
        raise UserError(f"{model} has no verifier: train one with contour-rl sft CONFIG head=ssvg")
    require_parser()


def _read(folder: Path) -> dict[str, Any]:
    if not (path := folder / FORMAT.manifest).is_file():
        hint = f"; did you mean {folder / 'final'}?" if (folder / "final").is_dir() else ""
        raise UserError(f"{folder} is not a model: it has no {FORMAT.manifest}{hint}")
    if not isinstance(fields := read_json(path), dict):
        raise UserError(f"{path} is not a model's config")
    return fields


def _from_parts(model: str, vision: dict[str, Any], text: dict[str, Any]) -> ModelConfig:
    for role, fields, known in (("tower", vision, TOWERS), ("language model", text, LANGUAGE_MODELS)):
        if fields.get("model_type") not in known:
            raise UserError(f"the {role} of {model} is {fields.get('model_type')}, and must be {' or '.join(known)}")
    vision, text = (
        {key: value for key, value in fields.items() if key not in LOADING_HINTS and not key.startswith("_")}
        for fields in (vision, text)
    )
    return ModelConfig(vision=vision, text=text)
