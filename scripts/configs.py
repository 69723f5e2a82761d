"""From a preset or a YAML file, and `key=value` overrides, to a validated config."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from contour_rl.cluster.config import RunConfig, SftRun, TrainRun
from contour_rl.data.errors import UserError
from contour_rl.data.s3 import Place
from contour_rl.data.settings import flatten
from contour_rl.policy import names
from contour_rl.policy.manifest import read_config

PRESETS = Path(__file__).with_name("presets")
REQUIRED = "???"
"""In a preset, a value that the user must give."""
Config = TypeVar("Config", SftRun, TrainRun)


def load_config(kind: type[Config], source: str, overrides: Sequence[str] = ()) -> Config:
    """Overrides beat the file, which beats the preset that it names, which beats the defaults."""
    presets = sorted(path.stem for path in PRESETS.glob("*.yaml"))
    if source in presets:
        given = {"preset": source}
    elif Path(source).is_file():
        given = dict(flatten(read_yaml(Path(source))))
    else:
        raise UserError(f"{source} is neither a YAML file nor a preset; the presets are: {', '.join(presets)}")
    changes = dict(map(_parse_override, overrides))
    given = _for_stage(given, kind, given | changes) | changes
    if (preset := given.pop("preset", None)) is not None:
        if preset not in presets:
            raise UserError(f"preset: there is no {preset!r}; the presets are: {', '.join(presets)}")
        base = _for_stage(dict(flatten(read_yaml(PRESETS / f"{preset}.yaml"))), kind, given)
        given = _for_model(base, given.get("model")) | given
    try:
        config = kind.model_validate(_nest(given, kind))
    except ValidationError as error:
        raise UserError("\n".join(map(_explain, error.errors()))) from None
    return _with_absolute_paths(config)


def _for_stage(values: Mapping[str, Any], kind: type[RunConfig], given: Mapping[str, Any]) -> dict[str, Any]:
    """A file may have a section for each stage and for the SSVG head, as the presets do."""
    own = "stage1." if str(given.get("stage")) == "1" else "stage2."
    own = "train." if kind is TrainRun else "ssvg." if given.get("head") == "ssvg" else own
    common = {
        key: value for key, value in values.items() if not key.startswith(("stage1.", "stage2.", "ssvg.", "train."))
    }
    return common | {key.removeprefix(own): value for key, value in values.items() if key.startswith(own)}


def _for_model(preset: dict[str, Any], model: object) -> dict[str, Any]:
    """A preset sizes only the parts that the model has not trained yet."""
    trained: tuple[str, ...] = ()
    if model not in (None, preset.get("model")) and any(key.startswith("architecture.") for key in preset):
        with suppress(UserError):  # The run says what is wrong with it.
            trained = tuple(f"architecture.{start}" for start in read_config(str(model)).trained_sizes)
    return {key: value for key, value in preset.items() if not key.startswith(trained)}


def fields(kind: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """A config's fields under their dotted keys."""
    for name, field in kind.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from fields(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


class _Loader(yaml.CBaseLoader):
    """Leaves every value as text, for the schema to read: YAML's own rules make `1e-5` text and `010` eight."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def read_yaml(path: Path, *, typed: bool = False) -> dict[str, Any]:
    try:
        content = yaml.load(path.read_bytes(), yaml.CSafeLoader if typed else _Loader) or {}
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = ", such as a tab: indent with spaces" if "cannot start" in str(error.problem) else ""
        hint = "; it has a no-break space: retype that" if "\xa0".encode() in path.read_bytes() else hint
        raise UserError(f"{path}, line {line}: {error.problem}{hint}") from None
    except yaml.YAMLError:
        raise UserError(f"{path} is not Unicode text: save it as UTF-8") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold lines of the form `key: value`")
    return content


def _parse_override(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise UserError(f"{text!r} is not of the form key=value")
    return key, value


def _nest(given: Mapping[str, Any], kind: type[RunConfig]) -> dict[str, Any]:
    known = dict(fields(kind))
    nested: dict[str, Any] = {}
    for key, value in given.items():
        if value == REQUIRED:
            raise UserError(f"{key} is not set: add {key}=...")
        if isinstance(value, str) and value.startswith(("\u201c", "\u2018")):
            raise UserError(f"{key}: {value} is in curly quotes, which would become part of it: use straight ones")
        table, _, entry = key.partition(".")
        if entry and table in known and isinstance(known[table].default, dict):
            *sections, name = table, entry  # An entry's name is the user's, dots and all.
        elif key in known:
            *sections, name = key.split(".")
            if isinstance(known[key].default, tuple) and isinstance(value, str):
                value = re.findall(r"[^][,\s]+", value)
        else:
            raise UserError(_unknown(key, list(known)))
        if not isinstance(inner := reduce(lambda outer, part: outer.setdefault(part, {}), sections, nested), dict):
            raise UserError(f"{table} is set twice")
        inner[name] = None if value in ("", "~", "null") else value
    return nested


def _unknown(key: str, known: Sequence[str]) -> str:
    for command, other in (("sft", SftRun), ("train", TrainRun)):
        if key in dict(fields(other)):
            return f"{key} is a key of `contour-rl {command}` only"
    related = [name for name in known if name.startswith(f"{key}.") or name.endswith(f".{key}")]
    nearest = related or difflib.get_close_matches(key, known, n=1, cutoff=0)
    return f"unknown key {key}: did you mean {' or '.join(nearest)}?"


def _explain(error: Mapping[str, Any]) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "missing":
        return f"{key} is not set: add {key}=..., or start from a preset"
    if key == "cluster.address":
        return f"{key} must be local, none, auto or HOST:PORT, not {error['input']!r}; a URL is for contour-rl submit"
    if error["type"] == "value_error":
        return f"{key}: {error['ctx']['error']}".removeprefix(": ")
    return f"{key}: {error['msg'].replace('Input', 'the value', 1)}, not {error['input']!r}"


def absolute(location: Place) -> Place:
    return location.resolve() if isinstance(location, Path) else location


def _with_absolute_paths(config: Config) -> Config:
    """So that the run's own config.yaml means the same from any directory."""
    data = config.data and absolute(config.data)
    changes: dict[str, object] = {"out": absolute(config.out), "data": data, "model": names.absolute(config.model)}
    if isinstance(config, TrainRun) and (verifier := config.scoring.verifier):
        changes["scoring"] = config.scoring.model_copy(update={"verifier": names.absolute(verifier)})
    return config.model_copy(update=changes)
