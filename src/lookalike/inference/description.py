"""The description of a model, from which its network is built, and the subspaces of its embedding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from pydantic import Field, PositiveInt

from lookalike.data.cases import CaseKind
from lookalike.data.labels import Classes, LabelKind
from lookalike.data.views import ViewSettings
from lookalike.errors import LookalikeError, Message
from lookalike.settings import FrozenTable, Settings

MOST_CLASSES_TO_PREDICT, MOST_IMAGES_FOR_A_PREDICTOR = 500, 30_000


class Architecture(Settings):
    """Everything that is needed to build a backbone's layers again without a download."""

    name: str
    family: str
    arguments: dict[str, Any]
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)
    multiple: int = 16
    """The height and width of an input image should be multiples of this number of pixels."""
    cuts_patches: bool = False
    """Whether the backbone cuts images into patches, and so loses the edge if a side is no multiple of `multiple`."""
    licence: str | None = None
    """The licence of the backbone's published weights, if it is known."""


class BackboneSettings(Settings):
    """Which backbone to use, how much of it to use, and how much of it to train."""

    name: str | None = None
    pretrained: bool = True
    by_blocks: bool = True
    """Whether to divide timm's EVA, DINOv3, BEiT and similar transformers into blocks that can be frozen separately.

    Otherwise such a backbone is frozen whole or trained whole.
    """
    stage: int | None = None
    """The last stage or transformer block that is used, counted from 1. 0 uses all, and -1 all but the last."""
    frozen: int | None = Field(None, ge=0)
    """How many of the first stages are frozen, together with the stem. Their output is cached."""
    neck: int = Field(0, ge=0)
    """The width of a new layer that is applied to each position before the head, or 0 for no such layer."""
    token_share: float = Field(1.0, gt=0, le=1)
    """The fraction of a transformer's patches that the trainable blocks see in a training step."""
    class_token: bool | None = None
    """Whether the embedding uses the transformer's class token as well as its patches."""
    freeze_batch_norm: bool = False
    """Whether to keep BatchNorm's running statistics unchanged in training. Its scale and shift are still trained."""
    freeze_depthwise: bool = False
    """Whether to leave depthwise convolutions untrained. On a CPU, their gradients take a third of a training step."""
    copies: int | None = Field(None, ge=1)
    """The number of independent copies of the trainable stages. Only the `separate` head uses more than one."""


class AppearanceSettings(Settings):
    """The shape of a model's appearance subspace, and which features it reads."""

    dim: PositiveInt
    share: float = Field(gt=0, lt=1)
    """The appearance subspace's share of the similarity."""
    channels: PositiveInt
    tuned_layers: int = Field(0, ge=0)
    """How many trainable layers the features pass through before the appearance subspace reads them."""


class Description(Settings):
    """What `model.json` stores: how to build a model's network, and what kind of data it was trained on."""

    architecture: Architecture
    backbone: BackboneSettings
    views: ViewSettings
    head: FrozenTable | None
    """The name and options of the head, or None if the backbone's published pooling is used instead."""
    first_sizes: list[int]
    """The number of dimensions of each subspace at the start of training, before a schedule splits any of them."""
    grows: bool = False
    """Whether the schedule may add subspaces during training."""
    emphasises: bool = False
    """Whether the embedding is stretched along the directions of its likely classes."""
    appearance: AppearanceSettings | None = None
    """The settings of the appearance subspace, which is fitted after training, or None if the model has none."""
    classes: list[str]
    label_kind: LabelKind = Classes()
    cases: CaseKind = CaseKind()
    method: str
    learners: tuple["AddedLearner", ...] = ()
    """The learners that were added to the first one, which is the network that the other fields describe."""

    @property
    def learner_weights(self) -> list[float]:
        """Each learner's share of the trained subspace's similarity, beginning with the first learner."""
        added = [learner.weight for learner in self.learners]
        return [max(0, 1 - sum(added)), *added]

    @property
    def cuts_between_learners(self) -> list[int]:
        """The dimensions of the embedding at which the added learners that have a weight begin.

        If there are such learners, the beginning of any appearance subspace is the last cut.
        """
        *starts, end = accumulate((learner.dim for learner in self.learners), initial=sum(self.first_sizes))
        cuts = [start for start, learner in zip(starts, self.learners, strict=True) if learner.weight]
        return [*cuts, end] if cuts and self.appearance else cuts

    @property
    def joined_learners(self) -> int:
        """How many learners the model holds, counting the first."""
        return 1 + sum(learner.weight > 0 for learner in self.learners)


