"""Random models of each preset's size, for timing. `random-paper-2` always answers with two boxes."""

import re

from contour_rl.data.answers import MAX_BOXES
from contour_rl.policy.config import TINY_CONFIG, ContourConfig, ModelConfig

SIZES = {
    "tiny": TINY_CONFIG,
    "small": ModelConfig(
        vision={
            "model_type": "dinov2",
            "hidden_size": 384,
            "num_attention_heads": 6,
            "patch_size": 14,
            "image_size": 518,
        },
        text={
            "model_type": "llama",
            "vocab_size": 50_169,
            "hidden_size": 576,
            "intermediate_size": 1536,
            "num_hidden_layers": 30,
            "num_attention_heads": 9,
            "num_key_value_heads": 3,
            "tie_word_embeddings": True,
        },
        max_patches=256,
        lora_rank=16,
        lora_alpha=32,
        contour=ContourConfig(
            vertex_spacing=12,
            min_vertices=48,
            max_vertices=64,
            max_canvas=256,
            stem=(16,),
            channels=48,
            tower_patches=True,
            prior_steps=60,
            roi_side=5,
            layers=3,
            width=96,
            heads=4,
            feed_forward=256,
            router_width=32,
        ),
    ),
    "paper": ModelConfig(
        vision={
            "model_type": "moonvit",
            "patch_size": 14,
            "init_pos_emb_height": 64,
            "init_pos_emb_width": 64,
            "hidden_size": 1152,
            "intermediate_size": 4304,
            "num_hidden_layers": 27,
            "num_attention_heads": 16,
        },
        text={
            "model_type": "qwen2",
            "vocab_size": 152_681,
            "hidden_size": 2048,
            "intermediate_size": 11_008,
            "num_hidden_layers": 36,
            "num_attention_heads": 16,
            "num_key_value_heads": 2,
            "tie_word_embeddings": True,
        },
    ),
}


def stand_in(name: str) -> ModelConfig | None:
    """Its head counts as trained, and every ring has the most vertices."""
    match = re.fullmatch(rf"random-({'|'.join(SIZES)})-([0-9]{{1,2}})", name)
    if not match or not 1 <= int(match[2]) <= MAX_BOXES:
        return None
    config = SIZES[match[1]]
    contour = config.contour.model_copy(update={"min_vertices": config.contour.max_vertices})
    return config.model_copy(update={"forced_boxes": int(match[2]), "head_steps": 1000, "contour": contour})
