"""Parsed expressions as the SSVG head reads them: a batch of tokens, with a mask for each part of the parse."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from contour_rl.data.syntax import Parse, Span
from contour_rl.policy.layers import masked_mean, take
from contour_rl.policy.prompt import Branch
from contour_rl.policy.vlim import Reading, Vlim


def tokens_of(branch: Branch, span: Span) -> list[int]:
    """Those of the expression's tokens that spell any of the characters."""
    return [index for index, (start, end) in enumerate(branch.offsets) if max(start, span[0]) < min(end, span[1])]


@dataclass(frozen=True)
class Phrases:
    states: Tensor
    """After the last block, [expressions, tokens, width]."""
    embeddings: Tensor
    """Before the first, detached."""
    real: Tensor
    """[expressions, tokens], as are the other masks."""
    subject: Tensor
    context: Tensor
    object: Tensor

    @classmethod
    def of(cls, vlim: Vlim, reading: Reading, parses: Sequence[Parse], chosen: Sequence[int]) -> "Phrases":
        """The `chosen` queries of the reading. There is a parse for each of its queries."""
        packed = reading.packed
        places = np.full((len(chosen), max(map(len, packed.expression_places))), -1)
        parts = np.zeros((3, *places.shape), bool)
        for row, index in enumerate(chosen):
            branch, parse = vlim.prompter.branch(packed.queries[index].expression), parses[index]
            places[row, : len(branch.offsets)] = packed.expression_places[index]
            for part, span in zip(parts, (parse.subject, parse.context, parse.object), strict=True):
                part[row, tokens_of(branch, span)] = True
        parts[1:] &= ~parts[0]  # One token may spell the end of the subject and more.
        where, masks = (torch.from_numpy(array).to(vlim.device) for array in (places, parts))
        return cls(
            take(reading.final, where).float(), vlim.words(packed.ids[where]).detach().float(), where >= 0, *masks
        )

    def target(self, mask: Tensor) -> Tensor:
        """The direction of the masked tokens' mean embedding."""
        return F.normalize(masked_mean(self.embeddings, mask), dim=-1)
