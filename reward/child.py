"""Users' reward functions run in a child process, so one that hangs or crashes costs only the group that it was on."""

import ctypes
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from contour_rl.data.errors import UserError, at
from contour_rl.data.records import Failure, Group
from contour_rl.reward.code import Code
from contour_rl.reward.verdicts import Verdict, ask
from contour_rl.reward.view import views_of

SETUP_SECONDS = 500
PR_SET_PDEATHSIG = 1
Verdicts = list[list[list[Verdict]]]
"""By term, set of contours and rollout."""


class Child:
    def __init__(self, terms: Sequence[Code], timeout: float) -> None:
        self._terms, self._timeout = terms, timeout
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> Failure | None:
        """Load the terms and set up those that are classes, unless that has been done."""
        if self._process is not None:
            return None
        self._pipe, other = Pipe()
        with other:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(other.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                pass_fds=[other.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=sys.__stderr__,  # Whatever it prints is no result of ours.
                start_new_session=True,  # Ctrl-C is for the run, which still has a step to end.
            )
        if failure := self._exchange(self._terms, SETUP_SECONDS, "while it was being set up"):
            self.close()
        return failure and replace(failure, in_set_up=True)

    def ask(self, group: Group, rings: Sequence[np.ndarray]) -> Verdicts | Failure:
        return self.start() or self._exchange((group, rings), self._timeout, f"on the sample {group.sample.id}")

    def close(self) -> None:
        if self._process is not None:
            with suppress(ProcessLookupError):  # Its group has whatever it started.
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._pipe.close()
        self._process = None

    def _exchange(self, message: object, seconds: float, when: str) -> Any:
        assert self._process is not None
        try:
            self._pipe.send(message)
            if self._pipe.poll(seconds):
                reply = self._pipe.recv()
                return (
                    Failure(reply.kind, f"the reward failed {when}{reply.text}")
                    if isinstance(reply, Failure)
                    else reply
                )
            failure = Failure("hang", f"the reward took over {seconds:g} s {when}: see scoring.timeout_seconds")
        except (EOFError, OSError):
            code = self._process.wait()
            how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            failure = Failure("crash", f"the reward's process ended {when}: {how}")
        self.close()
        return failure


def _serve(pipe: Connection) -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # It ends with its parent, even if it is stuck.
    terms = pipe.recv()
    functions: list[Callable[..., Any]] = []

    def verdicts(group: Group, rings: Sequence[np.ndarray]) -> Verdicts:
        found = []
        for term, function in zip(terms, functions, strict=True):
            with at(str(term)):  # Each term has views of its own, which it may spoil.
                found.append([[ask(function, view) for view in views] for views in views_of(group, *rings)])
                if len({tuple(verdict.qualities is None for verdict in own) for own in found[-1]}) > 1:
                    raise UserError(
                        "it must give qualities for a rollout's calm and sampled contours both, or for neither"
                    )
        return found

    pipe.send(_guarded(lambda: functions.extend(term.load() for term in terms)))
    while True:
        pipe.send(_guarded(verdicts, *pipe.recv()))


def _guarded(work: Callable[..., Any], *args: Any) -> Any:
    try:
        return work(*args)
    except UserError as error:
        return Failure(str(error).partition(": ")[0], f": {error}")
    except Exception as error:
        ours = f"{Path(__file__).parent}/"
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
        lines = [*traceback.format_list(frames), *traceback.format_exception_only(error)]
        kind = f"{type(error).__name__} {[(frame.filename, frame.lineno) for frame in frames]}"
        return Failure(kind, f":\nTraceback (most recent call last):\n{''.join(lines).rstrip()}")


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError):
        _serve(Connection(int(sys.argv[1])))
