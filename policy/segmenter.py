"""Prediction from Python."""

import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import overload

import numpy as np
import torch
from PIL import Image

from contour_rl.data.images import photos_in, read_photo
from contour_rl.data.sample import clean_expression
from contour_rl.data.segmentation import AT_LIMIT, Segmentation
from contour_rl.policy.checkpoint import load_for_inference
from contour_rl.policy.inference import answer
from contour_rl.policy.manifest import require_head
from contour_rl.policy.model import Policy
from contour_rl.policy.packing import Query

EXPRESSIONS_PER_PASS = 32
"""Attention over a pass grows with its square."""
Name = str | os.PathLike[str]
Picture = Name | Image.Image | np.ndarray


class Segmenter:
    """Outlines every object that a phrase refers to."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    @classmethod
    def from_pretrained(cls, checkpoint: Name, device: str | torch.device | None = None) -> "Segmenter":
        """`checkpoint` is a folder, a hub name or `tiny`. By default it runs on a GPU, in bf16, if there is one."""
        require_head(os.fspath(checkpoint))
        return cls(load_for_inference(os.fspath(checkpoint), device))

    @overload
    def predict(self, image: Picture, expression: str) -> Segmentation: ...  # type: ignore[overload-overlap]

    @overload
    def predict(self, image: Picture, expression: Sequence[str]) -> list[Segmentation]: ...

    @torch.no_grad()
    def predict(self, image: Picture, expression: str | Sequence[str]) -> Segmentation | list[Segmentation]:
        """`image` is a file, a Pillow image or an RGB array. A list of expressions shares one pass over it."""
        texts = list(map(clean_expression, [expression] if isinstance(expression, str) else expression))
        with self.policy.autocast():
            (view,) = self.policy.vlim.view({"photo": lambda: read_photo(image)}).values()
        results = []
        for start in range(0, len(texts), EXPRESSIONS_PER_PASS):
            queries = [Query(view, text) for text in texts[start : start + EXPRESSIONS_PER_PASS]]
            for query, prediction in zip(queries, answer(self.policy, queries), strict=True):
                results.append(Segmentation.of(query.expression, view.size, prediction))
                if results[-1].at_limit:
                    warnings.warn(f"{query.expression!r}: {AT_LIMIT}", stacklevel=3)
        return results[0] if isinstance(expression, str) else results

    def predict_folder(
        self, folder: Name, expression: str | Sequence[str]
    ) -> Iterator[tuple[Path, Segmentation | list[Segmentation]]]:
        """Each photo in a folder, with its result. `frame2` comes before `frame10`."""
        return ((path, self.predict(path, expression)) for path in photos_in(Path(folder)))
