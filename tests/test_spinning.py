"""Beside a busy program, torch's threads sleep between operations. This counts their sleeps, and times nothing."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import os, resource, subprocess, sys, time
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
import torch
from contour_rl.policy.checkpoint import load_for_inference

values = torch.rand(2**17)

def sleeps_per_operation():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    for _ in range(500):
        total = values.sum()
        sum(range(5000))
    return (resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before) / 500, float(total)

neighbours = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2)]
try:
    spinning, expected = sleeps_per_operation()
    load_for_inference("tiny")
    deadline = time.monotonic() + 20
    while (found := sleeps_per_operation())[0] < 0.8 and time.monotonic() < deadline:
        pass
finally:
    for neighbour in neighbours:
        neighbour.kill()
print(spinning, found[0], found[1] - expected)
"""


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="needs the kernel's scheduler statistics")
def test_threads_stop_spinning_beside_a_busy_program_and_no_result_changes():
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_"))}
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment | {"OMP_NUM_THREADS": "2"})
    before, after, difference = map(float, printed.split())
    assert after >= 0.8 > before
    assert difference == 0
