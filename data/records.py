"""What the stages hand over. An instance is one box of one answer; a group lists them answer by answer."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import numpy as np

from contour_rl.data.answers import Answer, box_count
from contour_rl.data.masks import Rle
from contour_rl.data.sample import Sample
from contour_rl.data.tally import Tally

if TYPE_CHECKING:
    import pyarrow as pa

Estimator = Literal["shared", "paired", "vertex"]


@dataclass(frozen=True)
class Chunk:
    """A fixed share of a step's work. Its samples fill the slots from `first_slot` on."""

    step: int
    first_slot: int
    samples: list[Sample]


@dataclass(frozen=True)
class Rollout:
    answer: Answer
    log_probs: np.ndarray
    """Of the answer's decisions, from the worker's own torch pass under the weights that sampled it."""
    engine_log_probs: np.ndarray
    """The same, as the engine that sampled it reported them."""
    injected: bool = False
    """Whether it is a refusal put in the place of a sampled answer."""


@dataclass(frozen=True)
class Contours:
    """The trajectories of a group's instances. The vertex axis is padded to the model's largest ring."""

    vertex_counts: np.ndarray
    actions: np.ndarray
    """[instances, cycles, vertices, chunk, 2]"""
    log_probs: np.ndarray
    """[instances, cycles, vertices, chunk]"""
    routes: np.ndarray
    """[instances, cycles, layers]"""
    sampled: np.ndarray
    """The final rings as fractions of the photo, [instances, vertices, 2]."""
    calm: np.ndarray
    """The same for noise-free actions."""

    @classmethod
    def empty(cls, cycles: int, vertices: int, chunk: int, layers: int) -> "Contours":
        decisions, rings = (0, cycles, vertices, chunk), np.zeros((0, vertices, 2), np.float32)
        actions, log_probs = np.zeros((*decisions, 2), np.float32), np.zeros(decisions, np.float32)
        return cls(np.zeros(0, int), actions, log_probs, np.zeros((0, cycles, layers), int), rings, rings)


@dataclass(frozen=True)
class Group:
    sample: Sample
    version: int
    """The step after which the weights that made it were published."""
    rollouts: list[Rollout]
    contours: Contours

    @property
    def spans(self) -> list[slice]:
        """The instances of each rollout."""
        counts = [box_count(rollout.answer) for rollout in self.rollouts]
        return [slice(end - count, end) for count, end in zip(counts, np.cumsum(counts).tolist(), strict=True)]

    def without_actions(self) -> "Group":
        """All that a reward reads, and much smaller."""
        return replace(self, contours=replace(self.contours, actions=np.zeros(0), log_probs=np.zeros(0)))


@dataclass(frozen=True)
class Score:
    """A group's rewards: from the sampled contours for the `shared` estimator, and from the calm ones otherwise."""

    rewards: np.ndarray
    """[rollouts]"""
    credits: np.ndarray
    """[instances]"""
    counted: np.ndarray
    """[instances]: whether it overlaps a target, or its noise changed a term."""
    gains: np.ndarray
    """The credit that the noise earned: [instances, vertices] where that is known by vertex, or [instances, 1]."""
    terms: np.ndarray
    """[rollouts, terms], before weighting."""
    plan: np.ndarray
    """[instances, targets], of the first term that has one."""
    known_range: float
    """That of the built-in terms together."""
    from_users: np.ndarray
    """[rollouts]: the part of the rewards that the other terms gave, whose range nobody has stated."""


@dataclass(frozen=True)
class Failure:
    """Why a group has no score. It is not trained on."""

    kind: str
    """The same for failures that need showing only once."""
    text: str
    in_set_up: bool = False


@dataclass(frozen=True)
class Report:
    """What the driver is told of a scored chunk."""

    tally: Tally
    failures: list[Failure]
    answer_tokens: int
    rollouts: "pa.Table"
    """Rows for the log."""


@dataclass(frozen=True)
class Evidence:
    """How the SSVG head came to its prediction."""

    parse: dict[str, str]
    """The words of the subject, the context and the object."""
    subject_map: np.ndarray
    """From 0 to 1, for each image token: [rows, columns]."""
    context_map: np.ndarray
    confidence: float | None
    """The verifier's cosine, if there is a verifier and a box."""


@dataclass(frozen=True)
class Prediction:
    boxes: np.ndarray
    """[instances, 4], as fractions of the photo."""
    masks: list[Rle]
    paths: list[np.ndarray]
    """Each contour from the ellipse on, [1 + steps, vertices, 2], as fractions of the photo."""
    evidence: Evidence | None = None
    """The SSVG head gives this, and no paths."""