class AddedLearner(Settings):
    """A separately trained network, whose embedding fills further dimensions of a model's trained subspace."""

    description: Description
    weight: float = Field(ge=0, le=1)
    """The learner's share of that subspace's similarity. If it is 0, the model does not hold the learner's network, and
    the learner's dimensions are zero."""

    @property
    def dim(self) -> int:
        return sum(self.description.first_sizes)


@dataclass(frozen=True)
class Subspaces:
    """The consecutive parts of a finished embedding, and how much each part counts in the similarity."""

    sizes: list[int]
    weights: list[float]
    """Each subspace's share of the similarity. The shares sum to 1."""
    has_appearance: bool = False
    """Whether the last subspace is the appearance subspace. All other subspaces are trained."""
    knows_classes: bool = True
    """False for an untrained backbone, whose subspace is then named `content` instead of `diagnosis`."""

    @classmethod
    def of(cls, description: Description, sizes: Sequence[int], weights: Sequence[float]) -> "Subspaces":
        """Return the subspaces of a model, given the sizes and weights of its first learner's trained subspaces."""
        if description.learners:
            sizes = [sizes[0] + sum(learner.dim for learner in description.learners)]
        knows_classes = description.method != "untrained"
        if (appearance := description.appearance) is None:
            return cls(list(sizes), list(weights), False, knows_classes)
        trained_weights = [(1 - appearance.share) * weight for weight in weights]
        return cls([*sizes, appearance.dim], [*trained_weights, appearance.share], True, knows_classes)

    @property
    def dim(self) -> int:
        return sum(self.sizes)

    @property
    def trained(self) -> int:
        """The number of subspaces, not counting the appearance subspace."""
        return len(self.sizes) - self.has_appearance

    @property
    def names(self) -> list[str]:
        numbered = [f"subspace {number + 1}" for number in range(self.trained)]
        only = "diagnosis" if self.knows_classes else "content"
        return ([only] if self.trained == 1 else numbered) + ["appearance"] * self.has_appearance

    def shares(self, weights: Sequence[float] | None = None, appearance: float | None = None) -> list[float]:
        """Return each subspace's share of the similarity as the user asked for it. The shares sum to 1.

        `weights` may leave out the appearance subspace. Its share is then `appearance`, or else the model's default.
        """
        weights, trained = weights or self.weights[: self.trained], self.trained
        if len(weights) not in (trained, len(self.sizes)) or min(weights) < 0 or not 0 < sum(weights) < math.inf:
            problem = f"The weights must be {len(self.sizes)} numbers, one for each subspace of this model."
            raise LookalikeError(Message(f"{problem} None may be negative, and at least one must be above 0."))
        if appearance is not None:
            self._check_appearance(appearance, len(weights))
        shares = [weight / sum(weights) for weight in weights]
        if len(shares) == len(self.sizes):
            return shares
        share = self.weights[-1] if appearance is None else appearance
        return [*((1 - share) * trained_share for trained_share in shares), share]

    def scales(self, shares: Sequence[float]) -> np.ndarray:
        """Return the factors (D,) for the terms of a dot product that give the subspaces these shares."""
        ratios = [share / weight if weight else 0 for share, weight in zip(shares, self.weights, strict=True)]
        return np.repeat(ratios, self.sizes).astype(np.float32)

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Sum the last axis within each subspace, from D values to K."""
        return np.add.reduceat(values, np.cumsum([0, *self.sizes[:-1]]), axis=-1)

    def normalising_scales(self, vectors: np.ndarray, shares: Sequence[float]) -> np.ndarray:
        """Return the factors (..., D) that bring the squared length of each subspace of `vectors` to its share."""
        squares = np.maximum(self.sums(vectors**2), 1e-24)
        return np.repeat(np.sqrt(np.array(shares) / squares), self.sizes, axis=-1)

    def _check_appearance(self, appearance: float, weight_count: int) -> None:
        if not 0 <= appearance <= 1:
            raise LookalikeError(Message(f"--appearance must be a share from 0 to 1, such as 0.5, not {appearance:g}."))
        if appearance and not self.has_appearance:
            raise LookalikeError(
                Message(
                    "This model has no appearance subspace, so leave out --appearance. To get a model that has one, "
                    "train with the default method and without --subspaces, or with --set embedding.appearance=0.25."
                )
            )
        if weight_count > self.trained:
            raise LookalikeError(
                Message(
                    "--appearance and the last number of --weights both set the share of the appearance subspace. "
                    "Give only one of the two."
                )
            )
