"""The work that is modelled. Each case builds a worker, and gives a function that runs it on some samples."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, count
from unittest import mock

from contour_rl.cluster import roles
from contour_rl.cluster.config import RunConfig, SftRun, TrainRun
from contour_rl.data import workload
from contour_rl.data.records import Chunk
from contour_rl.data.sample import Sample
from contour_rl.policy import Segmenter
from contour_rl.policy.checkpoint import load_for_inference
from contour_rl.policy.inference import predict
from contour_rl.policy.model import Policy
from contour_rl.reward.code import Code
from contour_rl.reward.worker import RewardWorker
from contour_rl.scripts.configs import load_config

Work = Callable[[list[Sample]], None]
H100_GIB = 79.2
SMALL_CARD_GIB = 23.6
"""This is what torch sees of a 24 GB card."""


@dataclass(frozen=True)
class Case:
    title: str
    build: Callable[["Case"], Work]
    groups: int = 16
    expressions_per_photo: int = 1
    boxes: int = 2
    side: int = 640
    square: bool = False
    card_gib: float = H100_GIB

    @property
    def model(self) -> str:
        return f"random-paper-{self.boxes}"

    def samples(self, split: str) -> list[Sample]:
        """Each `split` has other photos and expressions, in the same mix of sizes."""
        photo_count = self.groups // self.expressions_per_photo
        with mock.patch.object(workload, "SIZES", ((640, 640),) if self.square else workload.SIZES):
            photos = workload.photos(photo_count, self.expressions_per_photo, self.boxes, self.side, split=split)
            return list(chain.from_iterable(photos))


def configure(kind: type[RunConfig], preset: str, model: str) -> RunConfig:
    """The model gives no credit for fusion, so nothing is compiled."""
    return load_config(kind, preset, [f"model={model}", "data=/unused", "cluster.address=none", "compile=false"])


def rl_step(case: Case) -> Work:
    config = configure(TrainRun, "paper", case.model)
    rule = Code.named("contour_rl.cluster.baseline:never_zero")  # Random weights would earn no learning signal.
    worker = roles.learner(config, case.model, 0, 1, "", rule)
    scorer = RewardWorker(config.scoring, config.grpo.estimator)
    steps = count(1)

    def work(samples: list[Sample]) -> None:
        step = next(steps)
        groups, views = worker.roll_out(Chunk(step, 0, samples))
        metrics = worker.update(step, [(groups, views, scorer.score(groups))]).means()
        worker.load(step)
        _require("groups", len(groups), len(samples))
        expected = {"signal/grounding": 1, "signal/contours": 1, "rollout/boxes": case.boxes, "learner/skipped": 0}
        for name, value in expected.items():
            _require(name, metrics[name], value)

    return work


def supervised_step(case: Case) -> Work:
    """These are early steps of stage II, in which the language model trains too."""
    worker = roles.learner(configure(SftRun, "paper", case.model), case.model, 0, 1, "")
    steps = count(1)

    def work(samples: list[Sample]) -> None:
        step = next(steps)
        metrics = worker.update(step, [Chunk(step, 0, samples)]).means()
        _require("learner/skipped", metrics["learner/skipped"], 0)

    return work


def evaluation(case: Case) -> Work:
    policy = _tuned_policy(case)

    def work(samples: list[Sample]) -> None:
        for prediction in predict(policy, samples):
            _require("boxes", len(prediction.boxes), case.boxes)

    return work


def segmenter(case: Case) -> Work:
    model = Segmenter(_tuned_policy(case))

    def work(samples: list[Sample]) -> None:
        for sample in samples:
            _require("boxes", len(model.predict(sample.photo.decode(), sample.expression).boxes), case.boxes)

    return work


def _tuned_policy(case: Case) -> Policy:
    """It is loaded as `eval` and `Segmenter.from_pretrained` load theirs, and has an adapter as a trained one does."""
    policy = load_for_inference(case.model)
    policy.add_adapter()
    return policy


def _require(name: str, found: float, expected: float) -> None:
    if found != expected:
        raise RuntimeError(f"the case skipped some of its work: {name} is {found}, not {expected}")


def _largest(title: str, build: Callable[[Case], Work]) -> Case:
    title = f"{title} with 16 boxes and 1280 px square photos"
    return Case(title, build, boxes=16, side=1280, square=True, card_gib=SMALL_CARD_GIB)


CASES = {
    "step_1": Case("An RL step at 1 expression a photo", rl_step),
    "step_4": Case("An RL step at 4 expressions a photo", rl_step, expressions_per_photo=4),
    "segmenter": Case("Segmenter.predict", segmenter, groups=1),
    "largest": _largest("An RL step", rl_step),
    "largest_sft": _largest("A stage II step", supervised_step),
    "largest_eval": _largest("Evaluation", evaluation),
}
