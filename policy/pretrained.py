"""Models that others trained: LocateAnything, or a tower and a language model that have never met."""

from pathlib import Path

import torch
from tokenizers import AddedToken, Tokenizer
from transformers import Qwen2Tokenizer

from contour_rl.data.answers import SCALE
from contour_rl.data.errors import UserError
from contour_rl.policy.config import ModelConfig
from contour_rl.policy.layers import waves
from contour_rl.policy.model import Policy
from contour_rl.policy.prompt import ANSWER_TOKENS, read_tokenizer
from contour_rl.policy.tensors import WEIGHTS, Slots, Stored, prefixed, slots_of

ADDED_TOKENS = (
    *("<IMG_CONTEXT>", "<img>", "</img>", "<box>", "</box>", "<quad>", "</quad>", "<ref>", "</ref>"),
    *("<interval>", "</interval>", "<text_mask>", *ANSWER_TOKENS[: SCALE + 1], "<null>", "<switch>", "</c>"),
    *("<|im_start|>", "<|im_end|>", "None"),
)
"""Those that a vocabulary lacks are added in this order, which gives Qwen2.5 LocateAnything's ids."""


def load_locate_anything(config: ModelConfig, folder: Path, dtype: torch.dtype) -> Policy:
    stored = Stored(folder / WEIGHTS)
    policy = Policy(config, locate_anything_tokenizer(folder), dtype)
    vlim = policy.vlim
    if (tokens := vlim.prompter.tokenizer.get_vocab_size()) > (rows := vlim.language.config.vocab_size):
        raise UserError(f"{folder}: the tokenizer has {tokens:,} tokens, and the language model only {rows:,} rows")
    slots = prefixed("vision_model.", vlim.tower.slots()) | prefixed("mlp1.", slots_of(vlim.projector))
    _fill_with_language(policy, stored, "language_model.", slots)
    return policy


def locate_anything_tokenizer(folder: Path) -> Tokenizer:
    """It is published as a vocabulary and merges, with no tokenizer.json."""
    needed = ("vocab.json", "merges.txt", "tokenizer_config.json")
    if not (folder / "tokenizer.json").exists() and (missing := [n for n in needed if not (folder / n).exists()]):
        raise UserError(f"{folder} has no {' and no '.join(missing)}")
    # The fix that transformers offers for a regex would change the ids.
    return _sealed(Qwen2Tokenizer.from_pretrained(folder, fix_mistral_regex=False).backend_tokenizer)


@torch.no_grad()
def assemble(config: ModelConfig, tower: Path, language: Path, dtype: torch.dtype) -> Policy:
    """The projector and the rows of the added tokens start untrained."""
    tokenizer = _sealed(read_tokenizer(language))
    known = tokenizer.get_vocab_size()
    tokenizer.add_special_tokens([token for token in ADDED_TOKENS if tokenizer.token_to_id(token) is None])
    policy = Policy(config, tokenizer, dtype)
    vlim, size = policy.vlim, tokenizer.get_vocab_size()
    Stored(tower / WEIGHTS).fill(vlim.tower.slots())
    _fill_with_language(policy, Stored(language / WEIGHTS), "", {})
    vlim.language.resize_token_embeddings(size, mean_resizing=False)
    coordinates = vlim.answer_ids[: SCALE + 1]
    for table in vlim.token_tables():
        old = table[:known].float()
        mean, spread = old.mean(dim=0), old.std(dim=0).mean()
        table[known:] = mean + 0.1 * spread * torch.randn(size - known, vlim.width)
        table[coordinates] = (mean + spread * waves(torch.linspace(0, 1, SCALE + 1), vlim.width)).to(dtype)
    policy.config = policy.config.model_copy(update={"new_tokens": size - known})
    return policy


def _fill_with_language(policy: Policy, stored: Stored, prefix: str, others: Slots) -> None:
    """A model with tied embeddings may store its output matrix too. If that differs, it is kept apart."""
    language = policy.vlim.language
    head = stored.take(f"{prefix}lm_head.weight") if language.config.tie_word_embeddings else None
    stored.fill(others | prefixed(prefix, slots_of(language)))
    tied = language.lm_head.weight
    if head is not None and head.shape != tied.shape:
        raise UserError(f"{stored.path}: the tensor {prefix}lm_head.weight has not the shape {list(tied.shape)}")
    if head is not None and not head.to(tied.dtype).equal(tied):
        language.config.tie_word_embeddings = False
        language.lm_head.weight = torch.nn.Parameter(head.to(tied.dtype, copy=True))


def _sealed(tokenizer: Tokenizer) -> Tokenizer:
    """Make every added token special, so that none can be typed into an expression."""
    added = tokenizer.get_added_tokens_decoder().values()
    tokenizer.add_special_tokens([AddedToken(token.content, special=True) for token in added if not token.special])
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
