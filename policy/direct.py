"""Running the SSVG head: prediction with no decoding, and the verifier's opinion of anyone's boxes."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from contour_rl.data import masks
from contour_rl.data.records import Evidence, Prediction
from contour_rl.data.syntax import Parse
from contour_rl.policy.model import Policy
from contour_rl.policy.packing import Query
from contour_rl.policy.phrases import Phrases
from contour_rl.policy.ssvg import Refined
from contour_rl.policy.vlim import Reading


def refine(
    policy: Policy, reading: Reading, parses: Sequence[Parse], chosen: Sequence[int] | None = None
) -> tuple[Refined, Phrases]:
    """For all of the reading's queries, or for those `chosen`, which may repeat."""
    chosen = range(len(parses)) if chosen is None else chosen
    packed, phrases = reading.packed, Phrases.of(policy.vlim, reading, parses, chosen)
    images = [reading.image_states(policy.vlim.grid_block, row) for row in range(len(packed.views))]
    return policy.ssvg.refine(images, packed.views, [packed.rows[index] for index in chosen], phrases), phrases


@torch.no_grad()
def segment(policy: Policy, queries: Sequence[Query], parses: Sequence[Parse]) -> list[Prediction]:
    """An empty mask means no target."""
    head, predictions = policy.ssvg, []
    with policy.autocast():
        refined, phrases = refine(policy, policy.vlim(queries), parses)
        boxes, logits = head(refined, phrases)
        cosines = head.verifier.similarity(refined.plain, boxes, phrases).tolist() if head.verifier else None
    maps, boxes = torch.stack([refined.subject_map, refined.context_map], dim=1).cpu().numpy(), boxes.clamp(0, 1).cpu()
    for index, (query, parse) in enumerate(zip(queries, parses, strict=True)):
        view = query.view
        mask = _mask(head.to_picture(logits[index], view.grid), view.size)
        found = [mask] if masks.area(mask) else []
        subject, context = maps[index, :, : len(view.features)].reshape(2, *view.grid)
        evidence = Evidence(
            parse.words(query.expression), subject, context, cosines[index] if cosines and found else None
        )
        predictions.append(Prediction(boxes[index : index + len(found)].double().numpy(), found, [], evidence))
    return predictions


@torch.no_grad()
def verify(policy: Policy, reading: Reading, parse: Parse, boxes: np.ndarray) -> np.ndarray:
    """The verifier's cosine for each box, as fractions of the photo, of a reading of one query."""
    assert policy.ssvg.verifier is not None
    with policy.autocast():
        refined, phrases = refine(policy, reading, [parse], [0] * len(boxes))
        given = torch.from_numpy(boxes).to(policy.device, torch.float32)
        return policy.ssvg.verifier.similarity(refined.plain, given, phrases).cpu().numpy()


def _mask(logits: Tensor, size: tuple[int, int]) -> masks.Rle:
    """Enlarged on its side, since runs go down the columns."""
    return masks.encode(
        (F.interpolate(logits.T.contiguous()[None, None], size, mode="bilinear")[0, 0] > 0).cpu().numpy().T
    )
