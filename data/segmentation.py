"""What a user gets back for one expression about one photo."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from contour_rl.data import masks, outlines
from contour_rl.data.answers import MAX_BOXES
from contour_rl.data.masks import Rle
from contour_rl.data.records import Evidence, Prediction

AT_LIMIT = f"an answer holds at most {MAX_BOXES} objects, so there may be more"


@dataclass(frozen=True, eq=False)
class Segmentation:
    """Coordinates are (x, y) pixels of the photo as it is displayed. With no target there are no instances."""

    expression: str
    size: tuple[int, int]
    """The photo's width and height."""
    boxes: np.ndarray
    """[instances, 4]: x1, y1, x2, y2."""
    rles: list[Rle] = field(repr=False)
    """Each instance's mask, as pycocotools takes it."""
    steps: list[np.ndarray] = field(repr=False)
    """Each contour from the ellipse on, [1 + steps, vertices, 2]. The SSVG head has none."""
    evidence: Evidence | None = field(default=None, repr=False)
    """From the SSVG head."""

    @classmethod
    def of(cls, expression: str, size: tuple[int, int], prediction: Prediction) -> "Segmentation":
        steps = [path * size for path in prediction.paths]
        return cls(expression, size, prediction.boxes * np.tile(size, 2), prediction.masks, steps, prediction.evidence)

    def __len__(self) -> int:
        return len(self.boxes)

    @property
    def at_limit(self) -> bool:
        """Whether the answer is full, so that the photo may hold more of these objects."""
        return len(self) == MAX_BOXES

    @property
    def confidence(self) -> float | None:
        """The cosine between the subject and what SSVG's verifier makes of the box."""
        return self.evidence.confidence if self.evidence else None

    @cached_property
    def polygons(self) -> list[np.ndarray]:
        """Each instance's final contour, [vertices, 2]. The parts of an SSVG mask are joined into one ring."""
        if self.evidence:
            return [outlines.bridge(outlines.trace(masks.decode(rle))) for rle in self.rles]
        return [path[-1] for path in self.steps]

    @property
    def masks(self) -> np.ndarray:
        """[instances, height, width], boolean."""
        return masks.decode_all(self.rles, *self.size[::-1])

    @property
    def mask(self) -> np.ndarray:
        """The union of the masks, [height, width]."""
        return masks.decode(masks.union(self.rles, *self.size[::-1]))

    def to_json(self) -> dict[str, Any]:
        """Polygons and masks are in COCO's forms."""
        return {
            "expression": self.expression,
            "width": self.size[0],
            "height": self.size[1],
            "boxes": self.boxes.round(2).tolist(),
            "polygons": [polygon.ravel().round(2).tolist() for polygon in self.polygons],
            "masks": list(map(masks.to_json, self.rles)),
            "at_limit": self.at_limit,
            **({"confidence": self.confidence, "parse": self.evidence.parse} if self.evidence else {}),
        }
