"""Models with random weights and a tokenizer made on the spot: where the tiny checkpoint starts, and stand-ins."""

from collections.abc import Sequence

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from contour_rl.data.answers import SCALE
from contour_rl.data.generate import scene_samples
from contour_rl.data.workload import WORDS
from contour_rl.policy import prompt
from contour_rl.policy.config import ModelConfig
from contour_rl.policy.layers import waves
from contour_rl.policy.model import Policy, is_base
from contour_rl.policy.vlim import Vlim

PHRASES = (prompt.SYSTEM, prompt.USER, prompt.TASK, prompt.ASSISTANT)
NOISE = 1_000_003
"""A stand-in's matrices repeat this many random numbers. It is a prime, so no two rows are alike."""


def scene_tokenizer() -> Tokenizer:
    """A scene's words, and the prompt's fixed phrases, are one token each."""
    expressions = [sample.expression for number in range(100) for sample in scene_samples("train", number, seed=0)]
    return _tokenizer(expressions, whole=PHRASES)


@torch.no_grad()
def random_policy(config: ModelConfig, dtype: torch.dtype, device: torch.device) -> Policy:
    """A stand-in for timing. Its prompt is as long as Qwen's, and its base is drawn where that is quick."""
    words = [f"{word} {word}." for word in WORDS]
    policy = Policy(config, _tokenizer([*PHRASES, *words], whole=()), dtype)
    policy.contour.decoder.action.reset_parameters()  # At zero, the actions would hide any error of precision.
    policy.to(device)
    generator = torch.Generator(device).manual_seed(0)
    noise = 0.02 * torch.randn(NOISE, generator=generator, device=device, dtype=dtype)
    for name, weight in policy.named_parameters():
        if is_base(name) and weight.dim() > 1:
            weight.view(-1).copy_(noise.repeat(weight.numel() // NOISE + 1)[: weight.numel()])
            noise = noise.roll(weight.numel() + 1)
        elif is_base(name):
            weight.fill_("bias" not in name)
    return policy


@torch.no_grad()
def untrained_policy(config: ModelConfig, dtype: torch.dtype) -> Policy:
    policy = Policy(config, scene_tokenizer(), dtype, random_base=True)
    _start_tower(policy.vlim)
    _start_language_model(policy.vlim)
    return policy


def _tokenizer(texts: Sequence[str], whole: Sequence[str]) -> Tokenizer:
    """Byte-level BPE, so any text has tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(["None", *texts], trainer)
    tokenizer.add_tokens(list(whole))
    tokenizer.add_special_tokens([token for token in prompt.CONTROLS + prompt.ANSWER_TOKENS if token != "None"])
    return tokenizer


def _start_tower(vlim: Vlim) -> None:
    """A patch starts as its mean colour and waves of its position, with only a little of its texture."""
    kernel = vlim.tower.model.patch_embed.proj.weight
    kernel.normal_(std=0.02).add_(0.8 * torch.randn(*kernel.shape[:2], 1, 1) / kernel[0, 0].numel())
    table = vlim.tower.model.patch_embed.pos_emb.position_embeddings
    height, width, channels = table.shape
    y, x = torch.meshgrid((torch.arange(height) + 0.5) / height, (torch.arange(width) + 0.5) / width, indexing="ij")
    table.copy_(0.6 * torch.cat([waves(axis, channels // 2, top=6) for axis in (x, y)], dim=-1))


def _start_language_model(vlim: Vlim) -> None:
    """Coordinate rows start as waves of their value: from random rows, boxes are never learned."""
    rows = vlim.language.get_input_embeddings().weight
    rows.normal_(std=0.3)
    rows[vlim.answer_ids] = 0.1 * torch.randn_like(rows[vlim.answer_ids])
    rows[vlim.answer_ids[: SCALE + 1]] = 0.14 * waves(torch.linspace(0, 1, SCALE + 1), vlim.width).to(rows.dtype)
    # Equal biases on fast rotary channels make the first head read the last few tokens, not the photo's many.
    for block in vlim.language.model.layers:
        block.self_attn.q_proj.bias[2:7] = block.self_attn.k_proj.bias[2:7] = 2.8
