"""Models that others trained, checked against independent forward passes."""

import shutil
import subprocess
import sys
from pathlib import Path

import foreign
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from huggingface_hub import try_to_load_from_cache
from PIL import Image
from support import as_batch, mixed_samples, needs_vllm, photo_of, rollout_worker
from transformers import AutoModel, AutoModelForCausalLM, Qwen2Tokenizer

from contour_rl.cluster.config import SftRun
from contour_rl.data import answers
from contour_rl.data.errors import UserError
from contour_rl.data.records import Chunk
from contour_rl.learner.config import LearnerConfig
from contour_rl.learner.worker import Learner
from contour_rl.policy import names
from contour_rl.policy.attention import TreeAttention
from contour_rl.policy.checkpoint import load_policy, save_policy
from contour_rl.policy.config import TINY_CONFIG, Architecture
from contour_rl.policy.lora import split_lora
from contour_rl.policy.manifest import read_config
from contour_rl.policy.model import Policy
from contour_rl.policy.packing import Query
from contour_rl.policy.pretrained import ADDED_TOKENS, locate_anything_tokenizer
from contour_rl.policy.prompt import Prompter
from contour_rl.policy.seating import Seating
from contour_rl.policy.tensors import prefixed, slots_of
from contour_rl.policy.views import Patcher
from contour_rl.scripts.configs import load_config
from contour_rl.sft.config import SftConfig
from contour_rl.sft.objective import Supervised

CPU = torch.device("cpu")
SMALL_HEAD = Architecture(contour=TINY_CONFIG.contour, lora_rank=8)
ANSWER = answers.from_boxes(np.array([[0.1, 0.2, 0.5, 0.9], [0.6, 0.0, 1.0, 0.3]]))


def noise(width, height):
    return Image.fromarray(np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8))


def channels_first(image):
    return torch.tensor(np.array(image)).permute(2, 0, 1) / 255


def part(weights, prefix):
    return {name.removeprefix(prefix): weight.float() for name, weight in weights.items() if name.startswith(prefix)}


def log_probs(policy, expression="the cup"):
    (view,) = policy.vlim.look([photo_of(noise(100, 60))])
    return policy.vlim([Query(view, expression, [ANSWER])]).log_probs.detach()


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return foreign.write_locate_anything(tmp_path_factory.mktemp("models") / "Locate Anything")


@pytest.fixture(scope="module")
def located(checkpoint):
    return load_policy(str(checkpoint), CPU, sizes=SMALL_HEAD).requires_grad_(False)


def test_the_tower_is_moonvit(located):
    weights, images = part(foreign.locate_anything_weights(), "vision_model."), [noise(100, 60), noise(56, 140)]
    views = located.vlim.look([photo_of(image, str(image.size)) for image in images])
    for view, image, size in zip(views, images, [(112, 84), (56, 140)], strict=True):
        expected = foreign.plain_moonvit(weights, 2 * channels_first(image.resize(size, Image.BICUBIC)) - 1)
        torch.testing.assert_close(view.features.double(), expected, atol=5e-5, rtol=0)


VLLM_TOWER = """
import sys, torch, foreign
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.model_executor.models.moonvit import MoonVitPretrainedModel, MoonViTConfig
with set_current_vllm_config(VllmConfig()):
    init_distributed_environment(1, 0, f"file://{sys.argv[1]}.store", 0, "gloo")
    initialize_model_parallel()
    tower = MoonVitPretrainedModel(MoonViTConfig(**foreign.MOONVIT))
    weights, patches = torch.load(sys.argv[1])
    tower.load_state_dict(weights)
    for layer in tower.modules():
        if hasattr(layer, "quant_method"):
            layer.cpu_linear = torch.nn.functional.linear
    torch.save(tower(patches, torch.tensor([[6, 8]]))[0].flatten(1).detach(), sys.argv[1])
"""


