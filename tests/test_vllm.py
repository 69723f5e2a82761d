"""How vLLM gets its weights. Each vLLM has a process of its own, which runs this file."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import mixed_samples, needs_vllm, rollout_worker, shaken, tiny, with_weights

from contour_rl.data.records import Chunk
from contour_rl.policy.sync import flatten_weights

pytestmark = needs_vllm


def report(scratch, seed):
    """Of a vLLM whose base weights and adapter depend on the seed."""
    policy = tiny()
    assert policy.config.lora_alpha != policy.config.lora_rank  # Or vLLM would scale nothing.
    policy.load_state_dict(shaken(policy.state_dict(), "mlp.down_proj", 0.02, seed))
    worker = rollout_worker("vllm", scratch, policy)
    weights, files = shaken(policy.tuned(), "lora_", 0.02, seed), set(scratch.rglob("*"))
    worker.load(1, flatten_weights(with_weights(tiny(), weights)))
    rollouts = worker.roll_out(Chunk(1, 0, mixed_samples()[:1]))[0][0].rollouts

    from vllm.compilation.caching import aot_compile_hash_factors

    engine = worker.engine._llm.llm_engine
    return {
        "key": repr(aot_compile_hash_factors(engine.vllm_config)),
        "gap": max(float(np.abs(one.engine_log_probs - one.log_probs).max()) for one in rollouts),
        "changed": [name for name, own in policy.tuned().items() if not torch.equal(own, weights[name])],
        "written": [path.name for path in set(scratch.rglob("*")) - files],
        "adapters": sorted(engine.list_loras()),
    }


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """Of two that start together on an empty cache."""
    environment = os.environ | {"VLLM_CACHE_ROOT": str(tmp_path_factory.mktemp("cache"))}
    folders = [tmp_path_factory.mktemp("worker") for _ in range(2)]
    commands = [[sys.executable, __file__, folder, str(seed)] for seed, folder in enumerate(folders)]
    workers = [subprocess.Popen(command, env=environment) for command in commands]
    assert [worker.wait() for worker in workers] == [0, 0]
    return [json.loads((folder / "report.json").read_text()) for folder in folders]


def test_models_of_one_shape_share_a_compile_key_and_keep_their_own_weights(reports):
    assert reports[0]["key"] == reports[1]["key"]
    assert all(one["gap"] < 1e-3 for one in reports)


def test_a_refresh_writes_no_file_keeps_one_adapter_and_leaves_the_policy_alone(reports):
    assert [(one["written"], one["adapters"], one["changed"]) for one in reports] == [([], [2], [])] * 2


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / "report.json").write_text(json.dumps(report(folder, int(sys.argv[2]))))
