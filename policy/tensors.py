"""Moving weights between modules and safetensors files, under the names and layouts that the files use."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from contour_rl.data.errors import UserError
from contour_rl.data.folders import read_json

WEIGHTS = "model.safetensors"
"""The name that transformers gives a model's weights."""


@dataclass(frozen=True)
class Slot:
    """Where a stored tensor belongs: in views of one or more parameters, which it stacks in order."""

    shape: list[int]
    views: list[Tensor]

    def read(self) -> Tensor:
        """A copy, because DeepSpeed keeps what it trains in one buffer and safetensors refuses shared memory."""
        return torch.cat([view.flatten().cpu() for view in self.views]).view(self.shape)

    def write(self, stored: Tensor) -> None:
        for view, part in zip(self.views, stored.chunk(len(self.views)), strict=True):
            view.copy_(part.reshape(view.shape))


Slots = dict[str, Slot]


def slots_of(
    module: nn.Module,
    renames: Mapping[str, str] | None = None,
    arrange: Callable[[str, Tensor], Tensor] = lambda name, weight: weight,
) -> Slots:
    """`renames` are patterns, applied in turn. Parameters that end up with one name share a slot."""
    slots: Slots = {}
    for name, parameter in module.named_parameters():
        stored = name
        for pattern, replacement in (renames or {}).items():
            stored = re.sub(pattern, replacement, stored)
        views = [*(slots[stored].views if stored in slots else []), arrange(name, parameter.detach())]
        slots[stored] = Slot([len(views) * len(parameter), *parameter.shape[1:]], views)
    return slots


def prefixed(prefix: str, slots: Slots) -> Slots:
    return {prefix + name: slot for name, slot in slots.items()}


def read_slots(slots: Slots) -> dict[str, Tensor]:
    return {name: slot.read() for name, slot in slots.items()}


def save_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    try:
        save_file(dict(tensors), path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise UserError(f"{path} can't be written: {error}") from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask, and would lock colleagues out.


class Stored:
    """A safetensors file, or the shards that its index lists. Tensors are read one at a time."""

    def __init__(self, path: Path) -> None:
        index = path.with_name(f"{path.name}.index.json")
        if not path.exists() and not index.exists():
            raise UserError(f"{path.parent} has no {path.name}; weights are read from safetensors only")
        self.path = path if path.exists() else index
        shards = {path.name} if path.exists() else set(read_json(index).get("weight_map", {}).values())
        self._files: dict[str, safe_open] = {}
        for shard in sorted(shards):
            try:
                file = safe_open(path.with_name(shard), "pt")
            except (OSError, ValueError, SafetensorError) as error:
                raise UserError(f"{path.parent / shard} can't be read: {error}") from None
            self._files |= dict.fromkeys(file.keys(), file)

    def take(self, name: str) -> Tensor | None:
        """A tensor, if it is there. `fill` will no longer expect a slot for it."""
        return self._files.pop(name).get_tensor(name) if name in self._files else None

    def fill(self, slots: Slots) -> None:
        """Every name and shape is checked before anything is read."""
        faults = []
        for name in sorted(slots.keys() | self._files.keys()):
            if name not in self._files:
                faults.append(f"the tensor {name} is missing")
            elif name not in slots:
                faults.append(f"the tensor {name} has no place in the model")
            elif (shape := self._files[name].get_slice(name).get_shape()) != slots[name].shape:
                faults.append(f"the tensor {name} has the shape {shape}, and the model needs {slots[name].shape}")
        if faults:
            more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
            raise UserError(f"{self.path}: {'; '.join(faults[:3])}{more}")
        for name, slot in slots.items():
            slot.write(self._files[name].get_tensor(name))