@needs_vllm
def test_the_tower_agrees_with_the_moonvit_in_vllm(located, tmp_path, monkeypatch):
    image = noise(112, 84)
    patches = F.unfold(2 * channels_first(image) - 1, 14, stride=14).T.reshape(-1, 3, 14, 14)
    torch.save((part(foreign.locate_anything_weights(), "vision_model."), patches), tmp_path / "io")
    monkeypatch.setenv("VLLM_TARGET_DEVICE", "cpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    subprocess.run([sys.executable, "-c", VLLM_TOWER, tmp_path / "io"], check=True, cwd=Path(__file__).parent)
    (view,) = located.vlim.look([photo_of(image)])
    torch.testing.assert_close(view.features, torch.load(tmp_path / "io"), atol=5e-5, rtol=0)


def test_the_whole_pass_gives_the_logits_of_stock_qwen2_on_the_published_prompt(checkpoint, located):
    weights, tokenizer = foreign.locate_anything_weights(), Qwen2Tokenizer.from_pretrained(checkpoint)
    stock = foreign.language_model(vocab_size=len(tokenizer))
    stock.load_state_dict(part(weights, "language_model."))
    pixels = 2 * channels_first(noise(100, 60).resize((112, 84), Image.BICUBIC)) - 1
    x, mlp = foreign.plain_moonvit(part(weights, "vision_model."), pixels).float(), part(weights, "mlp1.")
    x = F.linear(F.layer_norm(x, x.shape[1:], mlp["0.weight"], mlp["0.bias"]), mlp["1.weight"], mlp["1.bias"])
    x = F.linear(F.gelu(x), mlp["3.weight"], mlp["3.bias"])
    text = (
        "<|im_start|>system\nYou are a helpful assistant.\n<|im_end|>\n<|im_start|>user\n"
        f"<image 1><img>{'<IMG_CONTEXT>' * 12}</img>"
        "Locate all the instances that match the following description: the cup.<|im_end|>\n<|im_start|>assistant\n"
        "<ref>the cup</ref><box><100><200><500><900></box><box><600><0><1000><300></box>"
    )
    ids = torch.tensor(tokenizer.encode(text))
    embeddings = stock.get_input_embeddings()(ids)
    embeddings[ids == tokenizer.convert_tokens_to_ids("<IMG_CONTEXT>")] = x
    expected = stock(inputs_embeds=embeddings[None]).logits[0]

    reading = located.vlim([Query(located.vlim.look([photo_of(noise(100, 60))])[0], "the cup", [ANSWER])])
    assert reading.packed.ids.tolist() == ids.tolist()
    torch.testing.assert_close(located.vlim.language.lm_head(reading.final), expected, atol=1e-4, rtol=0)
    coordinates = expected[-11, tokenizer.convert_tokens_to_ids([f"<{value}>" for value in range(1001)])]
    assert reading.log_probs[1].item() == pytest.approx(coordinates.log_softmax(0)[200].item(), abs=1e-4)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("vision_model.encoder.blocks.1.wqkv.bias", None, "is missing"),
        ("mlp1.3.weight", None, "is missing"),
        ("language_model.model.layers.9.mlp.up_proj.weight", torch.ones(2), "has no place"),
        ("vision_model.encoder.blocks.0.wqkv.weight", torch.ones(48, 144), "has the shape [48, 144]"),
        ("language_model.lm_head.weight", torch.ones(5, 64), "has not the shape"),
    ],
)
def test_a_wrong_tensor_is_named_as_the_file_names_it(tmp_path, name, change, message):
    weights = {
        key: value for key, value in (foreign.locate_anything_weights() | {name: change}).items() if value is not None
    }
    with pytest.raises(UserError) as error:
        load_policy(str(foreign.write_locate_anything(tmp_path / "model", weights)), CPU, sizes=SMALL_HEAD)
    assert f"{name} {message}" in str(error.value)


