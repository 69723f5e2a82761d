"""A reward as users write it: terms with weights, such as `dect + 0.5 * reward.py:compact`."""

import math
import re
from dataclasses import asdict, dataclass
from typing import Any

from contour_rl.reward.code import Code

BUILT_IN = ("dect", "hungarian", "dect_no_dustbin", "union_iou", "box_iou", "boundary_iou", "count", "vscv")
VSCV, NO_VERIFIER = Code("", "vscv"), "the term vscv needs a run whose scoring.verifier is a model with the SSVG head"
TERM = re.compile(
    rf"""\s* (?P<signs>[-+\s]*) (?:(?P<weight>[\d.]+(?:[eE][-+]?\d+)?) \s* \* \s*)?
    (?P<code>(?:{"|".join(BUILT_IN)})(?=\s*(?:\+|-\s|-[\d.]+\s*\*|$)) | [^:*]+:\w+) \s* (?=[-+]|$)""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Reward:
    weights: tuple[float, ...] = (1.0,)
    terms: tuple[Code, ...] = (Code("", "dect"),)

    def __str__(self) -> str:
        pairs = zip(self.weights, self.terms, strict=True)
        return " + ".join(str(term) if weight == 1 else f"{weight!r} * {term}" for weight, term in pairs)

    @classmethod
    def parse(cls, spec: str) -> "Reward":
        terms: list[Code] = []
        weights, position = [], 0
        while position < len(spec) or not terms:
            if not (match := TERM.match(spec, position)):
                raise ValueError(
                    f"{spec[position:].strip()!r} is not a term: give file.py:function, module:function or one of "
                    f"{', '.join(BUILT_IN)}, and join terms as in `dect + 0.5 * count`"
                )
            weights.append((-1) ** match["signs"].count("-") * float(match["weight"] or 1))
            terms.append(Code.named(match["code"]))
            position = match.end()
        if not all(map(math.isfinite, weights)) or not any(weights):
            raise ValueError("the weights must be finite, and not all zero")
        return cls(tuple(weights), tuple(terms))

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Reward":
        return cls(tuple(fields["weights"]), tuple(Code(**term) for term in fields["terms"]))

    def to_json(self) -> dict[str, Any]:
        return {"spec": str(self), **asdict(self)}

    def captured(self) -> "Reward":
        return Reward(self.weights, tuple(term.captured() for term in self.terms))

    @property
    def labels(self) -> list[str]:
        """The terms' names in the logs."""
        names = [term.name for term in self.terms]
        return [name + (f"_{index}" if names.count(name) > 1 else "") for index, name in enumerate(names)]
