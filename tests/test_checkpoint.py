import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import shaken, tiny

from contour_rl.data.errors import UserError
from contour_rl.policy.checkpoint import load_policy, save_policy
from contour_rl.policy.config import ModelConfig, locate
from contour_rl.policy.model import Policy
from contour_rl.policy.untrained import scene_tokenizer

CPU = torch.device("cpu")


def test_a_saved_policy_loads_as_it_was(tmp_path):
    policy = tiny()
    policy.load_tuned(shaken(policy.tuned()))
    policy.contour.supervised_steps = 123
    save_policy(policy, tmp_path / "model")
    loaded = load_policy(str(tmp_path / "model"), CPU)
    torch.testing.assert_close(loaded.state_dict(), policy.state_dict(), atol=0, rtol=0)
    assert loaded.contour.supervised_steps == 123


def test_a_missing_tensor_is_named(tmp_path):
    folder = shutil.copytree(locate("tiny"), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    del weights["vlim.projector.1.bias"]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(UserError, match=r"vlim\.projector\.1\.bias"):
        load_policy(str(folder), CPU)


def test_another_librarys_model_folder_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen2"}))
    with pytest.raises(UserError, match="not a contour-rl checkpoint"):
        load_policy(str(tmp_path), CPU)


def test_the_shipped_checkpoint_is_under_5_mb():
    assert sum(path.stat().st_size for path in locate("tiny").iterdir()) < 5_000_000


def test_the_same_code_builds_the_papers_size():
    sizes = {"hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36, "vocab_size": 152681}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 2}
    config = ModelConfig(vision={}, text={"model_type": "qwen2", "tie_word_embeddings": True, **sizes, **heads})
    tokenizer = scene_tokenizer()
    with torch.device("meta"):
        vlim = Policy(config, tokenizer, torch.bfloat16).vlim
    counts = [sum(p.numel() for p in part.parameters()) for part in (vlim.tower, vlim.projector, vlim.language)]
    assert counts == [416_866_032, 13_644_800, 3_087_464_448]
    assert (vlim.grid_block, vlim.routed_blocks) == (18, list(range(3, 36, 4)))
