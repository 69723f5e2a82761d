"""The vision towers. Each turns a photo into image tokens, a token being a square of patches side by side.

Their weights are stored under the names that their makers publish, which outlast transformers' own.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, Dinov2Config, Dinov2Model, Kimi_K25VisionConfig, Kimi_K25VisionModel
from transformers.utils.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from contour_rl.data.errors import UserError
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
        grids = [picture.unfold(0, self.patch, self.patch).unfold(1, self.patch, self.patch) for picture in pictures]
        patches = normalise(torch.cat([grid.flatten(0, 1) for grid in grids]))
        shapes = torch.tensor([(1, *grid.shape[:2]) for grid in grids], device=patches.device)
        tokens = self.model(patches.to(self.model.dtype), shapes).pooler_output.flatten(1)
        return list(tokens.split([grid.shape[:2].numel() // MERGE**2 for grid in grids]))

    def slots(self) -> Slots:
        def arrange(name: str, weight: Tensor) -> Tensor:
            """MoonViT turns neighbouring channels of a head together, and Kimi the head's two halves."""
            if ".q_proj." not in name and ".k_proj." not in name:
                return weight
            return weight.unflatten(0, (self.model.config.num_attention_heads, 2, -1)).transpose(1, 2)

        return slots_of(self.model, self.PUBLISHED_NAMES, arrange)


class Dino(nn.Module):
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
        self.patch: int = config.patch_size

    def forward(self, pictures: Sequence[Tensor]) -> list[Tensor]:
        return [self._tokens(picture) for picture in pictures]

    def slots(self) -> Slots:
        return slots_of(self.model, self.PUBLISHED_NAMES)

    def _tokens(self, picture: Tensor) -> Tensor:
        mean, deviation = torch.tensor([IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD], device=picture.device)
        pixels = ((picture / 255 - mean) / deviation).permute(2, 0, 1)
        patches = self.model(pixels[None].to(self.model.dtype)).last_hidden_state[0, 1:]
        rows, columns = (side // self.patch // MERGE for side in picture.shape[:2])
        return patches.view(rows, MERGE, columns, MERGE, -1).transpose(1, 2).reshape(rows * columns, -1)


def build_tower(published: dict[str, Any], dtype: torch.dtype) -> MoonVit | Dino:
    return MoonVit(published, dtype) if published["model_type"] == "moonvit" else Dino(published, dtype)
