"""The description of a model, from which its network is built, and the subspaces of its embedding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import Field, PositiveInt

from lookalike.data.cases import CaseKind
from lookalike.data.labels import Classes, LabelKind
from lookalike.data.views import ViewSettings
from lookalike.errors import LookalikeError, Message
from lookalike.settings import FrozenTable, Settings

# --- The description of a model, which `model.json` stores: how to build its network, and what it was trained on.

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


# --- The parts of a finished embedding, and how much each counts.


@dataclass(frozen=True)
class Subspaces:
    sizes: list[int]
    weights: list[float]
    """Each one's share of the similarity."""
    has_appearance: bool = False
    """If so, that is the last, and the others are trained."""
    knows_classes: bool = True

    @property
    def dim(self) -> int:
        return sum(self.sizes)

    @property
    def trained(self) -> int:
        return len(self.sizes) - self.has_appearance

    @property
    def names(self) -> list[str]:
        numbered = [f"subspace {number + 1}" for number in range(self.trained)]
        only = "diagnosis" if self.knows_classes else "content"
        return ([only] if self.trained == 1 else numbered) + ["appearance"] * self.has_appearance

    def shares(self, weights: Sequence[float] | None = None, appearance: float | None = None) -> list[float]:
        """The weights that a user asked for, with a sum of 1. `weights` may leave out appearance's."""
        weights, trained = weights or self.weights[: self.trained], self.trained
        if len(weights) not in (trained, len(self.sizes)) or min(weights) < 0 or not 0 < sum(weights) < math.inf:
            problem = f"The weights must be {len(self.sizes)} numbers, one for each subspace"
            raise LookalikeError(Message(f"{problem}, none negative and not all 0."))
        if appearance is not None:
            self._check_appearance(appearance, len(weights))
        shares = [weight / sum(weights) for weight in weights]
        if len(shares) == len(self.sizes):
            return shares
        share = self.weights[-1] if appearance is None else appearance
        return [*((1 - share) * own for own in shares), share]

    def scales(self, shares: Sequence[float]) -> np.ndarray:
        """(D,): multiplying the terms of a dot product by these gives the subspaces those shares."""
        ratios = [share / weight if weight else 0 for share, weight in zip(shares, self.weights, strict=True)]
        return np.repeat(ratios, self.sizes).astype(np.float32)

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Sum the last axis within each subspace, from D values to K."""
        return np.add.reduceat(values, np.cumsum([0, *self.sizes[:-1]]), axis=-1)

    def normalising_scales(self, vectors: np.ndarray, shares: Sequence[float]) -> np.ndarray:
        """(..., D): the factors that bring the squared length of each subspace of `vectors` to its share."""
        squares = np.maximum(self.sums(vectors**2), 1e-24)
        return np.repeat(np.sqrt(np.array(shares) / squares), self.sizes, axis=-1)

    def _check_appearance(self, appearance: float, weights: int) -> None:
        if not 0 <= appearance <= 1:
            raise LookalikeError(Message(f"The appearance is a share from 0 to 1, such as 0.5, not {appearance:g}."))
        if appearance and not self.has_appearance:
            raise LookalikeError(
                Message(
                    "This model has no appearance subspace. Train one with the default method and without "
                    "--subspaces, or with --set embedding.appearance=0.25."
                )
            )
        if weights > self.trained:
            raise LookalikeError(Message("The last weight is the appearance's too. Give only one of the two."))
