"""The language model as vLLM is given it: a stock checkpoint whose whole vocabulary is the answer alphabet.

Prompts arrive as embeddings, so no other row is needed, and vLLM's token ids are our symbols.
"""

import copy
from pathlib import Path

from tokenizers import Tokenizer, decoders, models
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from contour_rl.data.answers import END, SYMBOLS
from contour_rl.policy.checkpoint import language_weights
from contour_rl.policy.model import Policy, is_lora
from contour_rl.policy.prompt import ANSWER_TOKENS


def export_config(policy: Policy, longest: int) -> str:
    """The text of config.json."""
    language = policy.vlim.language
    config = copy.deepcopy(language.config)
    config.update({"vocab_size": SYMBOLS, "eos_token_id": END, "bos_token_id": None, "pad_token_id": None})
    config.max_position_embeddings = longest  # vLLM refuses a prompt past this, and transformers never does.
    config.architectures = [type(language).__name__]
    return config.to_json_string()


def export_base(policy: Policy) -> dict[str, Tensor]:
    """The frozen weights alone. LoRA is never merged into them."""
    weights = language_weights(policy)
    for name in {"model.embed_tokens.weight", "lm_head.weight"} & weights.keys():
        weights[name] = weights[name][policy.vlim.answer_ids.cpu()]
    return weights


def export_lora(policy: Policy) -> dict[str, Tensor]:
    """On the policy's device, under peft's names. They are copies, since vLLM scales each B in place."""
    return {
        name.replace(".default.", "."): parameter.detach().to(policy.dtype, copy=True)
        for name, parameter in policy.vlim.language.named_parameters()
        if is_lora(name) and ".default." in name
    }


def export_tokenizer(folder: Path) -> None:
    """It needs a folder of its own: beside the model's config it would be loaded as Qwen's, with tokens added."""
    end = ANSWER_TOKENS[END]
    tokenizer = Tokenizer(models.WordLevel({token: symbol for symbol, token in enumerate(ANSWER_TOKENS)}, end))
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=end).save_pretrained(folder)
