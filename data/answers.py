"""Answers, and the grammar that they follow:

    answer = <box> None </box> END  |  (<box> x1 y1 x2 y2 </box>){1..16} END

An answer is a tuple of symbols from an alphabet of 1,005, in which a coordinate's symbol is its value. Both engines
sample these symbols and the loss reads them, so nothing is ever turned into text and back.
"""

import numpy as np

Answer = tuple[int, ...]

SCALE = 1000
OPEN, CLOSE, NONE, END = range(SCALE + 1, SCALE + 5)
SYMBOLS = END + 1
BOX_LENGTH = 6
MAX_BOXES = 16
MAX_LENGTH = MAX_BOXES * BOX_LENGTH + 1
MIN_SIDE = 1 / SCALE
REFUSAL: Answer = (OPEN, NONE, CLOSE, END)


def lark_grammar(forced_boxes: int | None = None) -> str:
    """For an engine that adds END itself. A benchmark may force the number of boxes."""
    start = f"box{{{forced_boxes}}}" if forced_boxes else f"<[{OPEN}]> <[{NONE}]> <[{CLOSE}]> | box{{1,{MAX_BOXES}}}"
    return f"start: {start}\nbox: <[{OPEN}]> c c c c <[{CLOSE}]>\nc: <[0-{SCALE}]>\n"


def allowed(forced_boxes: int | None = None) -> np.ndarray:
    """[position, symbol]: what may stand at each position of an answer that has not refused."""
    table = np.zeros((MAX_LENGTH, SYMBOLS), dtype=bool)
    phase = np.arange(MAX_LENGTH) % BOX_LENGTH
    table[(phase >= 1) & (phase <= 4), : SCALE + 1] = True
    table[phase == 5, CLOSE] = True
    table[: BOX_LENGTH * (forced_boxes or MAX_BOXES) : BOX_LENGTH, OPEN] = True
    table[BOX_LENGTH * (forced_boxes or 1) :: BOX_LENGTH, END] = True
    table[1, NONE] = not forced_boxes
    return table


def forced_after(position: int, symbol: int) -> Answer:
    """The symbols that must follow a decision, up to the next decision or the end.

    The END after the last possible box is left out. It is decoded, so that the box's own tokens get their states.
    """
    if symbol == NONE:
        return REFUSAL[2:]
    return (CLOSE,) if position % BOX_LENGTH == BOX_LENGTH - 2 else ()


_CHOICES = np.flatnonzero(allowed().sum(axis=1) > 1)


def decisions(answer: Answer) -> np.ndarray:
    """The positions that had more than one allowed symbol. Only these carry a loss."""
    return _CHOICES[:1] if answer == REFUSAL else _CHOICES[: np.searchsorted(_CHOICES, len(answer))]


def box_count(answer: Answer) -> int:
    return len(answer) // BOX_LENGTH


def from_boxes(boxes: np.ndarray) -> Answer:
    """The answer that gives `boxes`, which are fractions of the photo."""
    if len(boxes) > MAX_BOXES:
        raise ValueError(f"an answer holds at most {MAX_BOXES} boxes, not {len(boxes)}")
    corners = np.rint(boxes.clip(0, 1) * SCALE).astype(int).tolist()
    return (*(symbol for box in corners for symbol in (OPEN, *box, CLOSE)), END) if corners else REFUSAL


def to_boxes(answer: Answer) -> np.ndarray:
    """[boxes, 4] as fractions of the photo, with corners in order and no side under `MIN_SIDE`."""
    symbols = np.array(answer[: box_count(answer) * BOX_LENGTH]).reshape(-1, BOX_LENGTH)
    corners = np.sort(symbols[:, 1:5].reshape(-1, 2, 2), axis=1) / SCALE
    low = np.minimum(corners[:, 0], 1 - MIN_SIDE)
    return np.concatenate([low, np.maximum(corners[:, 1], low + MIN_SIDE)], axis=1)
