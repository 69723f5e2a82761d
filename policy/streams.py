"""The bookkeeping of decoding, all on the host: which rows of the KV cache each answer in progress may attend to."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from contour_rl.policy.packing import Packed
from contour_rl.policy.seating import ALIGNMENT, round_up

MIN_TOKENS, MIN_SEATS, MIN_KEYS = 16, 16, 256
"""The smallest buckets. A GPU takes no longer for these than for less."""


@dataclass(frozen=True)
class PassInputs:
    """The tokens of one decoding pass, stream after stream and then any padding. See `Seating` for the last four."""

    ids: np.ndarray
    positions: np.ndarray
    slots: np.ndarray
    """The rows of the KV cache that the tokens are written to."""
    cells: np.ndarray
    occupants: np.ndarray
    keys: np.ndarray
    visible: np.ndarray


class Streams:
    """A stream is one answer in progress. Those about one photo sit at one table, and share its cached tokens.

    The cache's rows are the packed prompts, and then the tokens of each pass in the order in which they were fed.
    """

    def __init__(self, packed: Packed, per_query: int, max_length: int, *, bucketed: bool) -> None:
        """With `bucketed`, passes are padded to a few shapes, so that CUDA graphs can serve them."""
        self._bucketed = bucketed
        self._used = len(packed.last)
        self._table = np.repeat(packed.rows, per_query)
        self.capacity = self._used + len(self._table) * max_length + 1
        """Rows that the cache needs. Padding is written to the last."""
        prompts = [packed.prompt(query) for query in range(len(packed.queries))]
        self.slots = [[int(prompt[-1])] for prompt in prompts for _ in range(per_query)]
        """The row of each of a stream's tokens, from the last of its prompt on."""
        self._next_position = np.repeat([len(prompt) for prompt in prompts], per_query)

        opening = packed.starts[0]
        self._lengths = opening + np.diff(packed.starts)
        most_keys = self._lengths.max() + np.bincount(self._table).max() * max_length
        self._keys = np.zeros((len(self._lengths), _key_bucket(most_keys)), int)
        """The rows that each table is shown. `_lengths` says how many."""
        for table, length in enumerate(self._lengths):
            self._keys[table, :length] = np.r_[:opening, packed.starts[table] : packed.starts[table + 1]]
        self._sees = np.zeros((len(self._table), self._keys.shape[1]), bool)
        for query, (prompt, table) in enumerate(zip(prompts, packed.rows, strict=True)):
            columns = np.where(prompt < opening, prompt, prompt - packed.starts[table] + opening)
            self._sees[query * per_query : (query + 1) * per_query, columns] = True
        self._seats = MIN_SEATS

    def extend(self, streams: np.ndarray, runs: Sequence[Sequence[int]]) -> PassInputs:
        """Give each of the `streams`, in rising order, a run of token ids. Runs may differ in length."""
        lengths = np.array([len(run) for run in runs])
        stream = np.repeat(streams, lengths)
        token, table = np.arange(len(stream)), self._table[stream]
        seat = token - np.searchsorted(table, table)
        column, slots = self._lengths[table] + seat, self._used + token
        positions = self._next_position[stream] + token - np.searchsorted(stream, stream)

        self._keys[table, column] = slots
        self._sees[stream, column] = True
        self._lengths += np.bincount(table, minlength=len(self._lengths))
        self._next_position[streams] += lengths
        self._used += len(token)
        for one, slot in zip(stream.tolist(), slots.tolist(), strict=True):
            self.slots[one].append(slot)

        active, table_in_pass = np.unique(table, return_inverse=True)
        tokens, tables, seats, keys = self._shape(len(token), len(active), seat.max() + 1, column.max() + 1)
        shown = np.zeros((tables, keys), int)
        shown[: len(active)] = self._keys[active, :keys]
        visible = np.zeros((tables, seats, keys), bool)
        visible[..., 0] = True  # Every token sees the prompt's first, and an empty seat must see something.
        visible[table_in_pass, seat] = self._sees[stream, :keys] & (np.arange(keys) <= column[:, None])
        cells = table_in_pass * seats + seat
        occupants = np.zeros(tables * seats, int)
        occupants[cells] = token

        def padded(values: np.ndarray, filler: int = 0) -> np.ndarray:
            return np.concatenate([values, np.full(tokens - len(values), filler)])

        return PassInputs(
            ids=padded(np.fromiter(chain.from_iterable(runs), int)),
            positions=padded(positions),
            slots=padded(slots, self.capacity - 1),
            cells=padded(cells),
            occupants=occupants,
            keys=shown.ravel(),
            visible=visible,
        )

    def _shape(self, tokens: int, tables: int, seats: int, keys: int) -> tuple[int, int, int, int]:
        if not self._bucketed:
            return tokens, tables, seats, round_up(keys, ALIGNMENT)
        # Only the number of tokens falls as streams end, since that is what a pass's cost follows.
        self._seats = max(self._seats, power_of_two(seats))
        tables, keys = power_of_two(len(self._lengths)), _key_bucket(self._lengths.max())
        return max(MIN_TOKENS, power_of_two(tokens)), tables, self._seats, keys


def power_of_two(count: int) -> int:
    """The least that is at least `count`."""
    return 1 << int(count - 1).bit_length()


def _key_bucket(count: int) -> int:
    """256, 384, 512, 768, 1024 and so on."""
    whole = max(MIN_KEYS, power_of_two(count))
    return max(MIN_KEYS, whole * 3 // 4) if count <= whole * 3 // 4 else whole
