import gc
import os
from pathlib import Path

import pytest

os.environ["OMP_NUM_THREADS"] = "1"  # Two tests run at a time. It must be set before numpy is imported.

from contour_rl.cluster.offline import keep_local
from contour_rl.data.generate import write_scenes

keep_local()
# The tests are the same on a machine with a GPU. Only those of test_gpu.py are shown it.
os.environ.setdefault("CONTOUR_RL_TEST_GPU", os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0])
os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")

LONGEST = (
    "test_runs",
    "test_faults",
    "test_cluster",
    "test_gpu",
    "test_swapping",
    "test_network",
    "test_s3",
    "test_recipe",
)


def pytest_collection_modifyitems(items):
    """The longest files start first, so that both workers end together."""
    items.sort(key=lambda item: (*LONGEST, item.path.stem).index(item.path.stem))


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A small generated data set, unlike any that the shipped checkpoint has seen."""
    folder = tmp_path_factory.mktemp("scenes") / "data"
    write_scenes(folder, train=60, val=8, seed=99)
    return folder


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("CONTOUR_RL_TEST_DATA")
    if not folder:
        pytest.skip("CONTOUR_RL_TEST_DATA does not name the folder of real data that docs/architecture.md describes")
    return Path(folder)


@pytest.fixture
def one_rank():
    """This process as the only rank of a DeepSpeed job."""
    import torch
    from deepspeed.utils import groups

    from contour_rl.learner.engine import join

    gc.collect()  # An earlier test's vLLM takes the process group with it, which DeepSpeed has kept a copy of.
    groups._WORLD_GROUP = None
    join(0, 1, "", torch.device("cpu"))


@pytest.fixture(scope="session")
def short_run(tmp_path_factory):
    """The settings of a run whose epochs last under five steps."""
    write_scenes(data := tmp_path_factory.mktemp("few") / "data", train=4, val=3, seed=98)
    sizes = ["steps=24", "groups_per_step=8", "rollout.groups_per_chunk=4", "rollout.rollouts_per_group=4"]
    return ["train", "tiny", f"data={data}", "eval_split=val", "checkpoint_every=4", "eval_every=10", *sizes]


@pytest.fixture(scope="session")
def unbroken(short_run, tmp_path_factory):
    from support import run

    run(*short_run, f"out={(out := tmp_path_factory.mktemp('unbroken'))}", "cluster.address=none")
    return out
