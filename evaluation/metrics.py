"""The benchmark metrics, at the annotation's resolution. A sample's masks count as their union."""

from collections.abc import Sequence
from dataclasses import dataclass

from scipy.optimize import linear_sum_assignment

from contour_rl.data import masks
from contour_rl.data.records import Prediction
from contour_rl.data.sample import Sample

Metrics = dict[str, float | None]


@dataclass(frozen=True)
class Outcome:
    """All that the metrics need to know of one prediction."""

    targets: int
    predictions: int
    intersection: int
    union: int
    matches: int
    boundary_iou: float
    box_hit: bool

    @property
    def iou(self) -> float:
        return self.intersection / max(1, self.union) if self.targets else float(not self.predictions)


def judge(sample: Sample, prediction: Prediction) -> Outcome:
    size = sample.photo.height, sample.photo.width
    predicted, truth = masks.union(prediction.masks, *size), masks.union(sample.masks, *size)
    intersection = masks.area(masks.intersection(predicted, truth))
    close = masks.iou(prediction.masks, sample.masks) >= 0.5
    one_each = len(sample.targets) == len(prediction.boxes) == 1
    return Outcome(
        targets=len(sample.targets),
        predictions=len(prediction.masks),
        intersection=intersection,
        union=masks.area(predicted) + masks.area(truth) - intersection,
        matches=int(close[linear_sum_assignment(close, maximize=True)].sum()),
        boundary_iou=masks.boundary_iou(predicted, truth) if intersection else 0.0,
        box_hit=one_each and masks.box_iou(prediction.boxes, sample.boxes).item() > 0.5,
    )


def summarise(outcomes: Sequence[Outcome]) -> Metrics:
    """Percentages, each None where no sample counts towards it. `refusal_floor` is the gIoU of always refusing."""
    targeted = [outcome for outcome in outcomes if outcome.targets]
    return {
        "samples": len(outcomes),
        "giou": _mean([outcome.iou for outcome in outcomes]),
        "ciou": _percent(sum(o.intersection for o in outcomes), sum(o.union for o in outcomes)),
        "n_acc": _mean([not outcome.predictions for outcome in outcomes if not outcome.targets]),
        "t_acc": _mean([outcome.predictions > 0 for outcome in targeted]),
        **{f"pr{level}": _mean([o.iou >= level / 100 for o in targeted]) for level in range(50, 100, 10)},
        "instance_f1": _percent(2 * sum(o.matches for o in outcomes), sum(o.targets + o.predictions for o in outcomes)),
        "boundary_iou": _mean([outcome.boundary_iou for outcome in targeted]),
        "box_prec50": _mean([outcome.box_hit for outcome in targeted if outcome.targets == 1]),
        "refusal_floor": _mean([not outcome.targets for outcome in outcomes]),
    }


def _mean(values: Sequence[float]) -> float | None:
    return _percent(sum(values), len(values))


def _percent(part: float, whole: float) -> float | None:
    return 100 * part / whole if whole else None
