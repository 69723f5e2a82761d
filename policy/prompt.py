"""The prompt, as token ids. It is LocateAnything's "several referents" one, followed by the echo of the expression."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from tokenizers import Tokenizer

from contour_rl.data.answers import SCALE
from contour_rl.data.errors import UserError

TOKENIZER = "tokenizer.json"
REMEMBERED_BRANCHES = 4096
SYSTEM = "system\nYou are a helpful assistant.\n"
USER = "user\n<image 1>"
TASK = "Locate all the instances that match the following description:"
ASSISTANT = "assistant\n"
CONTROLS = ("<|im_start|>", "<|im_end|>", "<IMG_CONTEXT>", "<img>", "</img>", "<ref>", "</ref>")
ANSWER_TOKENS = (*(f"<{value}>" for value in range(SCALE + 1)), "<box>", "</box>", "None", "<|im_end|>")
"""The token of each answer symbol."""


def read_tokenizer(folder: Path) -> Tokenizer:
    try:
        return Tokenizer.from_file(str(folder / TOKENIZER))
    except Exception as error:  # The library raises nothing narrower.
        raise UserError(f"{folder / TOKENIZER} can't be read: {error}") from None


@dataclass(frozen=True)
class Branch:
    """All that stands between the photo and the answer."""

    ids: tuple[int, ...]
    expression: range
    """Where the expression is, in the user's turn."""
    offsets: tuple[tuple[int, int], ...]
    """The characters of the expression that each of those tokens spells."""


class Prompter:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        tokenizer.encode_special_tokens = True  # A control token that a user types stays text.
        start, end, self.image_id, image_open, self._image_close, ref_open, self._ref_close = map(self._id, CONTROLS)
        self.answer_ids = [self._id(token) for token in ANSWER_TOKENS]
        turn = (end, *self._encode("\n"), start)
        self.opening = (start, *self._encode(SYSTEM), *turn, *self._encode(USER), image_open)
        self._reply = (*turn, *self._encode(ASSISTANT), ref_open)
        self.branch = lru_cache(REMEMBERED_BRANCHES)(self._branch)

    def photo(self, image_tokens: int) -> tuple[int, ...]:
        """What follows the opening, and is shared by every expression about a photo."""
        return (*[self.image_id] * image_tokens, self._image_close)

    def _branch(self, expression: str) -> Branch:
        sentence = f"{TASK} {expression}."
        task = self.tokenizer.encode(sentence, add_special_tokens=False)
        first, last = len(TASK) + 1, len(sentence) - 1
        inside = [index for index, (start, end) in enumerate(task.offsets) if end > first and start < last]
        ids = (*task.ids, *self._reply, *self._encode(expression), self._ref_close)
        offsets = tuple((start - first, end - first) for start, end in task.offsets[inside[0] : inside[-1] + 1])
        return Branch(ids, range(inside[0], inside[-1] + 1), offsets)

    def _id(self, token: str) -> int:
        if (found := self.tokenizer.token_to_id(token)) is None:
            raise UserError(f"the model's tokenizer has no token {token}")
        return found

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False).ids
