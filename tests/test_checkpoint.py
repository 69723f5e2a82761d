import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from support import mixed_samples, shaken, tiny, with_weights
from transformers import AutoConfig, AutoModelForCausalLM

from contour_rl.data.errors import UserError
from contour_rl.policy.checkpoint import load_policy, save_policy
from contour_rl.policy.config import Architecture, ModelConfig
from contour_rl.policy.manifest import settle
from contour_rl.policy.model import Policy
from contour_rl.policy.names import locate
from contour_rl.policy.packing import Query
from contour_rl.policy.untrained import scene_tokenizer

CPU = torch.device("cpu")


def test_a_saved_policy_loads_as_it_was(tmp_path):
    policy = tiny()
    with_weights(policy, shaken(policy.tuned()))
    policy.contour.supervised_steps = 123
    save_policy(policy, tmp_path / "model")
    loaded = load_policy(str(tmp_path / "model"), CPU)
    torch.testing.assert_close(loaded.state_dict(), policy.state_dict(), atol=0, rtol=0)
    assert loaded.contour.supervised_steps == 123


def test_plain_transformers_and_peft_load_the_language_model_and_its_adapter(tmp_path):
    policy = tiny()
    with_weights(policy, shaken(policy.tuned(), "lora_"))
    save_policy(policy, tmp_path / "model")
    assert {path.suffix for path in (tmp_path / "model").iterdir()} == {".json", ".safetensors"}
    reading = policy.vlim([Query(policy.vlim.look([mixed_samples()[0].photo])[0], "the red one")])
    embeddings, ours = policy.vlim.embed(reading.packed)[None], policy.vlim.language.lm_head(reading.final)

    base = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path / "model"))
    base.load_state_dict(load_file(tmp_path / "model/model.safetensors"), strict=False)
    assert (base(inputs_embeds=embeddings).logits[0] - ours).abs().max() > 0.1
    for model in (
        PeftModel.from_pretrained(base, tmp_path / "model"),
        AutoModelForCausalLM.from_pretrained(tmp_path / "model"),
    ):
        torch.testing.assert_close(model(inputs_embeds=embeddings).logits[0], ours, atol=1e-4, rtol=0)


def test_only_the_parts_that_are_untrained_can_change_their_sizes():
    asked = Architecture(max_patches=64, contour={"step_bound": 0.1})
    settled = settle("tiny-untrained", asked)
    assert (settled.max_patches, settled.contour.step_bound, settled.contour.width) == (64, 0.1, 48)
    assert settle("tiny", Architecture(max_patches=64, lora_rank=8)).max_patches == 64
    for wrong, key in ((asked, "contour.step_bound=0.2"), (Architecture(lora_rank=4), "lora_rank=8")):
        with pytest.raises(UserError, match=f"architecture.{key}"):
            settle("tiny", wrong)


def test_a_missing_tensor_is_named(tmp_path):
    folder = shutil.copytree(locate("tiny")[0], tmp_path / "model")
    weights = load_file(folder / "heads.safetensors")
    del weights["projector.1.bias"]
    save_file(weights, folder / "heads.safetensors")
    with pytest.raises(UserError, match=r"projector\.1\.bias"):
        load_policy(str(folder), CPU)


def test_another_librarys_model_folder_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert"}))
    with pytest.raises(UserError, match="not a contour-rl checkpoint"):
        load_policy(str(tmp_path), CPU)


def test_the_shipped_checkpoint_is_under_5_mb():
    assert sum(path.stat().st_size for path in locate("tiny")[0].iterdir()) < 5_000_000


def test_the_same_code_builds_the_papers_size():
    sizes = {"hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36, "vocab_size": 152681}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 2}
    config = ModelConfig(
        vision={"model_type": "moonvit"}, text={"model_type": "qwen2", "tie_word_embeddings": True, **sizes, **heads}
    )
    tokenizer = scene_tokenizer()
    with torch.device("meta"):
        vlim = Policy(config, tokenizer, torch.bfloat16).vlim
    counts = [sum(p.numel() for p in part.parameters()) for part in (vlim.tower, vlim.projector, vlim.language)]
    assert counts == [416_866_032, 13_644_800, 3_087_464_448]
    assert (vlim.grid_block, vlim.routed_blocks) == (18, list(range(3, 36, 4)))
