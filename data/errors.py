"""The error for what a user can put right."""

from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Bad input or a bad setting. The command line shows the message alone, with no traceback."""


@contextmanager
def at(place: str) -> Iterator[None]:
    """Say which file or record an error in the block is about."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from None
