"""Packing the tree opening -> photos -> expressions -> answers into one list of tokens. A row is a photo's subtree.

Each shared prefix stands once. Tokens are in depth-first order, so a token's descendants follow it without a gap,
and token i may attend to token j exactly when j <= i <= last[j].
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby

import numpy as np
import torch
from torch import Tensor

from contour_rl.data.answers import BOX_LENGTH, REFUSAL, Answer, box_count
from contour_rl.policy.prompt import Prompter
from contour_rl.policy.transfer import upload
from contour_rl.policy.views import View


@dataclass(frozen=True)
class Query:
    view: View
    expression: str
    answers: Sequence[Answer] = (REFUSAL,)
    """A refusal is packed as `<box>` alone, which every answer starts with: the default is a prompt to decode from."""


@dataclass
class Tree:
    """Token sequences below a common root, merged wherever they start alike."""

    ids: list[int]
    depth: list[int]
    last: list[int]
    paths: dict[tuple[int, ...], list[int]] = field(default_factory=dict)
    """Where the tokens of each sequence are."""

    @classmethod
    def grow(cls, root: Sequence[int], sequences: Sequence[tuple[int, ...]]) -> "Tree":
        tree = cls(list(root), list(range(len(root))), [0] * len(root))
        path: list[int] = []
        for sequence in sorted(set(sequences)):
            shared = 0
            while shared < len(path) and tree.ids[path[shared]] == sequence[shared]:
                shared += 1
            path = [*path[:shared], *range(len(tree.ids), len(tree.ids) + len(sequence) - shared)]
            tree.ids += sequence[shared:]
            tree.depth += range(len(root) + shared, len(root) + len(sequence))
            tree.last += [0] * (len(sequence) - shared)
            for node in path:
                tree.last[node] = path[-1]
            tree.paths[sequence] = path
        tree.last[: len(root)] = [len(tree.ids) - 1] * len(root)
        return tree


@dataclass(frozen=True)
class Packed:
    """Places count through the prompt's opening and then the rows."""

    queries: Sequence[Query]
    views: list[View]
    """One a row."""
    ids: Tensor
    positions: Tensor
    last: np.ndarray
    """The place of each token's last descendant."""
    starts: list[int]
    """Of each row, and then the end."""
    rows: list[int]
    """The row of each query."""
    expression_places: list[list[int]]
    answer_places: list[list[list[int]]]
    """By query and answer, up to the last `</box>`: what follows it predicts no decision."""

    def prompt(self, query: int) -> np.ndarray:
        """The places that lead to a query's answers, their opening `<box>` last."""
        tip = self.answer_places[query][0][0]
        return np.flatnonzero(self.last[: tip + 1] >= tip)


def pack(queries: Sequence[Query], prompter: Prompter, device: torch.device) -> Packed:
    """Neighbouring queries about one photo share a row."""
    views, trees, rows, branches, sequences = [], [], [], [], []
    for row, (_, run) in enumerate(groupby(queries, key=lambda query: query.view.photo_id)):
        in_row = []
        for query in run:
            branch = prompter.branch(query.expression)
            fed = (answer[: max(1, BOX_LENGTH * box_count(answer))] for answer in query.answers)
            sequences.append([(*branch.ids, *(prompter.answer_ids[symbol] for symbol in part)) for part in fed])
            in_row += sequences[-1]
            branches.append(branch)
            rows.append(row)
        views.append(query.view)
        trees.append(Tree.grow(prompter.photo(len(query.view.features)), in_row))

    starts = list(accumulate((len(tree.ids) for tree in trees), initial=len(prompter.opening)))
    expression_places, answer_places = [], []
    for row, branch, own in zip(rows, branches, sequences, strict=True):
        paths = [trees[row].paths[sequence] for sequence in own]
        expression_places.append([starts[row] + paths[0][index] for index in branch.expression])
        answer_places.append([[starts[row] + node for node in path[len(branch.ids) :]] for path in paths])

    opening = prompter.opening, range(starts[0]), [starts[-1] - 1] * starts[0]
    shifted = (
        (t.ids, np.add(t.depth, starts[0]), np.add(t.last, start)) for t, start in zip(trees, starts, strict=False)
    )
    table = np.concatenate([opening, *shifted], axis=1)
    ids, positions = upload(device, table[0], table[1])
    return Packed(
        queries=queries,
        views=views,
        ids=ids,
        positions=positions,
        last=table[2],
        starts=starts,
        rows=rows,
        expression_places=expression_places,
        answer_places=answer_places,
    )
