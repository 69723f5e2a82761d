"""A model's architecture. Defaults are the paper's sizes, but for the step bound."""

from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from contour_rl.data.settings import Settings

TINY = "tiny"
"""The name of the checkpoint in the package."""
UNTRAINED = "tiny-untrained"
"""The name of the same architecture with random weights."""

Head = Literal["contour", "ssvg"]


class ContourConfig(Settings):
    vertex_spacing: PositiveFloat = 8
    """Pixels between the vertices of a new ring, on the photo scaled to 640 px."""
    min_vertices: int = Field(default=64, ge=8)
    """The fewest vertices in a ring."""
    max_vertices: PositiveInt = 128
    """The most."""
    cycles: PositiveInt = 2
    """Times that the head observes and acts."""
    chunk: PositiveInt = 4
    """Displacements that a cycle predicts for each vertex."""
    step_bound: PositiveFloat = 0.2
    """The longest displacement, in box sizes."""
    max_canvas: PositiveInt = 896
    """The longest side of the picture that the pixel features read."""
    stem: tuple[PositiveInt, ...] = (64, 128, 128)
    """Channels of the convolutions before the U-Net."""
    channels: PositiveInt = 256
    """Of the U-Net."""
    levels: PositiveInt = 4
    """Of the U-Net."""
    profile_samples: PositiveInt = 11
    """Samples along each vertex's normal. With 1, there is only the vertex's own."""
    observe_again: bool = True
    """Whether each cycle observes anew, or the later ones reuse what the first saw. An ablation."""
    routing: bool = True
    """Whether a router picks the block that each layer reads, or all read the last. An ablation."""
    prior_steps: PositiveInt = 1000
    """Supervised steps over which the router's prior fades. For the first quarter of them it fixes every route."""
    tower_patches: bool = False
    """Whether the U-Net also reads the tower's own patches, four to an image token. For a pretrained tower."""
    roi_side: PositiveInt = 7
    """The side of the grid of samples over the box."""
    layers: PositiveInt = 6
    """Of the action decoder."""
    width: PositiveInt = 256
    """Of the action decoder."""
    heads: PositiveInt = 8
    """Of the action decoder's attention."""
    feed_forward: PositiveInt = 1024
    """The inner width of the action decoder's layers."""
    router_width: PositiveInt = 64
    """Of the router's keys and queries."""

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.width % self.heads or self.min_vertices > self.max_vertices:
            raise ValueError("width must be a multiple of heads, and min_vertices at most max_vertices")
        return self


class SsvgConfig(Settings):
    width: int = Field(default=512, gt=0, multiple_of=4)
    """Of the fusion transformer and the verifier."""
    heads: PositiveInt = 8
    """Of their attention."""
    layers: PositiveInt = 6
    """Of the fusion transformer."""
    stem: tuple[PositiveInt, ...] = ()
    """Channels of convolutions over the photo, whose output is added to the grid. For a tower with no pretraining."""
    refine: bool = True
    """Whether it has SSFR."""
    verify: bool = True
    """Whether it has VSCV, and so a confidence."""

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.width % self.heads:
            raise ValueError("width must be a multiple of heads")
        return self


class Architecture(Settings):
    """What is ours to choose, whichever the tower and the language model."""

    max_patches: int = Field(default=2560, ge=4, le=8000)
    """A photo with more of the tower's patches is shrunk. Four patches make one token."""
    lora_rank: int = Field(default=32, ge=1, le=256)
    """Of the adapter, on all seven linear layers of each block."""
    lora_alpha: PositiveInt = 64
    """The adapter's output is scaled by this over its rank."""
    contour: ContourConfig = ContourConfig()
    ssvg: SsvgConfig = SsvgConfig()


class ModelConfig(Architecture):
    vision: dict[str, Any]
    """The tower's config, as its makers publish it."""
    text: dict[str, Any]
    """The language model's."""
    new_tokens: int = 0
    """The last rows of the vocabulary, which assembling added and the supervised stages train."""
    has_adapter: bool = False
    head: Head = "contour"
    head_steps: int = 0
    """Supervised steps that the head has had. With none, it has no stored weights."""
    forced_boxes: int | None = None
    """The number in every answer of a stand-in for timing."""

    @property
    def trained_sizes(self) -> tuple[str, ...]:
        """The beginnings of the keys of `Architecture` that the model has been trained with."""
        canvas = ("contour.max_canvas", "contour.levels") if self.ssvg.stem else ()
        adapter = ("lora", "max_patches") if self.has_adapter else ()
        return (*adapter, self.head, *canvas) if self.head_steps else adapter


TINY_CONFIG = ModelConfig(
    vision={
        "model_type": "moonvit",
        "patch_size": 7,
        "init_pos_emb_height": 16,
        "init_pos_emb_width": 16,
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
