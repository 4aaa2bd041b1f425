"""An embedding as a sum over the positions of its image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from PIL import Image

from lookalike.data.views import Box
from lookalike.errors import LookalikeError, Message
from lookalike.inference.backend import ImageOutputs
from lookalike.inference.encoder import Encoder
from lookalike.inference.subspaces import Subspaces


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
"""Gives the shift for a query's vector, whose subspaces already have the shares that were asked for."""


@dataclass(frozen=True)
class Attribution:
    """A vector that is split over the positions of one image."""

    positions: np.ndarray
    """(h, w, D): what each position adds to the embedding."""
    unplaced: np.ndarray
    """(D,): what belongs to no position: the rest of a class token, a case's other images and a refinement."""
    subspaces: Subspaces
    box: Box
    """The part of the image that the positions cover, as fractions: left, top, right, bottom."""
    shift: Shift = field(default_factory=Shift)
    """The refinement that has been applied."""

    @property
    def vector(self) -> np.ndarray:
        return self.positions.sum(axis=(0, 1)) + self.unplaced

    def scaled(self, scales: np.ndarray) -> "Attribution":
        return replace(self, positions=self.positions * scales, unplaced=self.unplaced * scales)

    def weighted(self, weights: list[float]) -> "Attribution":
        """Scale the subspaces so that each has its weight as its squared length."""
        return self.scaled(self.subspaces.normalising_scales(self.vector, weights).astype(np.float32))

    def refined(self, refiner: Refiner | None) -> "Attribution":
        """Apply a refinement. This is the last step, after any weights and regions."""
        if refiner is None:
            return self
        shift = refiner(self.vector)
        return replace(self, positions=self.positions * shift.scale, unplaced=shift(self.unplaced), shift=shift)

    def within(self, region: Box) -> "Attribution":
        """Keep only a region, which is given as fractions of the image. A cell counts by its overlap."""
        overlaps = []
        for axis, count in ((1, self.positions.shape[0]), (0, self.positions.shape[1])):
            edges = np.linspace(self.box[axis], self.box[axis + 2], count + 1)
            overlaps.append(np.diff(edges.clip(region[axis], region[axis + 2])) / np.diff(edges))
        cover = np.outer(*overlaps).astype(np.float32)
        if not cover.any():
            raise LookalikeError(
                Message("The box lies outside the part of the image that the model sees. Move it inwards.")
            )
        return self._covered(cover)

    def speaking_for(self, direction: np.ndarray) -> "Attribution":
        """Each position counts by how far its evidence along `direction` (D,) exceeds the image's mean."""
        evidence = self.positions @ direction
        cover = (evidence - evidence.mean()).clip(0).astype(np.float32)
        return self._covered(cover / cover.max()) if cover.any() else self

    def _covered(self, cover: np.ndarray) -> "Attribution":
        return replace(self, positions=self.positions * cover[:, :, None], unplaced=0 * self.unplaced)


def attribution_of(encoder: Encoder, reduced: Image.Image) -> Attribution:
    """Split the embedding of one reduced image over its positions."""
    return raw_attributions(encoder, [reduced])[0].weighted(encoder.subspaces.weights)


def raw_attributions(
    encoder: Encoder, images: Sequence[Image.Image], outputs: ImageOutputs | None = None
) -> list[Attribution]:
    """Split the raw embeddings of reduced images. Give their `outputs`, with positions, if the network has run."""
    outputs, attributions = outputs or encoder.run(images, positions=True), []
    assert outputs.positions is not None and outputs.unplaced is not None
    for image, positions, unplaced in zip(images, outputs.positions, outputs.unplaced, strict=True):
        left, top, right, bottom = encoder.views.evaluation_box(*image.size)
        box = left / image.width, top / image.height, right / image.width, bottom / image.height
        attributions.append(Attribution(positions, unplaced, encoder.subspaces, box))
    return attributions
