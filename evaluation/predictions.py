"""Predictions as a file: one JSON object a line, with a sample's id, its masks as COCO RLE, and its boxes."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict

from contour_rl.data import masks
from contour_rl.data.errors import UserError, at
from contour_rl.data.jsonlines import parse_record, record_texts, validated
from contour_rl.data.records import Prediction
from contour_rl.data.sample import Sample


class Line(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)

    id: str
    masks: list[Any]
    boxes: list[tuple[float, float, float, float]] | None = None


def to_line(sample: Sample, prediction: Prediction) -> str:
    boxes = (prediction.boxes * sample.scale).round(6).tolist()
    return json.dumps({"id": sample.id, "masks": list(map(masks.to_json, prediction.masks)), "boxes": boxes}) + "\n"


class PredictionFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.unused: dict[str, tuple[str, Line]] = {}
        """By id: where the prediction stands, and what it says."""
        self.blank = 0
        """Predictions taken so far whose masks are all empty."""
        for _, place, text in record_texts(path):
            with at(place):
                line = validated(Line, parse_record(text))
                if self.unused.setdefault(line.id, (place, line))[1] is not line:
                    raise UserError(f"the id {line.id} is used twice")

    def take(self, sample: Sample) -> Prediction:
        """Where a line has no boxes, they are the tight boxes of its masks."""
        if sample.id not in self.unused:
            raise UserError(f'{self._path} has no line for the id {sample.id}; for no target, give "masks": []')
        place, line = self.unused.pop(sample.id)
        with at(place):
            found = [masks.from_json(mask, sample.photo.height, sample.photo.width) for mask in line.masks]
        self.blank += bool(found) and not any(map(masks.area, found))
        boxes = list(map(masks.bounds, found)) if line.boxes is None else line.boxes
        return Prediction(np.reshape(boxes, (-1, 4)) / sample.scale, found, [])
