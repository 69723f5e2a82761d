"""What several test files build on."""

import gc
import io
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from contour_rl.cluster.config import SftRun
from contour_rl.data import masks
from contour_rl.data.generate import scene_samples
from contour_rl.data.records import Chunk
from contour_rl.data.sample import Photo, Sample, Target
from contour_rl.policy.checkpoint import load_policy
from contour_rl.policy.manifest import settle
from contour_rl.reward.config import ScoringConfig
from contour_rl.reward.worker import RewardWorker
from contour_rl.rollout.config import RolloutConfig
from contour_rl.rollout.engines import start_engine
from contour_rl.rollout.worker import RolloutWorker
from contour_rl.scripts.cli import main
from contour_rl.scripts.configs import load_config

COMMAND = [sys.executable, "-m", "contour_rl.scripts.cli"]


def _vllm_runs():
    spec = find_spec("vllm")
    return spec is not None and any(Path(spec.origin).parent.glob("_C_AVX*"))


needs_vllm = pytest.mark.skipif(
    not _vllm_runs(), reason="needs the vllm extra, and CPU kernels from .ci/build-vllm-cpu"
)


needs_spacy = pytest.mark.skipif(
    not find_spec("en_core_web_sm"), reason="needs: python -m spacy download en_core_web_sm"
)


def _namespaces_work():
    script = "ip link add name a type veth peer name b && mount -t tmpfs none /mnt"
    tools = all(map(shutil.which, ["strace", "ip", "unshare", "nsenter"]))
    return (
        tools and not subprocess.run(["unshare", "--net", "--mount", "--pid", "--fork", "sh", "-c", script]).returncode
    )


needs_namespaces = pytest.mark.skipif(
    not _namespaces_work(), reason="needs strace, iproute2 and the right to make network and mount namespaces"
)


def run(*arguments, **options):
    """The command, in a process of its own. It must succeed."""
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stderr
    return done


def tiny(dtype=torch.float32):
    return load_policy("tiny", torch.device("cpu"), dtype)


def tiny_ssvg():
    """The tiny VLIM under an untrained SSVG head."""
    sizes = load_config(SftRun, "tiny", ["head=ssvg"]).architecture
    return load_policy("tiny", torch.device("cpu"), sizes=settle("tiny", sizes), head="ssvg")


def shaken(weights, part="", scale=0.02, seed=0):
    """A copy of `weights` with noise on those whose name holds `part`."""
    generator = torch.Generator().manual_seed(seed)
    return {
        name: weight.detach() + (part in name) * scale * torch.randn(weight.shape, generator=generator)
        for name, weight in weights.items()
    }


@torch.no_grad()
def with_weights(policy, weights):
    for name, parameter in policy.tuned().items():
        parameter.copy_(weights[name])
    return policy


def shaken_tiny(part="", scale=0.02, seed=0):
    policy = tiny()
    return with_weights(policy, shaken(policy.tuned(), part, scale, seed))


def rollout_worker(engine="torch", scratch=None, policy=None, seed=0, **settings):
    if engine == "vllm":
        gc.collect()  # Whenever an earlier vLLM is freed, it takes the state of any other in this process with it.
    policy, config = policy or tiny(), RolloutConfig(vllm_cache_gb=0.1, **settings)
    return RolloutWorker(policy, start_engine(engine, policy, config, scratch), config, seed)


def scored(worker, samples, estimator="vertex", step=1):
    """A batch as the learner is given it."""
    groups, views = worker.roll_out(Chunk(step, 0, samples))
    return [(groups, views, RewardWorker(ScoringConfig(), estimator).score(groups))]


def loss_of(objective, items, tally):
    return sum(objective.losses(items, tally))


def as_batch(samples):
    """A batch as a supervised stage is given it."""
    return [Chunk(1, 0, samples)]


def photo_of(image, name="photo"):
    image.save(file := io.BytesIO(), "PNG")
    return Photo(name, file.getvalue(), *image.size)


def sample_of(denses, size=None, expression="the thing"):
    """A sample with one target for each dense mask, on a blank photo."""
    height, width = size or denses[0].shape
    return Sample("id", photo_of(Image.new("RGB", (width, height))), expression, "val", _targets(denses))


def resized(sample, width, height):
    photo = photo_of(sample.photo.decode().resize((width, height)), f"{sample.photo.id}@{width}x{height}")
    denses = [np.asarray(Image.fromarray(masks.decode(mask)).resize((width, height))) for mask in sample.masks]
    return replace(sample, photo=photo, targets=_targets(denses))


def mixed_samples():
    """Photos of four sizes, most with two expressions. Some have no target, some one, some several."""
    pool = [scene_samples("val", number, seed=99) for number in range(60)]
    varied = [own for own in pool if {min(2, len(sample.targets)) for sample in own} == {0, 1, 2}]
    samples = []
    for own, size, counts in zip(
        varied, [(112, 112), (150, 100), (84, 130), (112, 112)], [(2, 0), (1, 2), (1,), (0, 1)], strict=False
    ):
        samples += [resized(next(s for s in own if min(2, len(s.targets)) == count), *size) for count in counts]
    assert len(samples) == 7
    return samples


def _targets(denses):
    return tuple(Target(masks.bounds(mask), mask) for mask in map(masks.encode, denses))


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def printed(capsys, *arguments):
    """What the command prints under --json, in this process."""
    capsys.readouterr()
    assert main([*map(str, arguments), "--json"]) == 0, capsys.readouterr().err
    return json.loads(capsys.readouterr().out)
