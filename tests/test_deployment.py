"""The image, the KubeRay manifest, the Slurm script and the bounds on libraries, as far as they can be run here."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
ALLOWED = {one.name: one.specifier for one in map(Requirement, PROJECT["project"]["dependencies"])}
TESTED = dict(pin.split("==") for pin in PROJECT["tool"]["uv"]["constraint-dependencies"])
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"


def test_the_manifest_asks_for_a_token_and_names_the_ray_that_the_image_installs(tmp_path):
    dockerfile = (ROOT / "Dockerfile").read_text()
    (pinning,) = re.findall(r"^RUN (.*>pins\.txt)$", dockerfile, re.MULTILINE)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    subprocess.run(["sh", "-c", pinning], cwd=tmp_path, env={"PATH": PATH}, check=True)
    assert 'pip install --constraint pins.txt ".[cluster,vllm]"' in dockerfile
    cluster = yaml.safe_load((ROOT / "examples/clusters/rayjob.yaml").read_text())["spec"]["rayClusterSpec"]
    assert f"ray=={cluster['rayVersion']}" in (tmp_path / "pins.txt").read_text().splitlines()
    assert cluster["authOptions"] == {"mode": "token"}


def test_the_image_is_given_all_that_the_package_is_built_from():
    kept = {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
    assert kept == {"LICENSE", "README.md", "pyproject.toml", *PROJECT["tool"]["setuptools"]["package-dir"].values()}


@pytest.mark.parametrize("name", ["deepspeed", "peft", "pot", "ray", "tensorboard", "torch", "transformers"])
def test_a_library_whose_private_parts_we_use_is_allowed_up_to_the_tested_release(name):
    major, minor, _ = TESTED[name].split(".")
    assert TESTED[name] in ALLOWED[name]
    assert f"{major}.{int(minor) + 1}.0" not in ALLOWED[name]


def test_the_oldest_supported_torch_and_transformers_are_allowed():
    assert "2.11.0" in ALLOWED["torch"]
    assert "5.17.0" in ALLOWED["transformers"]


@pytest.mark.parametrize("nodes", [1, 3])
def test_the_slurm_script_gives_every_node_its_cores_and_the_run_every_gpu(tmp_path, nodes):
    for name in ("srun", "ray", "contour-rl"):
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$@"\n')
    (tmp_path / "hostname").write_text("#!/bin/sh\necho 127.0.0.1\n")
    for path in tmp_path.iterdir():
        path.chmod(0o755)
    slurm = {"SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "16", "SLURM_GPUS_ON_NODE": "4", "SLURMD_NODENAME": "first"}
    environment = slurm | {"SLURM_JOB_NUM_NODES": str(nodes), "HOME": str(tmp_path), "PATH": f"{tmp_path}:{PATH}"}
    command = ["bash", ROOT / "examples/clusters/slurm.sh", "train", "paper"]
    lines = subprocess.check_output(command, env=environment, text=True, timeout=60).splitlines()
    sruns = [line.partition(" env ")[0].split() for line in lines if line.startswith("srun")]
    assert sum(int(word.partition("=")[2]) for own in sruns for word in own if word.startswith("--nodes=")) == nodes
    assert all("--cpus-per-task=16" in own for own in sruns)
    assert f"contour-rl train paper cluster.address=127.0.0.1:20007 cluster.gpus={4 * nodes}" in lines
