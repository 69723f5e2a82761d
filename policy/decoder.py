"""The built-in decoder. A photo's answers all attend to one cached copy of the photo and of their expression."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from contour_rl.data.answers import END, MAX_LENGTH, NONE, OPEN, REFUSAL, Answer, decisions
from contour_rl.policy.packing import Query, pack
from contour_rl.policy.vlim import Vlim


@dataclass(frozen=True)
class Decoded:
    answer: Answer
    log_probs: np.ndarray
    """Of the answer's decisions."""


def sample(vlim: Vlim, queries: Sequence[Query], uniforms: np.ndarray, temperature: float) -> list[list[Decoded]]:
    """Answers to each query. `uniforms`, [queries, answers, MAX_LENGTH], is all the randomness there is."""
    count = uniforms.shape[1]
    decoded = _decode(vlim, queries, count, temperature, torch.from_numpy(uniforms).flatten(0, 1).to(vlim.device))
    return [decoded[start : start + count] for start in range(0, len(decoded), count)]


def greedy(vlim: Vlim, queries: Sequence[Query]) -> list[Answer]:
    return [decoded.answer for decoded in _decode(vlim, queries, count=1, temperature=1.0, uniforms=None)]


def likeliest(log_probs: Tensor) -> Tensor:
    """Argmax, except that `None` must beat all the coordinates together, not just each of them."""
    scores = log_probs.clone()
    scores[:, NONE].masked_fill_(log_probs[:, NONE].exp() <= 0.5, -torch.inf)
    return scores.argmax(dim=-1)


def _draw(log_probs: Tensor, uniforms: Tensor) -> Tensor:
    """Inverse transform sampling. It can't pick a symbol of probability zero."""
    cumulative = log_probs.exp().double().cumsum(dim=-1)
    return torch.searchsorted(cumulative, ((1 - uniforms) * cumulative[:, -1])[:, None])[:, 0]


@torch.no_grad()
def _decode(
    vlim: Vlim, queries: Sequence[Query], count: int, temperature: float, uniforms: Tensor | None
) -> list[Decoded]:
    streams = _Streams(vlim, queries, count)
    symbols = torch.full((len(queries) * count, MAX_LENGTH), OPEN, device=vlim.device)
    chosen = torch.zeros(symbols.shape, device=vlim.device)
    live = torch.arange(len(symbols), device=vlim.device)
    states = streams.opening
    for position in range(1, MAX_LENGTH):
        log_probs = vlim.next_log_probs(states, position, temperature)
        symbol = likeliest(log_probs) if uniforms is None else _draw(log_probs, uniforms[live, position])
        symbols[live, position] = symbol
        chosen[live, position] = log_probs.gather(1, symbol[:, None])[:, 0]
        live = live[(symbol != END) & (symbol != NONE)]
        if not len(live):
            break
        states = streams.feed(live, symbols[live, position], position)
    answers = [REFUSAL if row[1] == NONE else tuple(row[: row.index(END) + 1]) for row in symbols.tolist()]
    return [Decoded(answer, row[decisions(answer)]) for answer, row in zip(answers, chosen.cpu().numpy(), strict=True)]


class _Streams:
    """Answers in progress. Each step appends one token for each of them to its photo's row of the cache."""

    def __init__(self, vlim: Vlim, queries: Sequence[Query], count: int) -> None:
        self.vlim = vlim
        self.cache = DynamicCache()
        packed = pack(queries, vlim.prompter, vlim.device)
        states, _ = vlim.transform(vlim.embed(packed), packed.positions, packed.visible, self.cache)
        tips = torch.tensor([places[0][0] for places in packed.answer_places], device=vlim.device)
        tips = tips.repeat_interleave(count)
        self.opening = states.flatten(0, 1)[tips]
        self.rows, length = packed.ids.shape
        self.row = tips // length
        self.start = packed.positions.flatten()[tips]
        self.sees = packed.visible.flatten(0, 1)[tips]

    def feed(self, live: Tensor, symbols: Tensor, position: int) -> Tensor:
        """The final states of the `live` streams once they have read their symbols."""
        row = self.row[live]
        seat = torch.arange(len(live), device=row.device) - torch.searchsorted(row, row)
        seats = int(seat.max()) + 1

        def seated(values: Tensor) -> Tensor:
            return values.new_zeros(self.rows, seats, *values.shape[1:]).index_put_((row, seat), values)

        own = torch.eye(seats, dtype=torch.bool, device=row.device)
        visible = torch.cat([seated(self.sees[live]), own.expand(self.rows, -1, -1)], dim=-1)
        self.sees = self.sees.new_zeros(len(self.sees), visible.shape[-1]).index_put_((live,), visible[row, seat])
        words = self.vlim.words(seated(self.vlim.answer_ids[symbols]))
        states, _ = self.vlim.transform(words, seated(self.start[live] + position), visible, self.cache)
        return states[row, seat]
