"""On a CPU, torch's threads spin between operations, unless another program wants their cores.

Spinning makes a step a fifth faster on an idle machine. Beside one busy program it makes it three times slower, since
a thread spends its share of a core waiting for a partner that has none. No fixed `OMP_WAIT_POLICY` suits both, and GNU
OpenMP reads that only once. But it also stops spinning while it has more threads than cores, as its manual says under
`GOMP_SPINCOUNT`. So while the cores are contested, we keep some more of its threads, asleep. No result changes.
"""

import atexit
import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import torch

CHECK_SECONDS = 0.25
CONTESTED_SHARE = 0.1
"""The cores are contested if threads that are ready to run wait for one for this share of the time."""
PARALLEL_SIZE = 2**20
"""torch works on a tensor of this many numbers with all its threads."""


@cache
def spin_only_on_idle_cores() -> None:
    """From now on, in this process."""
    if torch.get_num_threads() == 1:
        return
    exiting = threading.Event()
    watcher = threading.Thread(target=_watch, args=(exiting,), name="spinning", daemon=True)
    watcher.start()
    atexit.register(watcher.join)  # Python aborts if it exits while a thread is inside torch.
    atexit.register(exiting.set)


def _watch(exiting: threading.Event) -> None:
    while not exiting.is_set():
        if _are_cores_contested(exiting):
            with _more_threads_than_cores():
                while _are_cores_contested(exiting):
                    pass


def _are_cores_contested(exiting: threading.Event) -> bool:
    """It takes `CHECK_SECONDS` to tell."""
    before = _seconds_waited()
    return not exiting.wait(CHECK_SECONDS) and _seconds_waited() - before > CONTESTED_SHARE * CHECK_SECONDS


@contextmanager
def _more_threads_than_cores() -> Iterator[None]:
    """OpenMP gives each thread a team of its own at its first parallel operation, and ends the team with it."""
    done = threading.Event()

    def keep_a_team() -> None:
        torch.ones(PARALLEL_SIZE, device="cpu")
        done.wait()

    teams = math.ceil(len(os.sched_getaffinity(0)) / max(1, torch.get_num_threads() - 1))
    threads = [threading.Thread(target=keep_a_team, daemon=True) for _ in range(teams)]
    for thread in threads:
        thread.start()
    yield
    done.set()
    for thread in threads:
        thread.join()


def _seconds_waited() -> float:
    """For a core, by all the threads of this process."""
    nanoseconds = 0
    for thread in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # The thread has ended.
            nanoseconds += int(thread.read_text().split()[1])
    return nanoseconds / 1e9
