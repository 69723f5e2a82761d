"""The error for what a user can put right."""


class UserError(Exception):
    """Bad input or a bad setting. The command line shows the message alone, with no traceback."""
