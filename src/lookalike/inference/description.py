"""The description of a model, which `model.json` stores: how to build its network, and what it was trained on."""

from typing import Any

from pydantic import Field, PositiveInt

from lookalike.data.cases.stack import CaseKind
from lookalike.data.labels import Classes, LabelKind
from lookalike.data.views import ViewSettings
from lookalike.settings import FrozenTable, Settings

MOST_CLASSES_TO_PREDICT, MOST_IMAGES_FOR_A_PREDICTOR = 500, 30_000


class Architecture(Settings):
    """Enough to build a backbone again with no network."""

    name: str
    family: str
    arguments: dict[str, Any]
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)
    multiple: int = 16
    """An image's sides should be multiples of this."""
    cuts_patches: bool = False
    """Whether its edge is lost otherwise."""
    licence: str | None = None
    """That of its published weights."""


class BackboneSettings(Settings):
    name: str | None = None
    pretrained: bool = True
    by_blocks: bool = True
    """Take timm's EVA, DINOv3, BEiT and the like apart into their blocks. Otherwise they are frozen or tuned whole."""
    stage: int | None = None
    """The last stage or transformer block used, from 1. 0 means all, and -1 all but one."""
    frozen: int | None = Field(None, ge=0)
    """How many stages, with the stem, are frozen and cached."""
    neck: int = Field(0, ge=0)
    """The width of a new layer applied to each position before the head; 0 for none."""
    token_share: float = Field(1.0, gt=0, le=1)
    """The share of a transformer's patches that the tuned blocks see in training."""
    class_token: bool | None = None
    freeze_batch_norm: bool = False
    """Keep BatchNorm's statistics as they are. Its scale and shift still train."""
    copies: int | None = Field(None, ge=1)
    """Independent copies of the tuned stages, for the `separate` head."""


class AppearanceSettings(Settings):
    dim: PositiveInt
    share: float = Field(gt=0, lt=1)
    """Of the similarity."""
    channels: PositiveInt
    tuned_layers: int = Field(0, ge=0)
    """How many trainable layers its features have passed through."""


class Description(Settings):
    architecture: Architecture
    backbone: BackboneSettings
    views: ViewSettings
    head: FrozenTable | None
    """None for the backbone with its own pooling."""
    first_sizes: list[int]
    """The subspaces before any split."""
    grows: bool = False
    emphasises: bool = False
    appearance: AppearanceSettings | None = None
    """It is fitted once the training has ended."""
    classes: list[str]
    label_kind: LabelKind = Classes()
    cases: CaseKind = CaseKind()
    method: str
