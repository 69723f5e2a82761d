"""A command that is watched, and harmed, while it runs."""

import json
import os
import re
import subprocess
import tempfile
import time

import torch
from safetensors.torch import load_file
from support import COMMAND

PATIENCE = 600


class Running:
    def __init__(self, *arguments, prefix=(), **options):
        self._log = tempfile.NamedTemporaryFile("a+")  # noqa: SIM115
        command = [*prefix, *COMMAND, *map(str, arguments)]
        self.process = subprocess.Popen(command, stdout=self._log, stderr=self._log, start_new_session=True, **options)

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.kill()
        print(self.said)
        self._log.close()

    @property
    def said(self):
        with open(self._log.name) as file:  # noqa: PTH123
            return file.read()

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert self.process.poll() is None or condition(), "it ended too soon"
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def until_step(self, out, step):
        self.until(lambda: len(rows(out)) >= step)

    def signal(self, worker, number):
        """To the process that the run itself names."""
        os.kill(int(re.findall(rf"{worker} is process (\d+)", self.said)[-1]), number)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def status(self):
        return self.process.wait(PATIENCE)


def rows(out):
    text = (out / "metrics.jsonl").read_text() if (out / "metrics.jsonl").exists() else ""
    return [json.loads(line) for line in text.splitlines(keepends=True) if line.endswith("\n")]


def weights(out, model="final"):
    files = (out / model).glob("*.safetensors")
    return {f"{path.stem}.{name}": tensor for path in files for name, tensor in load_file(path).items()}


def batches(out):
    return [(row["step"], row["batch/checksum"]) for row in rows(out)]


def assert_same_run(out, unbroken):
    """Bit for bit, in the weights and in every figure but those of time."""

    def figures(folder):
        return [
            {k: v for k, v in row.items() if not k.startswith(("time/", "throughput/", "workers/", "queue/"))}
            for row in rows(folder)
        ]

    assert figures(out) == figures(unbroken)
    assert (out / "summary.json").read_text() == (unbroken / "summary.json").read_text()
    for model in ("final", "best"):
        assert weights(out, model)
        torch.testing.assert_close(weights(out, model), weights(unbroken, model), atol=0, rtol=0)
