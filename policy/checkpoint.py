"""A finished model on disk: one folder of safetensors and JSON, in which transformers and peft find their own files."""

import json
from pathlib import Path

import torch
from torch import Tensor

from contour_rl.data.folders import staged
from contour_rl.policy.acceleration import accelerate
from contour_rl.policy.config import Architecture, Head, ModelConfig
from contour_rl.policy.device import avoid_triton_without_a_compiler, compute_dtype, default_device
from contour_rl.policy.manifest import is_locate_anything, read_config, write_config
from contour_rl.policy.model import Policy, is_lora
from contour_rl.policy.names import locate
from contour_rl.policy.pretrained import assemble, load_locate_anything
from contour_rl.policy.prompt import TOKENIZER, read_tokenizer
from contour_rl.policy.tensors import WEIGHTS, Slots, Stored, prefixed, read_slots, save_tensors, slots_of
from contour_rl.policy.untrained import random_policy, untrained_policy

TOWER, HEADS, ADAPTER = "tower.safetensors", "heads.safetensors", "adapter_model.safetensors"


def load_policy(
    model: str,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    *,
    seed: int = 0,
    sizes: Architecture | None = None,
    head: Head | None = None,
    exact_base: bool = False,
) -> Policy:
    """Any model that a user can name. `seed` starts the parts that have no weights yet, such as another `head`.

    `dtype` is that of the forward pass, and of the base weights unless `exact_base` keeps them in fp32.
    """
    avoid_triton_without_a_compiler(device)
    config = read_config(model).model_copy(update=dict(sizes or {}))
    folders, base = locate(model), torch.float32 if exact_base else dtype
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if not folders and config.forced_boxes:
            policy = random_policy(config, base, device)
        elif not folders:
            policy = untrained_policy(config, base)
        elif len(folders) == 2:
            policy = assemble(config, folders[0], folders[1], base)
        elif is_locate_anything(folders[0]):
            policy = load_locate_anything(config, folders[0], base)
        else:
            policy = _load(config, folders[0], base)
        if head and head != config.head:
            policy.replace_head(head)
    policy.dtype = dtype
    return policy.to(device)


def load_for_inference(model: str, device: str | torch.device | None = None) -> Policy:
    """By default on a GPU if there is one. Nothing is compiled, which would take longer than most predictions."""
    place = default_device() if device is None else torch.device(device)
    policy = load_policy(model, place, compute_dtype("auto", place, read_config(model)))
    accelerate(policy, cuda_graphs=True, compile=False)
    return policy


def save_policy(policy: Policy, folder: Path) -> None:
    vlim = policy.vlim
    text = {name: getattr(vlim.language.config, name) for name in ("vocab_size", "tie_word_embeddings")}
    state = {"head_steps": policy.head.supervised_steps, "has_adapter": policy.adapter is not None}
    with staged(folder) as draft:
        write_config(policy.config.model_copy(update={"text": policy.config.text | text, **state}), draft)
        vlim.prompter.tokenizer.save(str(draft / TOKENIZER), pretty=False)
        save_tensors(language_weights(policy), draft / WEIGHTS)
        save_tensors(read_slots(vlim.tower.slots()), draft / TOWER)
        save_tensors(read_slots(_head_slots(policy)), draft / HEADS)
        if policy.adapter is not None:
            save_adapter(policy, draft)


def save_adapter(policy: Policy, folder: Path) -> None:
    """In peft's layout, which vLLM reads too."""
    assert policy.adapter is not None
    fields = {name: getattr(policy.adapter, name) for name in ("peft_type", "r", "lora_alpha")}
    fields |= {"task_type": "CAUSAL_LM", "target_modules": sorted(policy.adapter.target_modules)}
    (folder / "adapter_config.json").write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")
    save_tensors(read_slots(_adapter_slots(policy)), folder / ADAPTER)


def language_weights(policy: Policy) -> dict[str, Tensor]:
    """A stock language model's weights: without the adapter, and with what the new tokens have learned."""
    weights = read_slots(_language_slots(policy))
    for name, shift in zip(("model.embed_tokens.weight", "lm_head.weight"), policy.vlim.embedding_shifts, strict=False):
        weights[name][-len(shift) :] += shift.detach().cpu()
    return weights


def _load(config: ModelConfig, folder: Path, dtype: torch.dtype) -> Policy:
    policy = Policy(config, read_tokenizer(folder), dtype)
    Stored(folder / HEADS).fill(_head_slots(policy))
    Stored(folder / TOWER).fill(policy.vlim.tower.slots())
    Stored(folder / WEIGHTS).fill(_language_slots(policy))
    if config.has_adapter:
        policy.add_adapter()
        Stored(folder / ADAPTER).fill(_adapter_slots(policy))
    return policy


def _head_slots(policy: Policy) -> Slots:
    head = prefixed(f"{policy.config.head}.", slots_of(policy.head)) if policy.head.supervised_steps else {}
    return prefixed("projector.", slots_of(policy.vlim.projector)) | head


def _language_slots(policy: Policy) -> Slots:
    slots = slots_of(policy.vlim.language, {r"\.base_layer": ""})
    return {name: slot for name, slot in slots.items() if not is_lora(name)}


def _adapter_slots(policy: Policy) -> Slots:
    slots = slots_of(policy.vlim.language, {r"\.default": "", "^": "base_model.model."})
    return {name: slot for name, slot in slots.items() if is_lora(name)}
