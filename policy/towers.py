"""The vision towers. Each turns a photo into image tokens, a token being a square of patches side by side.

Their weights are stored under the names that their makers publish, which outlast transformers' own.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, Dinov2Config, Dinov2Model, Kimi_K25VisionConfig, Kimi_K25VisionModel
from transformers.utils.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from contour_rl.data.errors import UserError
from contour_rl.policy.blocks import Rotary
from contour_rl.policy.layers import attend
from contour_rl.policy.tensors import Slots, slots_of
from contour_rl.policy.views import MERGE, normalise

AttentionInterface.register("contour_rl", lambda _, *parts, **__: (attend(*parts).transpose(1, 2).contiguous(), None))


class MoonVit(nn.Module):
    """On one frame, transformers' Kimi K2.5 tower is MoonViT with other names and another order of rotary channels."""

    PUBLISHED_NAMES: ClassVar = {
        r"position_embeddings": "weight",
        r"^layers": "encoder.blocks",
        r"^final_layernorm": "encoder.final_layernorm",
        r"(\.norm|\.fc)1": r"\g<1>0",
        r"(\.norm|\.fc)2": r"\g<1>1",
        r"attn\.proj": "wo",
        r"attn\.[qkv]_proj": "wqkv",
    }

    def __init__(self, published: dict[str, Any], dtype: torch.dtype) -> None:
        super().__init__()
        fields = {key.replace("init_pos", "pos"): value for key, value in published.items() if key != "model_type"}
        config = Kimi_K25VisionConfig(**fields)
        if config.pos_emb_height != config.pos_emb_width:
            raise UserError("the tower's table of positions must be square: transformers misreads any other")
        if list(config.merge_kernel_size) != [MERGE, MERGE]:
            raise UserError(f"the tower must merge {MERGE}x{MERGE} patches into a token")
        self.model = Kimi_K25VisionModel._from_config(config, dtype=dtype, attn_implementation="sdpa")
        self.patch: int = config.patch_size

    def forward(self, pictures: Sequence[Tensor]) -> list[Tensor]:
        """From uint8 [height, width, 3] to [tokens, merged width]."""
        return by_size(self._encode, pictures)

    def slots(self) -> Slots:
        def arrange(name: str, weight: Tensor) -> Tensor:
            """MoonViT turns neighbouring channels of a head together, and Kimi the head's two halves."""
            if ".q_proj." not in name and ".k_proj." not in name:
                return weight
            return weight.unflatten(0, (self.model.config.num_attention_heads, 2, -1)).transpose(1, 2)

        return slots_of(self.model, self.PUBLISHED_NAMES, arrange)

    def _encode(self, batches: Sequence[Tensor]) -> list[Tensor]:
        """transformers' own pass waits for the GPU in every block, and attends to each picture by itself."""
        model = self.model
        grids = [batch.unfold(1, self.patch, self.patch).unfold(2, self.patch, self.patch) for batch in batches]
        shapes = [grid.shape[:3] for grid in grids]
        sizes = [shape.numel() for shape in shapes]
        patches = normalise(torch.cat([grid.flatten(0, 2) for grid in grids])).to(model.dtype)
        states = F.linear(patches.flatten(1), model.patch_embed.proj.weight.flatten(1), model.patch_embed.proj.bias)
        states = states + torch.cat([self._position_embeddings(*shape) for shape in shapes]).to(model.dtype)
        angles = torch.cat([self._angles(*shape) for shape in shapes]).repeat(1, 2)
        rotary = Rotary.of(angles.cos().to(states.dtype), angles.sin().to(states.dtype))

        for block in model.layers:
            attention, normed = block.attn, block.norm1(states)
            projections = attention.q_proj, attention.k_proj, attention.v_proj
            query, key, value = (layer(normed).unflatten(1, (attention.num_heads, -1)) for layer in projections)
            by_batch = zip(
                *(part.split(sizes) for part in (rotary.rotate(query), rotary.rotate(key), value)), strict=True
            )
            attended = []
            for shape, parts in zip(shapes, by_batch, strict=True):
                queries, keys, values = (part.unflatten(0, (shape[0], -1)).transpose(1, 2) for part in parts)
                attended.append(attend(queries, keys, values, None).transpose(1, 2).flatten(0, 1).flatten(1))
            states = states + attention.proj(attended[0] if len(attended) == 1 else torch.cat(attended))
            states = states + block.mlp(block.norm2(states))
        outputs = model.final_layernorm(states).split(sizes)
        return [_merged(output.unflatten(0, shape)) for output, shape in zip(outputs, shapes, strict=True)]

    def _position_embeddings(self, pictures: int, rows: int, columns: int) -> Tensor:
        """The learned table, stretched to a grid of patches."""
        table = self.model.patch_embed.pos_emb.position_embeddings.permute(2, 0, 1)[None].float().contiguous()
        return F.interpolate(table, (rows, columns), mode="bicubic")[0].flatten(1).T.repeat(pictures, 1)

    def _angles(self, pictures: int, rows: int, columns: int) -> Tensor:
        """The rotary channels take turns between a patch's column and its row."""
        frequencies = self.model.rotary_emb.inv_freq.float()
        row, column = (torch.arange(side, device=frequencies.device)[:, None] * frequencies for side in (rows, columns))
        return (
            torch.stack(torch.broadcast_tensors(column, row[:, None]), dim=-1)
            .view(rows * columns, -1)
            .repeat(pictures, 1)
        )


