"""The commands of docs/paper.md, as they stand there, at the tiny size."""

import json
import os
import pickle
import re
import shlex
import subprocess
from pathlib import Path

import foreign
import pytest
from support import COMMAND, needs_vllm, run, write_json

from contour_rl.data import masks
from contour_rl.data.generate import scene_samples

SETS = {
    "refcoco": ("refs(unc).p", "train val testA testB"),
    "refcoco+": ("refs(unc).p", "train val testA testB"),
    "refcocog": ("refs(umd).p", "train val test"),
    "grefcoco": ("grefs(unc).json", "train val testA testB"),
}
SHORTER = {
    "sft": "steps=2 expressions_per_step=2 architecture.contour.channels=16 architecture.contour.layers=1",
    "train": "steps=2 groups_per_step=2 rollout.rollouts_per_group=2 rollout.engine=vllm rollout.vllm_cache_gb=0.1",
}


def write_benchmarks(root):
    (photos := root / "images/mscoco/images/train2014").mkdir(parents=True)
    number = 0
    for name, (file, splits) in SETS.items():
        images, annotations, refs = [], [], []
        for split in splits.split():
            number += 1
            sample = next(sample for sample in scene_samples("val", number, seed=5) if sample.targets)
            (photos / f"{number}.jpg").write_bytes(sample.photo.encoded)
            images.append({"id": number, "file_name": f"{number}.jpg", "width": 112, "height": 112})
            annotations.append({"id": number, "image_id": number, "segmentation": masks.to_json(sample.masks[0])})
            sentences = [{"sent_id": number, "sent": sample.expression}]
            refs.append({"image_id": number, "ann_id": number, "split": split, "sentences": sentences})
        write_json(root / name / "instances.json", {"images": images, "annotations": annotations})
        (root / name / file).write_bytes(json.dumps(refs).encode() if name == "grefcoco" else pickle.dumps(refs, 2))


@pytest.fixture
def desk(tmp_path):
    """How to run a command beside the benchmarks, with the checkpoint in the hub's cache."""
    write_benchmarks(tmp_path / "refer")
    foreign.put_in_hub_cache(tmp_path / "cache", "nvidia/LocateAnything-3B", foreign.write_locate_anything)
    return {"cwd": tmp_path, "env": os.environ | {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}}


@needs_vllm
def test_the_recipe_goes_from_locate_anything_to_all_eleven_splits(desk, tmp_path):
    page = (Path(__file__).parent.parent / "docs/paper.md").read_text()
    commands = [shlex.split(line)[1:] for line in re.search("```sh\n(.*?)```", page, re.DOTALL)[1].splitlines()]
    done = [run(*command, *SHORTER.get(command[0], "").split(), **desk) for command in commands]
    assert "The vllm engine's log-probs" in done[2].stderr
    expected = sorted(f"{name}/{split}" for name, (_, splits) in SETS.items() for split in splits.split()[1:])
    assert list(json.loads((tmp_path / "runs/eval-1/metrics.json").read_text())["splits"]) == expected
    assert [split for split in expected if f" {split} " in done[3].stdout] == expected
    assert len(expected) == 11


@pytest.mark.parametrize(
    "command", ["train paper data=d model={}", "eval {} d", "predict {} refer/images/mscoco/images/train2014 cup"]
)
def test_a_model_with_no_contour_head_is_refused_with_the_command_that_trains_one(desk, tmp_path, command):
    arguments = command.format("nvidia/LocateAnything-3B").split()
    done = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, **desk)
    (message,) = done.stderr.splitlines()
    assert "run contour-rl sft paper stage=2 model=nvidia/LocateAnything-3B data=" in message
    assert (done.returncode, (tmp_path / "runs").exists()) == (1, False)
