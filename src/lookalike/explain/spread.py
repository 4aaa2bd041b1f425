"""An embedding as a sum over the positions of its image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lookalike.data.views import Box
from lookalike.errors import LookalikeError, Message
from lookalike.explain.class_token import patches_in_class_token
from lookalike.models.devices import without_tf32
from lookalike.models.encoder import Encoder
from lookalike.models.network import Network
from lookalike.models.subspaces import Subspaces
from lookalike.models.trainable_stages import PATCH_SCALE_BESIDE_CLASS_TOKEN


@dataclass(frozen=True)
class Shift:
    """A refined query is the plain one times `scale`, plus the `terms`."""

    scale: float = 1
    terms: dict[str, np.ndarray] = field(default_factory=dict)
    """(D,) each, by name."""

    @classmethod
    def to_unit_length(cls, query: np.ndarray, terms: dict[str, np.ndarray]) -> "Shift":
        scale = 1 / max(float(np.linalg.norm(query + sum(terms.values()))), 1e-6)
        return cls(scale, {name: (scale * term).astype(np.float32) for name, term in terms.items()})

    def __call__(self, query: np.ndarray) -> np.ndarray:
        return self.scale * query + sum(self.terms.values())

    def shares(self, other: np.ndarray) -> dict[str, float]:
        return {name: float(term @ other) for name, term in self.terms.items()}


Refiner = Callable[[np.ndarray], Shift]
"""From a query's vector, whose subspaces have their shares."""


@dataclass(frozen=True)
class Spread:
    parts: np.ndarray
    """(h, w, D): what each position adds to the embedding."""
    whole: np.ndarray
    """(D,): what has no place in the image: a class token's rest, and the terms of a refinement."""
    subspaces: Subspaces
    box: Box
    """The part of the image that the positions cover, as fractions: left, top, right, bottom."""
    shift: Shift = field(default_factory=Shift)
    """The refinement that is in it."""

    @property
    def vector(self) -> np.ndarray:
        return self.parts.sum(axis=(0, 1)) + self.whole

    def by_subspace(self, values: np.ndarray) -> np.ndarray:
        """Sum the last axis from D to K."""
        return np.add.reduceat(values, np.cumsum([0, *self.subspaces.sizes[:-1]]), axis=-1)

    def weighted(self, weights: list[float]) -> "Spread":
        """Scaled so that each subspace has that share of the vector's squared length."""
        squares = np.maximum(self.by_subspace(self.vector**2), 1e-24)
        scales = np.repeat(np.sqrt(np.array(weights) / squares), self.subspaces.sizes).astype(np.float32)
        return replace(self, parts=self.parts * scales, whole=self.whole * scales)

    def refined(self, refiner: Refiner | None) -> "Spread":
        """The last step, after any weights and regions."""
        if refiner is None:
            return self
        shift = refiner(self.vector)
        return replace(self, parts=self.parts * shift.scale, whole=shift(self.whole), shift=shift)

    def within(self, region: Box) -> "Spread":
        """Only what lies in the region, given as fractions of the image. A cell counts by its overlap."""
        overlaps = []
        for axis, count in ((1, self.parts.shape[0]), (0, self.parts.shape[1])):
            edges = np.linspace(self.box[axis], self.box[axis + 2], count + 1)
            overlaps.append(np.diff(edges.clip(region[axis], region[axis + 2])) / np.diff(edges))
        cover = np.outer(*overlaps).astype(np.float32)
        if not cover.any():
            raise LookalikeError(
                Message("The box lies outside the part of the image that the model sees. Move it inwards.")
            )
        return self._covered(cover)

    def speaking_for(self, direction: np.ndarray) -> "Spread":
        """Each position counts by how far its evidence along `direction` (D,) exceeds the image's mean."""
        evidence = self.parts @ direction
        cover = (evidence - evidence.mean()).clip(0).astype(np.float32)
        return self._covered(cover / cover.max()) if cover.any() else self

    def _covered(self, cover: np.ndarray) -> "Spread":
        return replace(self, parts=self.parts * cover[:, :, None], whole=0 * self.whole)


def spread_of(encoder: Encoder, reduced: Image.Image, frozen_features: Tensor | None = None) -> Spread:
    return raw_spreads(encoder, [reduced], frozen_features)[0].weighted(encoder.network.subspaces.weights)


def raw_spreads(encoder: Encoder, images: Sequence[Image.Image], frozen_features: Tensor | None = None) -> list[Spread]:
    """Of reduced images, before any normalisation."""
    features, spreads = encoder.frozen_features(images) if frozen_features is None else frozen_features, []
    with encoder.runtime.autocast():
        found = raw_parts(encoder.network, features)
    for image, parts, whole in zip(images, *found, strict=True):
        left, top, right, bottom = encoder.views.evaluation_box(*image.size)
        box = left / image.width, top / image.height, right / image.width, bottom / image.height
        spreads.append(Spread(parts.cpu().numpy(), whole.cpu().numpy(), encoder.network.subspaces, box))
    return spreads


@torch.no_grad()
@without_tf32()
def raw_parts(network: Network, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """(B, h, w, D) and (B, D), which sum to the embedding before its normalisation."""
    trainable = network.trainable
    features, middle = network.features(inputs)
    parts = trainable.head.spread(features)
    whole = torch.zeros_like(parts[:, 0])
    if trainable.class_projection is not None:
        traced = patches_in_class_token(trainable.branches[0], inputs, parts.shape[1])
        placed = torch.zeros_like(parts) if traced is None else trainable.class_projection(traced)
        parts = PATCH_SCALE_BESIDE_CLASS_TOKEN * parts + placed
        whole = trainable.class_projection(features.whole) - placed.sum(dim=1)
    if trainable.emphasis is not None:
        shares = torch.cat([whole[:, None], parts], dim=1).float()
        shares = trainable.emphasis(shares, shares.sum(dim=1))
        whole, parts = shares[:, 0], shares[:, 1:]
    if network.appearance is not None:
        looks = network.appearance.spread(middle, trainable.head(features).attention)
        parts, whole = torch.cat([parts, looks], dim=2), torch.cat([whole, torch.zeros_like(looks[:, 0])], dim=1)
    return parts.unflatten(1, features.shape), whole
