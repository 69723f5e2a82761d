"""The built-in decoder. A photo's answers all attend to one cached copy of the photo and of their expression."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from contour_rl.data.answers import BOX_LENGTH, CLOSE, END, MAX_LENGTH, NONE, OPEN, REFUSAL, Answer, decisions
from contour_rl.policy.packing import Query, pack
from contour_rl.policy.seating import ALIGNMENT, Seating
from contour_rl.policy.vlim import Reading, Vlim


@dataclass(frozen=True)
class Decoded:
    answer: Answer
    log_probs: np.ndarray
    """Of the answer's decisions."""


@dataclass(frozen=True)
class Generation:
    groups: list[list[Decoded]]
    """By query."""
    read: Callable[[Sequence[Query]], Reading]
    """A reading of the same queries, each with any of its group's answers or a refusal."""


def sample(vlim: Vlim, queries: Sequence[Query], uniforms: np.ndarray, temperature: float) -> Generation:
    """`uniforms`, [queries, answers, MAX_LENGTH], is all the randomness there is."""
    return _decode(vlim, queries, uniforms.shape[1], temperature, torch.from_numpy(uniforms).to(vlim.device))


def greedy(vlim: Vlim, queries: Sequence[Query]) -> Reading:
    """A reading of the queries with their likeliest answers."""
    found = _decode(vlim, queries, count=1, temperature=1.0, uniforms=None)
    return found.read([replace(q, answers=[only.answer]) for q, (only,) in zip(queries, found.groups, strict=True)])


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
) -> Generation:
    streams = _Streams(vlim, queries, count)
    symbols = torch.full((len(queries) * count, MAX_LENGTH), CLOSE, device=vlim.device)
    symbols[:, 0] = OPEN
    chosen = torch.zeros(symbols.shape, device=vlim.device)
    live, states, position = torch.arange(len(symbols), device=vlim.device), streams.opening, 1
    refusing = vlim.next_log_probs(states[::count], 1, temperature)[:, NONE, None].cpu().numpy()
    while True:
        log_probs = vlim.next_log_probs(states, position, temperature)
        symbol = likeliest(log_probs) if uniforms is None else _draw(log_probs, uniforms.flatten(0, 1)[live, position])
        symbols[live, position] = symbol
        chosen[live, position] = log_probs.gather(1, symbol[:, None])[:, 0]
        live = live[(symbol != END) & (symbol != NONE)]
        if not len(live):
            break
        fed = 2 if position % BOX_LENGTH == BOX_LENGTH - 2 else 1  # `</box>` is no decision, and goes in with y2.
        states = streams.feed(live, symbols[live, position : position + fed], position)
        position += fed

    answers = [REFUSAL if row[1] == NONE else tuple(row[: row.index(END) + 1]) for row in symbols.tolist()]
    decoded = [Decoded(one, row[decisions(one)]) for one, row in zip(answers, chosen.cpu().numpy(), strict=True)]
    traces = [{REFUSAL: (places[0], own)} for places, own in zip(streams.packed.answer_places, refusing, strict=True)]
    for number, (one, places) in enumerate(zip(decoded, streams.places.tolist(), strict=True)):
        traces[number // count].setdefault(one.answer, (places[: len(one.answer) - 1], one.log_probs))
    packed, final, blocks = streams.packed, torch.cat(streams.finals), streams.blocks

    def read(answered: Sequence[Query]) -> Reading:
        """Decoding has computed it all, so there is no further pass."""
        picked = [[own[answer] for answer in query.answers] for own, query in zip(traces, answered, strict=True)]
        log_probs = torch.from_numpy(np.concatenate([values for own in picked for _, values in own])).to(vlim.device)
        places = [[where for where, _ in own] for own in picked]
        return Reading(replace(packed, queries=answered, answer_places=places), final, blocks, log_probs)

    return Generation([decoded[start : start + count] for start in range(0, len(decoded), count)], read)


class _Streams:
    """Answers in progress. Those about one photo sit at one table, which is shown its row and what they add."""

    def __init__(self, vlim: Vlim, queries: Sequence[Query], count: int) -> None:
        self.vlim = vlim
        self.cache: dict[int, Tensor] = {}
        self.packed = packed = pack(queries, vlim.prompter, vlim.device)
        states, self.blocks = vlim.transform(vlim.embed(packed), packed.positions, packed.seating, self.cache)
        starts, tips = np.array(packed.starts), [places[0][0] for places in packed.answer_places]
        column = np.arange(starts[0] + np.diff(starts).max())
        keys = np.where(column < starts[0], column, column - starts[0] + starts[:-1, None])
        sees = np.array([np.isin(keys[row], packed.prompt(index)) for index, row in enumerate(packed.rows)])
        self.keys = torch.from_numpy(keys.clip(max=len(states) - 1)).to(vlim.device)
        tip, self.row, self.sees = (
            torch.as_tensor(values, device=vlim.device).repeat_interleave(count, dim=0)
            for values in (tips, packed.rows, sees)
        )
        self.opening, self.finals, self.start = states[tip], [states], packed.positions[tip]
        self.places = tip[:, None].repeat(1, MAX_LENGTH)
        """Of each stream's tokens, in `finals` laid end to end."""

    def feed(self, live: Tensor, symbols: Tensor, position: int) -> Tensor:
        """The final states of the `live` streams once they have read their `symbols`, [streams, tokens]."""
        arange, fed = partial(torch.arange, device=live.device), symbols.shape[1]
        row, places = self.row[live], sum(map(len, self.finals)) + arange(symbols.numel()).view(-1, fed)
        seats = (arange(len(live)) - torch.searchsorted(row, row))[:, None] * fed + arange(fed)
        seat = arange(int(seats.max()) + 1)

        def seated(values: Tensor) -> Tensor:
            table = values.new_zeros(len(self.keys), len(seat), *values.shape[2:])
            return table.index_put_((row[:, None], seats), values)

        own = (seat <= seat[:, None]) & (seat // fed == seat[:, None] // fed)
        visible = torch.cat([seated(self.sees[live, None]), own.expand(len(self.keys), -1, -1)], dim=-1)
        self.keys = torch.cat([self.keys, seated(places)], dim=1)
        self.sees = self.sees.new_zeros(len(self.sees), visible.shape[-1]).index_put_(
            (live,), visible[row, seats[:, -1]]
        )
        self.places[live, position : position + fed] = places

        padding = (0, -visible.shape[-1] % ALIGNMENT)
        keys, visible = F.pad(self.keys, padding), F.pad(visible, padding)
        seating = Seating((row[:, None] * len(seat) + seats).flatten(), keys.flatten(), visible)
        words, positions = (
            self.vlim.words(self.vlim.answer_ids[symbols]),
            self.start[live, None] + position + arange(fed),
        )
        self.finals.append(self.vlim.transform(words.flatten(0, 1), positions.flatten(), seating, self.cache)[0])
        return self.finals[-1][fed - 1 :: fed]
