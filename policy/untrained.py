"""A model with random weights, and a tokenizer made on the spot: where the tiny checkpoint starts."""

import math

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor

from contour_rl.data.answers import SCALE
from contour_rl.data.generate import scene_samples
from contour_rl.policy import prompt
from contour_rl.policy.config import ModelConfig
from contour_rl.policy.model import Policy
from contour_rl.policy.vlim import Vlim


def scene_tokenizer() -> Tokenizer:
    """Byte-level BPE, so any text has tokens. A scene's words, and the prompt's fixed phrases, are one token each."""
    expressions = [sample.expression for number in range(100) for sample in scene_samples("train", number, seed=0)]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(["None", *expressions], trainer)
    tokenizer.add_tokens([prompt.SYSTEM, prompt.USER, prompt.TASK, prompt.ASSISTANT])
    tokenizer.add_special_tokens([token for token in prompt.CONTROLS + prompt.ANSWER_TOKENS if token != "None"])
    return tokenizer


@torch.no_grad()
def untrained_policy(config: ModelConfig, dtype: torch.dtype) -> Policy:
    policy = Policy(config, scene_tokenizer(), dtype, random_base=True)
    _start_tower(policy.vlim)
    _start_language_model(policy.vlim)
    return policy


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


def waves(values: Tensor, width: int, top: float = 20) -> Tensor:
    """Sines and cosines of values in 0..1, with 1 to `top` half-turns across that range."""
    angles = values[..., None] * math.pi * torch.logspace(0, math.log10(top), width // 2)
    return torch.cat([angles.sin(), angles.cos()], dim=-1)
