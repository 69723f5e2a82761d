"""Gathering judged predictions by split."""

import heapq
from collections.abc import Sequence

from contour_rl.data.answers import MAX_BOXES
from contour_rl.data.records import Prediction
from contour_rl.data.sample import Sample
from contour_rl.evaluation.metrics import Metrics, Outcome, summarise

WORST_CASES = 18
PAPER = {("grefcoco/val", 14_229): 83.5, ("grefcoco/testA", 19_200): 80.3, ("grefcoco/testB", 16_063): 74.4}
"""ContourVLA's gIoU, by split and its full size."""
PROTOCOL = (
    "The paper trains on the four training splits. We leave out every photo that is in an imported evaluation "
    "split, so we train on fewer. Both score masks at the photo's full size; figures from ReLA's evaluator are at "
    "480x480."
)


class Report:
    def __init__(self, splits: Sequence[str]) -> None:
        self._outcomes: dict[str, list[Outcome]] = {split: [] for split in splits}
        self._worst: dict[str, list[tuple[float, float, int, Sample, Prediction]]] = {split: [] for split in splits}

    def add(self, sample: Sample, prediction: Prediction, outcome: Outcome) -> None:
        outcomes, worst = self._outcomes[sample.split], self._worst[sample.split]
        outcomes.append(outcome)
        wrong_share = (outcome.union - outcome.intersection) / (sample.photo.width * sample.photo.height)
        push = heapq.heappush if len(worst) < WORST_CASES else heapq.heappushpop
        push(worst, (-outcome.iou, wrong_share, -len(outcomes), sample, prediction))

    def metrics(self) -> dict[str, Metrics]:
        return {split: summarise(outcomes) for split, outcomes in self._outcomes.items()}

    def worst(self, split: str) -> list[tuple[Sample, Prediction, float]]:
        """With their IoU, lowest first. Among equals, the case with more of its photo wrong comes first."""
        return [(sample, found, -key) for key, _, _, sample, found in sorted(self._worst[split], reverse=True)]

    def beside_the_paper(self) -> list[str]:
        """Only a whole split can be compared."""
        sizes = ((split, len(outcomes)) for split, outcomes in self._outcomes.items())
        lines = [f"The paper reports {PAPER[key]} gIoU on {key[0]}." for key in sizes if key in PAPER]
        return [*lines, PROTOCOL] if lines else []

    def beyond_the_grammar(self) -> list[str]:
        counts = {split: sum(o.targets > MAX_BOXES for o in outcomes) for split, outcomes in self._outcomes.items()}
        return [
            f"In {split}, {count:,} expressions have more targets than the {MAX_BOXES} that an answer holds. "
            "They are scored against all of them."
            for split, count in counts.items()
            if count
        ]