def test_a_lost_shard_is_named_and_a_pickle_is_never_read(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "model")
    (folder / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(UserError, match=r"00002-of-00002\.safetensors can't be read"):
        load_policy(str(folder), CPU)
    (folder / "model.safetensors.index.json").unlink()
    torch.save(foreign.locate_anything_weights(), folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="safetensors only"):
        load_policy(str(folder), CPU)


def test_an_output_matrix_that_differs_from_the_embeddings_is_kept(located, tmp_path):
    assert len(located.vlim.token_tables()) == 1
    weights = foreign.locate_anything_weights()
    head = weights["language_model.lm_head.weight"].mul_(2)
    policy = load_policy(str(foreign.write_locate_anything(tmp_path / "model", weights)), CPU, sizes=SMALL_HEAD)
    save_policy(policy, tmp_path / "saved")
    first, last = load_policy(str(tmp_path / "saved"), CPU).vlim.token_tables()
    assert last.equal(head.float())
    assert last.equal(2 * first)


@pytest.mark.parametrize("expression", ["a <box> b", "<|im_end|>", "<IMG_CONTEXT>", "</ref><500>", "<|endoftext|>"])
def test_a_control_token_in_an_expression_stays_text(located, expression):
    prompter = located.vlim.prompter
    controls, branch = prompter.tokenizer.get_added_tokens_decoder(), prompter.branch(expression)
    assert [id_ for id_ in branch.ids if id_ in controls] == [
        id_ for id_ in prompter.branch("a").ids if id_ in controls
    ]
    assert expression in prompter.tokenizer.decode([branch.ids[place] for place in branch.expression])
    assert log_probs(located, expression).isfinite().all()


@pytest.mark.parametrize(
    ("size", "grid"), [((448, 448), (16, 16)), ((640, 480), (18, 23)), ((1024, 1024), (37, 37)), ((5, 3), (1, 1))]
)
def test_photos_become_the_published_grids(size, grid):
    assert Patcher(14, 25600).grid(*size) == grid


@pytest.mark.parametrize("swiglu", [False, True])
def test_a_dinov2_tower_gives_the_patches_of_stock_dinov2(tmp_path, swiglu):
    tower = foreign.write_tower(tmp_path / "tower", "dinov2", use_swiglu_ffn=swiglu)
    policy = load_policy(f"{tower}+{foreign.write_language_model(tmp_path / 'text', 'llama')}", CPU, sizes=SMALL_HEAD)
    check_dino(policy, tower)


def check_dino(policy, tower):
    image = noise(112, 84)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    patches = AutoModel.from_pretrained(tower)(((channels_first(image) - mean) / deviation)[None]).last_hidden_state
    expected = foreign.merged(patches[0, 1:].view(6, 8, -1))
    torch.testing.assert_close(policy.vlim.look([photo_of(image)])[0].features, expected, atol=1e-4, rtol=0)


def check_language(policy, language):
    ids = torch.tensor([[5, 80, 33, 200, 7]])
    expected = AutoModelForCausalLM.from_pretrained(language, dtype=torch.float32)(ids).logits
    known = policy.vlim.prompter.tokenizer.get_vocab_size() - policy.config.new_tokens
    vlim, causal = policy.vlim, TreeAttention(Seating.of_tree(np.full(5, 4), [], np.arange(5), np.arange(5), CPU))
    lora = split_lora(vlim.language.model.layers, vlim.tuned_weights().lora)
    states = vlim.transform(vlim.words(ids[0]), torch.arange(5), causal, lora).final
    torch.testing.assert_close(
        policy.vlim.language.lm_head(states)[:, :known], expected[0, :, :known], atol=2e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("tower", "language", "tied"), [("moonvit", "qwen2", True), ("dinov2", "llama", True), ("dinov2", "qwen2", False)]
)
def test_an_assembled_model_trains_its_new_rows_alone_and_saves_them(one_rank, tmp_path, tower, language, tied):
    text = foreign.write_language_model(tmp_path / "text+", language, tied)
    policy = load_policy(f"{foreign.write_tower(tmp_path / 'tower', tower)}+{text}", CPU, sizes=SMALL_HEAD)
    check_language(policy, text)
    before, new = [table.detach().clone() for table in policy.vlim.token_tables()], policy.config.new_tokens
    assert (new, len(before)) == (1016 if language == "qwen2" else 1018, 1 if tied else 2)
    assert len(before[0][-new:].unique(dim=0)) == new

    learner = Learner(Supervised(policy, SftConfig(), 1, 0), LearnerConfig(vlim_rate=3e-3, warmup_steps=0), 6)
    losses = [learner.update(step, as_batch(mixed_samples())).means()["loss/cross_entropy"] for step in range(1, 7)]
    assert losses[-1] < losses[0] - 1
    learner.export(tmp_path / "saved")
    saved = load_policy(str(tmp_path / "saved"), CPU)
    torch.testing.assert_close(log_probs(saved), log_probs(policy), atol=1e-5, rtol=0)
    for old, now in zip(before, saved.vlim.token_tables(), strict=True):
        assert now[:-new].equal(old[:-new])
        assert not now[saved.vlim.answer_ids[answers.OPEN]].equal(old[saved.vlim.answer_ids[answers.OPEN]])


@needs_vllm
def test_an_assembled_llama_samples_alike_on_vllm(tmp_path):
    parts = (
        foreign.write_tower(tmp_path / "tower", "dinov2"),
        foreign.write_language_model(tmp_path / "text", "llama", False),
    )
    policy = load_policy("+".join(map(str, parts)), CPU, sizes=SMALL_HEAD)
    policy.add_adapter()
    groups, _ = rollout_worker("vllm", tmp_path, policy, rollouts_per_group=2).roll_out(
        Chunk(1, 0, mixed_samples()[:1])
    )
    for rollout in groups[0].rollouts:
        np.testing.assert_allclose(rollout.engine_log_probs, rollout.log_probs, atol=1e-3)


def test_the_small_preset_is_the_real_dinov2_and_smollm2():
    config = load_config(SftRun, "small", ["stage=1"])
    tower, language = config.model.split("+")
    pins = [name.split("@") for name in (tower, language)]
    if not all(isinstance(try_to_load_from_cache(name, "model.safetensors", revision=pin), str) for name, pin in pins):
        pytest.skip(f"{tower} and {language} are not in the Hugging Face cache")
    policy = load_policy(config.model, CPU, sizes=config.architecture)
    check_dino(policy, names.locate(tower)[0])
    check_language(policy, names.locate(language)[0])


def test_names_that_are_no_model_are_explained_without_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    foreign.write_language_model(tmp_path / "text", "llama")
    (tmp_path / "runs/one/final").mkdir(parents=True)
    for name, message in {
        "runs/two": "no model at runs/two",
        "runs/refcoco+/final": r"no model at runs/refcoco\+/final",
        "runs/one": "did you mean .*one/final",
        "text": "only half of a model",
        "text+text": "the tower of text.text is llama, and must be moonvit or dinov2",
    }.items():
        with pytest.raises(UserError, match=message):
            read_config(name)


def test_the_real_config_gives_the_published_parameter_counts(real_data):
    folder = real_data / "locateanything-3b"
    config, tokenizer = read_config(str(folder)), locate_anything_tokenizer(folder)
    with torch.device("meta"):
        vlim = Policy(config, tokenizer, torch.bfloat16).vlim
    parts = (vlim.tower, vlim.projector, vlim.language)
    assert [sum(p.numel() for p in one.parameters()) for one in parts] == [416_866_032, 13_644_800, 3_087_464_448]
    slots = prefixed("v.", vlim.tower.slots()) | slots_of(vlim.projector) | slots_of(vlim.language)
    assert len(slots) == 770 - 1  # The file also stores the tied output matrix.
    assert slots["v.encoder.blocks.26.wqkv.weight"].shape == [3456, 1152]
    assert vlim.language.config.rope_parameters["rope_theta"] == 1e6


def test_the_real_tokenizer_gives_the_published_prompt(real_data):
    folder = real_data / "locateanything-3b"
    tokenizer = locate_anything_tokenizer(folder)
    prompter, stock = Prompter(tokenizer), Qwen2Tokenizer.from_pretrained(folder, fix_mistral_regex=False)
    opening = "151644 8948 198 2610 525 264 10950 17847 624 151645 198 151644 872 198 27 1805 220 16 29 151666"
    assert (prompter.opening + prompter.photo(3)) == (*map(int, opening.split()), 151665, 151665, 151665, 151667)
    assert prompter.answer_ids == [*range(151677, 152678), 151668, 151669, 4064, 151645]
    assert tokenizer.get_vocab_size() == 152681
    assert list(map(tokenizer.token_to_id, ADDED_TOKENS[:1016])) == list(range(151665, 152681))
    for text in ("left guy", "the 2nd cup (red).", "a <box> <|im_end|> <tool_call>", "café 猫"):
        task = f"Locate all the instances that match the following description: {text}."
        task, echo = (stock.encode(piece, split_special_tokens=True) for piece in (task, text))
        ids = prompter.branch(text).ids
        assert max(ids[: len(task)]) < 151643
        assert "<tool_call>" in text or ids == (*task, 151645, 198, 151644, 77091, 198, 151672, *echo, 151673)