class Dino(nn.Module):
    mean: Tensor
    deviation: Tensor

    PUBLISHED_NAMES: ClassVar = {
        r"attention\.q_proj": "attention.attention.query",
        r"attention\.k_proj": "attention.attention.key",
        r"attention\.v_proj": "attention.attention.value",
        r"attention\.o_proj": "attention.output.dense",
        r"(gate|up)_proj": "weights_in",
        r"down_proj": "weights_out",
    }

    def __init__(self, published: dict[str, Any], dtype: torch.dtype) -> None:
        super().__init__()
        config = Dinov2Config.from_dict(dict(published))
        self.model = Dinov2Model._from_config(config, dtype=dtype, attn_implementation="contour_rl")
        self.register_buffer("mean", torch.tensor(IMAGENET_DEFAULT_MEAN), persistent=False)
        self.register_buffer("deviation", torch.tensor(IMAGENET_DEFAULT_STD), persistent=False)
        self.patch: int = config.patch_size

    def forward(self, pictures: Sequence[Tensor]) -> list[Tensor]:
        return by_size(lambda batches: [self._encode(batch) for batch in batches], pictures)

    def slots(self) -> Slots:
        return slots_of(self.model, self.PUBLISHED_NAMES)

    def _encode(self, batch: Tensor) -> Tensor:
        pixels = ((batch / 255 - self.mean) / self.deviation).permute(0, 3, 1, 2)
        patches = self.model(pixels.to(self.model.dtype)).last_hidden_state[:, 1:]
        return _merged(patches.unflatten(1, (batch.shape[1] // self.patch, -1)))


def by_size(encode: Callable[[list[Tensor]], list[Tensor]], pictures: Sequence[Tensor]) -> list[Tensor]:
    """Each picture's image tokens. `encode` is given the pictures as batches, one for each size."""
    numbers = defaultdict(list)
    for number, picture in enumerate(pictures):
        numbers[picture.shape].append(number)
    batches = encode([torch.stack([pictures[number] for number in alike]) for alike in numbers.values()])
    tokens = dict(zip(chain(*numbers.values()), chain(*batches), strict=True))
    return [tokens[number] for number in range(len(pictures))]


def _merged(patches: Tensor) -> Tensor:
    """From [pictures, rows, columns, width] to [pictures, image tokens, merged width]."""
    pictures, rows, columns, width = patches.shape
    squares = patches.view(pictures, rows // MERGE, MERGE, columns // MERGE, MERGE, width).transpose(2, 3)
    return squares.reshape(pictures, -1, MERGE**2 * width)


def build_tower(published: dict[str, Any], dtype: torch.dtype) -> MoonVit | Dino:
    return MoonVit(published, dtype) if published["model_type"] == "moonvit" else Dino(published, dtype)
