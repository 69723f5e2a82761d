"""Which package may import which, and what stays out of light paths."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
ROWS = [
    ["data"],
    ["policy", "monitor"],
    ["reward"],
    ["rollout", "learner", "sft", "evaluation"],
    ["cluster"],
    ["scripts"],
]
ROW_OF = {package: index for index, row in enumerate(ROWS) for package in row}


@pytest.mark.parametrize("package", ROW_OF)
def test_a_package_imports_only_from_rows_below_its_own_and_only_cluster_imports_ray(package):
    source = "\n".join(path.read_text() for path in (ROOT / package).rglob("*.py"))
    used = set(re.findall(r"^\s*(?:from|import) contour_rl\.(\w+)", source, re.MULTILINE))
    assert "data" in used
    assert [other for other in used - {package} if ROW_OF[other] >= ROW_OF[package]] == []
    assert bool(re.search(r"^\s*(from|import) ray\b", source, re.MULTILINE)) == (package == "cluster")


def loaded_by(*arguments):
    code = "import sys; from contour_rl.scripts.cli import main; print(main(sys.argv[1:]), *sys.modules)"
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=True)
    status, *modules = done.stdout.splitlines()[-1].split()
    return int(status), set(modules)


def test_a_config_error_does_not_wait_for_torch():
    status, modules = loaded_by("train", "tiny", "setps=1")
    assert status == 1
    assert not modules & {"torch", "ray", "ot", "pyarrow"}


def test_a_run_without_ray_imports_none_of_ray_vllm_and_spacy(scenes, tmp_path):
    status, modules = loaded_by("train", "tiny", f"data={scenes}", f"out={tmp_path}", "steps=1", "cluster.address=none")
    assert status == 0
    assert modules & {"deepspeed", "ot", "ray", "spacy", "vllm"} == {"deepspeed", "ot"}
