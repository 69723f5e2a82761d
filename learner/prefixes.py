"""The passes over prompts that a rank made for its own rollouts. Its update goes on from them, and skips that work."""

from collections.abc import Callable, Iterator, Sequence

from contour_rl.learner.grpo import Experience
from contour_rl.policy.vlim import Prefix

WORTHWHILE_SHARE = 0.6
"""A kept pass goes backward through all of its prompts, even those with nothing to learn. A backward pass costs about
1.5 forward ones, so if fewer than this share of its tokens have a signal, computing those anew is quicker."""


class KeptPrefixes:
    """They hold activations, so they count against the budget of tokens in a micro-batch."""

    def __init__(self) -> None:
        self._prefixes: list[Prefix] = []

    @property
    def tokens(self) -> int:
        return sum(len(prefix.final) for prefix in self._prefixes)

    def add(self, prefix: Prefix) -> None:
        """It must have been computed with the weights that the next update starts from."""
        self._prefixes.append(prefix)

    def clear(self) -> None:
        self._prefixes.clear()

    def claim(
        self, items: list[Experience], budget: int, count_tokens: Callable[[Sequence[Experience]], tuple[int, int]]
    ) -> Iterator[tuple[Prefix, list[Experience]]]:
        """Each prefix that is worth using, with its items, which are removed from `items`. None is kept afterwards.

        `count_tokens` gives those of some items' prompts and those of their answers.
        """
        while self._prefixes:
            held, prefix = self.tokens, self._prefixes.pop(0)
            prompts = prefix.prompts()
            claimed = [item for item in items if item.prompt in prompts]
            prompt_tokens, answer_tokens = count_tokens(claimed)
            goes_backward = any(item.advantages.teach_grounding for item in claimed)
            worthwhile = not goes_backward or prompt_tokens >= WORTHWHILE_SHARE * len(prefix.final)
            if claimed and worthwhile and held + answer_tokens <= budget:
                items[:] = [item for item in items if item.prompt not in prompts]
                yield prefix, claimed
