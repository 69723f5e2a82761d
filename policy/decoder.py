"""The built-in decoder. A photo's answers all attend to one cached copy of the photo and of their expression.

Each pass feeds every unfinished answer its last decision, and the symbols that the grammar forces after it. The host
reads the next decisions once, after the pass.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from contour_rl.data.answers import END, MAX_LENGTH, NONE, OPEN, REFUSAL, Answer, decisions, forced_after
from contour_rl.policy.kv_cache import CachedModel
from contour_rl.policy.packing import Query
from contour_rl.policy.streams import Streams
from contour_rl.policy.transfer import upload
from contour_rl.policy.vlim import Prefix, Reading, Vlim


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
    prefix: Prefix | None = None
    """The pass over the prompts, from an engine that made it with the policy's own modules."""


def sample(vlim: Vlim, prefix: Prefix, uniforms: np.ndarray, temperature: float) -> Generation:
    """Answers to the prefix's queries. `uniforms`, [queries, answers, MAX_LENGTH], is all the randomness there is."""
    return _decode(vlim, prefix, uniforms.shape[1], temperature, uniforms.reshape(-1, MAX_LENGTH))


@torch.no_grad()
def greedy(vlim: Vlim, queries: Sequence[Query]) -> Reading:
    """A reading of the queries with their likeliest answers."""
    found = _decode(vlim, vlim.prefill(queries), per_query=1, temperature=1.0, uniforms=None)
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
def _decode(vlim: Vlim, prefix: Prefix, per_query: int, temperature: float, uniforms: np.ndarray | None) -> Generation:
    graphs = vlim.execution.graphs
    streams = Streams(prefix.packed, per_query, MAX_LENGTH, bucketed=graphs is not None and graphs.enabled)
    answers: list[Answer] = [(OPEN,)] * len(streams.slots)
    log_probs: list[list[float]] = [[] for _ in answers]
    refusal_log_probs: list[float] = []
    finals = [prefix.final.detach()]
    live, rows = np.arange(len(answers)), np.array([slots[-1] for slots in streams.slots])

    with nullcontext() if graphs is None else graphs.lock:
        model = CachedModel(vlim, prefix, streams.capacity)
        while True:
            positions = np.array([len(answers[stream]) for stream in live])
            draws = None if uniforms is None else uniforms[live, positions]
            symbols, chosen, refusing = _decide(vlim, finals[-1], rows, positions, temperature, draws)
            refusal_log_probs = refusal_log_probs or refusing[::per_query]
            runs = {}
            for stream, symbol, log_prob in zip(live.tolist(), symbols, chosen, strict=True):
                run = (int(symbol), *forced_after(len(answers[stream]), int(symbol)))
                answers[stream] += run
                log_probs[stream].append(log_prob)
                if run[-1] != END:
                    runs[stream] = [vlim.prompter.answer_ids[symbol] for symbol in run]
            if not runs:
                break
            live, rows = np.array(list(runs)), np.cumsum([len(run) for run in runs.values()]) - 1
            finals.append(model.feed(streams.extend(live, list(runs.values())))[: rows[-1] + 1])

    decoded = [
        Decoded(answer, np.array(values[: len(decisions(answer))], np.float32))
        for answer, values in zip(answers, log_probs, strict=True)
    ]
    groups = [decoded[start : start + per_query] for start in range(0, len(decoded), per_query)]
    traces: dict[tuple[int, Answer], tuple[list[int], np.ndarray]] = {}
    for stream, (one, slots) in enumerate(zip(decoded, streams.slots, strict=True)):
        query = stream // per_query
        traces.setdefault((query, REFUSAL), (slots[:1], np.array([refusal_log_probs[query]], np.float32)))
        traces.setdefault((query, one.answer), (slots, one.log_probs))
    final, blocks = torch.cat(finals), {index: states.detach() for index, states in prefix.blocks.items()}
    packed = prefix.packed

    def read(answered: Sequence[Query]) -> Reading:
        """Decoding has computed it all, so there is no further pass."""
        picked = [[traces[index, answer] for answer in query.answers] for index, query in enumerate(answered)]
        places = [[slots for slots, _ in group] for group in picked]
        values = torch.from_numpy(np.concatenate([values for group in picked for _, values in group]))
        return Reading(replace(packed, queries=answered, answer_places=places), final, blocks, values)

    return Generation(groups, read, prefix)


def _decide(
    vlim: Vlim, states: Tensor, rows: np.ndarray, positions: np.ndarray, temperature: float, draws: np.ndarray | None
) -> list[list[float]]:
    """For those `rows` of the states: the next symbols, their log-probs, and the log-probs of a refusal."""
    row_index, position_index, *uniforms = upload(vlim.device, rows, positions, *([] if draws is None else [draws]))
    log_probs = vlim.next_log_probs(states.index_select(0, row_index), position_index, temperature)
    symbols = _draw(log_probs, uniforms[0]) if uniforms else likeliest(log_probs)
    return torch.stack([symbols.float(), log_probs.gather(1, symbols[:, None])[:, 0], log_probs[:, NONE]]).tolist()
