"""The contour-rl command. Heavy imports wait until a command needs them."""

import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from contour_rl.cluster.interrupt import Stopped
from contour_rl.data.errors import UserError
from contour_rl.scripts.parser import parse

INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    module, function = arguments.pop("command").split(":")
    from contour_rl.monitor.terminal import say

    warnings.filterwarnings("ignore", "Image size")  # Pillow's, about a picture that we refuse ourselves.
    try:
        getattr(import_module(f"contour_rl.scripts.{module}"), function)(**arguments)
    except (UserError, OSError) as error:
        say(f"error: {error}")
        return 1
    except (Stopped, KeyboardInterrupt) as stop:
        say(str(stop) or "Interrupted.")
        return INTERRUPTED
    return 0


if __name__ == "__main__":
    sys.exit(main())
