"""The CUDA branches. Every test runs on the simulated device, and again on a real GPU if there is one."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import simulation
from gpu_checks import CHECKS
from PIL import Image
from running import rows
from support import COMMAND, needs_spacy, run

from contour_rl.data.generate import scene_samples

TESTS = Path(__file__).parent
needs_simulation = pytest.mark.skipif(bool(simulation.why_unsupported()), reason=str(simulation.why_unsupported()))
SHORT = ["steps=3", "eval_split=val", "eval_expressions=16", "cluster.address=none"]


@dataclass
class Device:
    name: str
    environment: dict

    def run(self, *commands, **variables):
        """With no C compiler on the PATH, unless `variables` bring one back. Gives all that was printed."""
        environment = self.environment | {"PATH": "/nonexistent"} | variables
        environment.pop("CC", None)
        if self.name == "simulated":  # One process takes them all, to save the imports.
            lines = [[sys.executable, TESTS / "simulate.py", *(w for words in commands for w in ("+", *words))]]
            del lines[0][2]
        else:
            lines = [[*COMMAND, *words] for words in commands]
        said = ""
        for line in lines:
            done = subprocess.run(list(map(str, line)), env=environment, capture_output=True, text=True, timeout=1800)
            assert done.returncode == 0, done.stderr
            said += done.stdout + done.stderr
        return said


def real_gpu():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": os.environ["CONTOUR_RL_TEST_GPU"], "DS_ACCELERATOR": "cuda"}
    probe = [sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]
    if not shutil.which("nvidia-smi") or subprocess.run(probe, env=environment).returncode:
        pytest.skip("needs a GPU")
    return Device("real", environment)


@pytest.fixture(scope="module", params=[pytest.param("simulated", marks=needs_simulation), "real"])
def device(request):
    return real_gpu() if request.param == "real" else Device("simulated", dict(os.environ))


@pytest.fixture(scope="module")
def failures(device, tmp_path_factory):
    path = tmp_path_factory.mktemp("checks") / "failures.json"
    subprocess.run([sys.executable, TESTS / "gpu_checks.py", device.name, path], env=device.environment, check=True)
    return json.loads(path.read_text())


@pytest.mark.parametrize("name", CHECKS)
def test_on_the_device(failures, name):
    if name in failures:
        pytest.fail(failures[name], pytrace=False)


@pytest.fixture
def photo(tmp_path):
    scene_samples("val", 0, seed=99)[0].photo.decode().save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


def test_every_stage_eval_and_predict_run_with_no_c_compiler(device, scenes, photo, tmp_path):
    one, two, three = (tmp_path / name for name in ("one", "two", "three"))
    sft = ["sft", "tiny", f"data={scenes}", "expressions_per_step=8", *SHORT]
    said = device.run(
        [*sft, "stage=1", "sft.tune=all", f"out={one}"],
        [*sft, "stage=2", "model=tiny", "learner.activation_checkpointing=true", "sft.dropout=0.1", f"out={two}"],
        ["train", "tiny", f"data={scenes}", f"model={two / 'final'}", "groups_per_step=8", *SHORT, f"out={three}"],
        ["train", "tiny", f"data={scenes}", "groups_per_step=4", *SHORT, f"out={tmp_path / 'check'}", "--check"],
        ["eval", three / "final", scenes, "--out", tmp_path / "eval"],
        ["predict", three / "final", photo, "all things", "--out", tmp_path / "found"],
        SIMULATED_REPORT=str(tmp_path / "report.json"),
    )
    assert said.count("on 1 GPU") >= 4
    assert "Going on with" not in said
    assert "storage: weights and moments come back" in said
    for folder in (one, two, three):
        assert [row["learner/skipped"] for row in rows(folder)] == [0, 0, 0]
        assert rows(folder)[-1]["workers/learner_0/gpu_gib"] > 0
    assert json.loads((three / "summary.json").read_text())["after"]["giou"] > 0.3
    assert Image.open(next((tmp_path / "found").rglob("*.jpg"))).size >= Image.open(photo).size
    if device.name == "simulated":
        report = json.loads((tmp_path / "report.json").read_text())
        assert report["triton_ops"] == 0
        assert report["graph_replays"] > report["graph_captures"] > 0


@needs_spacy
def test_the_ssvg_head_trains_evaluates_and_predicts_with_no_c_compiler(device, scenes, photo, tmp_path):
    out = tmp_path / "run"
    said = device.run(
        ["sft", "tiny", "head=ssvg", f"data={scenes}", "expressions_per_step=8", *SHORT, f"out={out}"],
        ["eval", out / "final", scenes, "--out", tmp_path / "eval"],
        ["predict", out / "final", photo, "the red circle", "--out", tmp_path / "found"],
    )
    assert "on 1 GPU" in said
    assert all(row["grad_norm/head"] > 0 for row in rows(out))
    assert list((tmp_path / "found").rglob("*.json"))


def test_a_run_that_cannot_compile_says_so_and_follows_the_cpus_run(device, scenes, tmp_path):
    words = ["train", "tiny", f"data={scenes}", "groups_per_step=8", "precision=fp32", *SHORT]
    said = device.run([*words, "compile=true", f"out={tmp_path / 'gpu'}"], TRITON_CACHE_DIR=str(tmp_path / "triton"))
    assert said.count("Going on without torch.compile") == 1
    run(*words, f"out={tmp_path / 'cpu'}")
    for found, expected in zip(rows(tmp_path / "gpu"), rows(tmp_path / "cpu"), strict=True):
        for name in ("reward/mean", "grad_norm/vlim", "grad_norm/head"):
            assert found[name] == pytest.approx(expected[name], rel=0.1), name


def test_compiled_code_passes_its_checks_on_a_real_gpu(scenes, tmp_path):
    words = ["train", "tiny", f"data={scenes}", "groups_per_step=8", "compile=true", *SHORT, f"out={tmp_path}"]
    assert "Going on with" not in real_gpu().run(words, PATH=os.environ["PATH"])
    assert all(row["tokens/ratio"] == pytest.approx(1, abs=0.02) for row in rows(tmp_path))


@needs_simulation
def test_the_paper_size_stays_within_its_launches_and_syncs():
    """These are counts, so they are the same on any machine."""
    command = [sys.executable, TESTS.parent / "benchmarks/gpu_model.py", "step_4", "segmenter", "--json"]
    found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert found["replay_test_passed"]
    assert found["step_4_launches"] < 18_000
    assert found["step_4_syncs"] < 90
    assert found["segmenter_launches"] < 3_600
