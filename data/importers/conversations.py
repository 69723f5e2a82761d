"""LocateAnything's fine-tuning JSONL. It has boxes only, so it serves stage I."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from contour_rl.data import answers
from contour_rl.data.errors import UserError
from contour_rl.data.importers.entry import Entry, PhotoFile
from contour_rl.data.importers.job import Job
from contour_rl.data.sample import Target, clean_expression

PART = re.compile(r"<ref>(.*?)</ref>|<box>(.*?)</box>", re.DOTALL)
COORDINATES = re.compile(r"(\s*<(1000|\d{1,3})>)+\s*")
ASKED = re.compile(r"following description: (.*?)\.?\s*$", re.DOTALL)


def read_conversation(
    job: Job, fields: dict[str, Any], place: str, id_: str, split: str, find: Callable[[str], PhotoFile]
) -> list[Entry]:
    """One entry for each label of each answer."""
    images = fields.get("image") or fields.get("image_list") or []
    images = [images] if isinstance(images, str) else images
    if len(images) != 1:
        job.skip("conversations that are not about one photo", place)
        return []
    photo, question = find(images[0]), ""
    entries: list[Entry] = []
    for turn in fields["conversations"]:
        if turn["from"] != "gpt":
            question = turn["value"]
            continue
        if not (labels := _boxes_by_label(turn["value"], question)):
            job.skip("answers with no box", place)
        for label, boxes in labels.items():
            if any(len(box) == 2 for box in boxes):
                job.skip("labels given as points", place)
            elif not label.strip():
                job.skip("answers whose boxes have no label", place)
            else:
                corners = answers.to_boxes(tuple(s for box in boxes for s in (answers.OPEN, *box, answers.CLOSE)))
                found = tuple(Target(tuple(box), None) for box in (corners * np.tile(photo.size, 2)).tolist())
                entries.append(Entry(f"{id_}/{len(entries) + 1}", photo, clean_expression(label), split, found))
    return entries


def _boxes_by_label(answer: str, question: str) -> dict[str, list[list[int]]]:
    """A label may be followed by several boxes, or be repeated for each. Boxes with none answer the question."""
    asked = ASKED.search(question)
    label = asked[1] if asked and "</c>" not in question else ""
    labels: dict[str, list[list[int]]] = {}
    parts = list(PART.finditer(answer))
    if answer.count("<box>") != sum(part[2] is not None for part in parts):
        raise UserError("a <box> is never closed")
    for part in parts:
        if part[1] is not None:
            label = part[1]
            continue
        boxes, values = labels.setdefault(label, []), [int(value) for value in re.findall(r"\d{1,9}", part[2])]
        if COORDINATES.fullmatch(part[2]) and len(values) in (2, 4):
            boxes.append(values)
        elif part[2].strip().lower() != "none":
            raise UserError(f"a box must hold None, or two or four values from <0> to <1000>, not {part[2][:40]!r}")
    return labels
