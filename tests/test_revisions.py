"""Hub names with and without a revision, on a Hugging Face cache that the tests lay out, with the hub offline."""

import shutil

import numpy as np
import pytest
from huggingface_hub import constants

from contour_rl.cluster.config import TrainRun
from contour_rl.cluster.run import Run
from contour_rl.data.errors import UserError
from contour_rl.policy import Segmenter, names
from contour_rl.scripts.configs import load_config

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    """lab/model, whose main is at NEW, and whose tag v1 and first pull request are at OLD."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(names, "_commits", {})
    folder = tmp_path / "hub/models--lab--model"
    for commit in (OLD, NEW):
        shutil.copytree(names.locate("tiny")[0], folder / "snapshots" / commit)
    with (folder / "snapshots" / NEW / "config.json").open("a") as file:
        file.write("\n")
    (folder / "refs/refs/pr").mkdir(parents=True)
    for ref, commit in {"main": NEW, "v1": OLD, "refs/pr/1": OLD}.items():
        (folder / "refs" / ref).write_text(commit)
    return folder


def found(model, **options):
    return [folder.name for folder in names.locate(names.absolute(model), **options)]


def test_a_commit_a_tag_and_a_branch_are_found_in_the_cache():
    assert found("lab/model") == found("lab/model@main") == [NEW]
    assert found(f"lab/model@{OLD}") == found("lab/model@v1") == found("lab/model@refs/pr/1") == [OLD]
    assert found(f"lab/model@v1+lab/model@{NEW}") == [OLD, NEW]
    assert Segmenter.from_pretrained("lab/model@v1", "cpu").predict(np.zeros((56, 56, 3), np.uint8), ["it"])


def test_a_folder_may_have_an_at_sign_in_its_name(tmp_path):
    (tmp_path / "runs/lr@3").mkdir(parents=True)
    assert found("runs/lr@3") == ["lr@3"]
    assert found("runs/lr@3+lab/model@v1") == ["lr@3", OLD]


@pytest.mark.parametrize("model", ["lab/model@", "lab/model@a@b", "lab/model@../x", "tiny@v1", "hub/final@v1"])
def test_a_misplaced_revision_is_explained(model):
    with pytest.raises(UserError, match="a revision follows a hub name only"):
        found(model)


def test_a_revision_that_is_not_cached_is_not_replaced_by_one_that_is():
    with pytest.raises(UserError, match="lab/model@v2 is not a folder, and can't be had"):
        found("lab/model@v2")


def test_the_weights_are_of_the_commit_whose_config_was_read(repository):
    assert found("lab/model", weights=False) == [NEW]
    (repository / "refs/main").write_text(OLD)
    assert found("lab/model") == [NEW]


def test_a_resume_is_refused_once_main_has_moved_and_goes_on_with_the_old_commit(repository, scenes, tmp_path):
    def start(model):
        names._commits.clear()  # As in a new process.
        Run(load_config(TrainRun, "tiny", [f"model={model}", f"data={scenes}", "out=run"]), {}).close()

    start("lab/model")
    (tmp_path / "run/checkpoints/step-1").mkdir(parents=True)
    (repository / "refs/main").write_text(OLD)
    with pytest.raises(UserError, match="another model"):
        start("lab/model")
    start(f"lab/model@{NEW}")
