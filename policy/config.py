"""A model's architecture, as a checkpoint's config.json holds it. Defaults are the paper's sizes."""

from pathlib import Path
from typing import Any

from contour_rl.data.errors import UserError
from contour_rl.data.folders import Format
from contour_rl.data.settings import Settings

FORMAT = Format("checkpoint", "config.json", version=1)
TINY = "tiny"
"""The name of the checkpoint in the package."""
UNTRAINED = "tiny-untrained"
"""The name of the same architecture with random weights."""


class ContourConfig(Settings):
    vertex_spacing: float = 8
    """Pixels between the vertices of a new ring, on the photo scaled to 640 px."""
    min_vertices: int = 64
    max_vertices: int = 128
    cycles: int = 2
    chunk: int = 4
    """Displacements that a cycle predicts for each vertex."""
    step_bound: float = 0.05
    """The longest displacement, in box sizes."""
    max_canvas: int = 896
    stem: tuple[int, ...] = (64, 128, 128)
    channels: int = 256
    levels: int = 4
    profile_samples: int = 11
    roi_side: int = 7
    layers: int = 6
    width: int = 256
    heads: int = 8
    feed_forward: int = 1024
    router_width: int = 64


class ModelConfig(Settings):
    vision: dict[str, Any]
    """Arguments of the tower's transformers config."""
    text: dict[str, Any]
    """The language model's transformers config, `model_type` included."""
    max_patches: int = 2560
    lora_rank: int = 32
    lora_alpha: int = 64
    contour: ContourConfig = ContourConfig()
    contour_steps: int = 0
    """Stage II steps that the contour head has had."""


def locate(model: str) -> Path:
    """The folder of a checkpoint."""
    if model == TINY:
        return Path(__file__).with_name(TINY)
    if not Path(model).is_dir():
        raise UserError(f"no checkpoint at {model}: give a folder, such as RUN/final, or {TINY}")
    return Path(model).resolve()


def read_config(model: str) -> ModelConfig:
    return TINY_CONFIG if model == UNTRAINED else ModelConfig(**FORMAT.read(locate(model)))


def require_contour_head(model: str) -> None:
    if not read_config(model).contour_steps:
        raise UserError(f"the contour head of {model} is untrained: run contour-rl sft CONFIG stage=2 model={model}")


TINY_CONFIG = ModelConfig(
    vision={
        "patch_size": 7,
        "pos_emb_height": 16,
        "pos_emb_width": 16,
        "hidden_size": 48,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "initializer_range": 0.06,
    },
    text={
        "model_type": "qwen2",
        "hidden_size": 96,
        "intermediate_size": 256,
        "num_hidden_layers": 4,
        "num_attention_heads": 3,
        "num_key_value_heads": 3,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": True,
        "initializer_range": 0.1,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    },
    max_patches=256,
    lora_rank=8,
    lora_alpha=16,
    contour=ContourConfig(
        vertex_spacing=16,
        min_vertices=32,
        max_vertices=48,
        step_bound=0.2,
        max_canvas=112,
        stem=(16,),
        channels=16,
        levels=3,
        roi_side=4,
        layers=2,
        width=48,
        heads=2,
        feed_forward=96,
        router_width=16,
    ),
)
