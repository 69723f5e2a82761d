"""A finished model on disk: one folder of safetensors and JSON."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers.initialization import no_init_weights

from contour_rl.data.errors import UserError
from contour_rl.data.folders import staged
from contour_rl.policy.config import FORMAT, UNTRAINED, locate, read_config
from contour_rl.policy.model import Policy, Weights, is_lora
from contour_rl.policy.untrained import untrained_policy

WEIGHTS, TOKENIZER, ADAPTER = "model.safetensors", "tokenizer.json", "adapter_model.safetensors"


def save_policy(policy: Policy, folder: Path) -> None:
    config = policy.config.model_copy(update={"contour_steps": policy.contour.supervised_steps})
    with staged(folder) as draft:
        FORMAT.write(draft, **config.model_dump())
        policy.vlim.prompter.tokenizer.save(str(draft / TOKENIZER), pretty=False)
        save_weights(stored_weights(policy, lora=False), draft / WEIGHTS)
        if policy.adapter is not None:
            save_adapter(policy, draft)


def save_adapter(policy: Policy, folder: Path) -> None:
    """In peft's layout, which vLLM reads too."""
    assert policy.adapter is not None
    fields = {name: getattr(policy.adapter, name) for name in ("peft_type", "r", "lora_alpha")}
    fields |= {"task_type": "CAUSAL_LM", "target_modules": sorted(policy.adapter.target_modules)}
    (folder / "adapter_config.json").write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")
    save_weights(stored_weights(policy, lora=True), folder / ADAPTER)


def save_weights(weights: Weights, path: Path) -> None:
    """Copies, because DeepSpeed keeps what it trains in one buffer and safetensors refuses shared memory."""
    save_file({name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in weights.items()}, path)
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask, and would lock colleagues out.


def stored_weights(policy: Policy, *, lora: bool) -> dict[str, torch.nn.Parameter]:
    """The adapter's parameters, or all the others, under their names on disk."""

    def rename(name: str) -> str:
        if lora:
            return name.replace("vlim.language.", "base_model.model.").replace(".default.", ".")
        return name.replace(".base_layer.", ".")

    return {rename(name): parameter for name, parameter in policy.named_parameters() if is_lora(name) == lora}


def load_policy(model: str, device: torch.device, dtype: torch.dtype = torch.float32, seed: int = 0) -> Policy:
    """`model` is a folder or a name. Only an untrained model depends on `seed`."""
    config = read_config(model)
    if model == UNTRAINED:
        return untrained_policy(config, seed, dtype).to(device)
    folder = locate(model)
    if not (folder / TOKENIZER).is_file():
        raise UserError(f"{folder} has no {TOKENIZER}")
    with no_init_weights():
        policy = Policy(config, Tokenizer.from_file(str(folder / TOKENIZER)), dtype)
    policy.vlim.language.tie_weights()
    _fill(stored_weights(policy, lora=False), folder / WEIGHTS)
    if (folder / "adapter_config.json").exists():
        policy.add_adapter()
        _fill(stored_weights(policy, lora=True), folder / ADAPTER)
    return policy.to(device)


@torch.no_grad()
def _fill(parameters: Weights, path: Path) -> None:
    try:
        stored = load_file(path)
    except (OSError, SafetensorError) as error:
        raise UserError(f"{path} can't be read: {error}") from None
    for name in sorted(parameters.keys() | stored.keys()):
        wanted, found = (list(side[name].shape) if name in side else "none" for side in (parameters, stored))
        if wanted != found:
            raise UserError(f"{path}, tensor {name}: the model needs {wanted}, and the file has {found}")
        parameters[name].copy_(stored[name])
