"""Files of JSON records, as editors, shells and spreadsheets save them."""

import csv
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from contour_rl.data.errors import UserError
from contour_rl.data.folders import read_json

Record = TypeVar("Record", bound=BaseModel)


def record_texts(path: Path) -> Iterator[tuple[int, str, str]]:
    """Each record's number, its place in words, and its text.

    A record is a line, an object that an editor has spread over lines, or an item of the one array in the file.
    """
    lines = _lines(path)
    for index, (number, text) in enumerate(lines):
        if index == 0 and text.startswith("["):
            items = enumerate(read_json(path), start=1)
            yield from ((number, f"{path}, record {number}", json.dumps(item)) for number, item in items)
            return
        parts = [text]
        while text == "{" and parts[-1] != "}" and (following := next(lines, None)):
            parts.append(following[1])
        yield number, f"{path}, line {number}", " ".join(parts)


def parse_record(text: str) -> dict[str, Any]:
    """A field that is NaN, as pandas writes an empty cell, is left out."""
    try:
        if text.startswith('"'):  # A spreadsheet has quoted the line, and perhaps cut it at its commas.
            text = ",".join(next(csv.reader([text])))
        fields = from_json(text.rstrip(","))
    except (ValueError, csv.Error) as error:
        reason = "it has curly quotes" if "\u201c" in text else str(error).replace("at line 1 column", "at column")
        raise UserError(f"each line must be one whole JSON object ({reason})") from None
    if not isinstance(fields, dict):
        raise UserError("each line must be one whole JSON object")
    return {key: value for key, value in fields.items() if value == value}


def validated(kind: type[Record], fields: Any) -> Record:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    try:
        with path.open(encoding=encoding) as file:
            for number, line in enumerate(file, start=1):
                text = line.lstrip("\ufeff").rstrip()  # Files that were joined have a byte-order mark at each seam.
                if text.strip(", \t"):
                    yield number, text
    except UnicodeDecodeError:
        raise UserError(f"{path} is not Unicode text: save it as UTF-8") from None
