"""Explaining why two cases match, by splitting their similarity exactly over subspaces, images and positions."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image

from lookalike.data.cases import CaseFiles, CaseInput, as_case_files
from lookalike.data.views import Box
from lookalike.errors import LookalikeError, Message
from lookalike.inference.backend import ImageOutputs
from lookalike.inference.description import Subspaces
from lookalike.inference.encoder import EncodedCase, Encoder
from lookalike.inference.volume_maps import VolumeMap
from lookalike.io.planes import is_thick
from lookalike.io.raster import Window

_PAIRS_IN_AN_EXPLANATION = 5


@dataclass(frozen=True)
class Shift:
    """How a refinement changes a query: the refined vector is the original vector times `scale`, plus the `terms`."""

    scale: float = 1
    terms: dict[str, np.ndarray] = field(default_factory=dict)
    """The vectors (D,) that are added to the query, by name: one for the user's marks, and one for each concept."""

    @classmethod
    def to_unit_length(cls, query: np.ndarray, terms: dict[str, np.ndarray]) -> "Shift":
        """Return the shift that adds `terms` to the query and then scales the sum to unit length."""
        scale = 1 / max(float(np.linalg.norm(query + sum(terms.values()))), 1e-6)
        return cls(scale, {name: (scale * term).astype(np.float32) for name, term in terms.items()})

    def __call__(self, query: np.ndarray) -> np.ndarray:
        return self.scale * query + sum(self.terms.values())

    def shares(self, other: np.ndarray) -> dict[str, float]:
        """Return what each term adds to the query's similarity with the vector `other`."""
        return {name: float(term @ other) for name, term in self.terms.items()}


Refiner = Callable[[np.ndarray], Shift]
"""A function that returns the shift for a query's vector, whose subspaces already have the requested shares."""


@dataclass(frozen=True)
class Attribution:
    """An embedding that is split into what each position of one image adds to it."""

    positions: np.ndarray
    """(h, w, D): what each position adds to the embedding."""
    unplaced: np.ndarray
    """(D,): the part of the embedding that belongs to no position of this image.

    It holds the untraced part of a class token, the other images of a case, and the terms of a refinement.
    """
    subspaces: Subspaces
    box: Box
    """The part of the image that the positions cover, as fractions: left, top, right, bottom."""
    shift: Shift = field(default_factory=Shift)
    """The refinement that has been applied to this embedding. By default it changes nothing."""

    @property
    def vector(self) -> np.ndarray:
        """(D,): the whole embedding, which is the sum of all positions and the unplaced part."""
        return self.positions.sum(axis=(0, 1)) + self.unplaced

    def scaled(self, scales: np.ndarray) -> "Attribution":
        """Return a copy in which each dimension is multiplied by its factor in `scales` (D,)."""
        return replace(self, positions=self.positions * scales, unplaced=self.unplaced * scales)

    def weighted(self, weights: list[float]) -> "Attribution":
        """Return a copy that is scaled so that the squared length of each subspace equals its weight."""
        return self.scaled(self.subspaces.normalising_scales(self.vector, weights).astype(np.float32))

    def refined(self, refiner: Refiner | None) -> "Attribution":
        """Return a copy with the refinement applied. Call this last, after choosing any weights and regions."""
        if refiner is None:
            return self
        shift = refiner(self.vector)
        return replace(self, positions=self.positions * shift.scale, unplaced=shift(self.unplaced), shift=shift)

    def within(self, region: Box) -> "Attribution":
        """Return a copy that keeps only the positions in a region, which is given as fractions of the image.

        A cell on the region's edge counts by the fraction of its area that lies inside.
        """
        overlaps = []
        for axis, count in ((1, self.positions.shape[0]), (0, self.positions.shape[1])):
            edges = np.linspace(self.box[axis], self.box[axis + 2], count + 1)
            overlaps.append(np.diff(edges.clip(region[axis], region[axis + 2])) / np.diff(edges))
        cover = np.outer(*overlaps).astype(np.float32)
        if not cover.any():
            raise LookalikeError(
                Message(
                    "The box lies outside the part of the image that the model sees. Move the box towards the centre."
                )
            )
        return self._covered(cover)

    def within_mask(self, mask: np.ndarray | None) -> "Attribution | None":
        """Return a copy that keeps only the positions under a boolean mask (H, W) of the whole image.

        A cell counts by the fraction of its area that the mask covers. Return None if it covers no position.
        """
        if mask is None:
            return None
        (height, width), (rows, columns) = mask.shape, self.positions.shape[:2]
        down, across = (
            _shares_of_pixels(length * np.linspace(self.box[axis], self.box[axis + 2], count + 1), length)
            for axis, count, length in ((1, rows, height), (0, columns, width))
        )
        cover = down @ mask @ across.T
        return self._covered(cover) if cover.any() else None

    def weighted_by_evidence(self, direction: np.ndarray) -> "Attribution":
        """Return a copy that keeps only the positions whose evidence along `direction` (D,) is above the image's mean.

        Each position is weighted by how far its evidence exceeds that mean.
        """
        evidence = self.positions @ direction
        cover = (evidence - evidence.mean()).clip(0).astype(np.float32)
        return self._covered(cover / cover.max()) if cover.any() else self

    def _covered(self, cover: np.ndarray) -> "Attribution":
        """Return a copy with each position multiplied by its weight in `cover` (h, w), and no unplaced part."""
        return replace(self, positions=self.positions * cover[:, :, None], unplaced=0 * self.unplaced)


def _shares_of_pixels(edges: np.ndarray, pixels: int) -> np.ndarray:
    """Return the share (cells, pixels) of each cell that each pixel fills, along an axis with these cell edges."""
    inside = np.diff(np.arange(pixels + 1).clip(edges[:-1, None], edges[1:, None]))
    return np.asarray(inside / np.diff(edges)[:, None], np.float32)


def attribution_of(encoder: Encoder, reduced: Image.Image) -> Attribution:
    """Embed one image that `Views.reduce` has shrunk, and split the normalised embedding over its positions."""
    return raw_attributions(encoder, [reduced])[0].weighted(encoder.subspaces.weights)


def raw_attributions(
    encoder: Encoder, images: Sequence[Image.Image], outputs: ImageOutputs | None = None
) -> list[Attribution]:
    """Split the unnormalised embedding of each reduced image over its positions.

    If the network has already run on these images with `positions=True`, pass its `outputs` to save a second run.
    """
    outputs, attributions = outputs or encoder.run(images, positions=True), []
    assert outputs.positions is not None and outputs.unplaced is not None
    for image, positions, unplaced in zip(images, outputs.positions, outputs.unplaced, strict=True):
        left, top, right, bottom = encoder.views.evaluation_box(*image.size)
        box = left / image.width, top / image.height, right / image.width, bottom / image.height
        attributions.append(Attribution(positions, unplaced, encoder.subspaces, box))
    return attributions


def raw_attributions_of_case(encoder: Encoder, case: EncodedCase) -> Iterator[tuple[int, Attribution]]:
    """Yield the number and the raw attribution of each of the case's images, reading one batch at a time."""
    images = case.read_images()
    while batch := dict(islice(images, encoder.backend.batch_size)):
        yield from zip(batch, raw_attributions(encoder, list(batch.values())), strict=True)


@dataclass(frozen=True)
class Explanation:
    """The similarity of two images, `a` and `b`, in shares that add up to it. Get one from `Model.explain`.

    Attributes:
        similarity: The dot product of the two embeddings.
        subspaces: (K,): each subspace's share of the similarity. The shares sum to the similarity.
        map_a: (K, h, w): the signed share of each region of `a`, for each subspace. `map_a.sum() + whole_a` is the
            similarity.
        map_b: (K, h, w): the signed share of each region of `b`, for each subspace.
        whole_a: The share that belongs to no region of `a`. It comes from a class token and from the `refinements`.
        whole_b: The share that belongs to no region of `b`.
        box_a: The part of `a` that its map covers, as fractions: left, top, right, bottom.
        box_b: The part of `b` that its map covers, in the same form.
        pairs: Up to five pairs of regions that match most strongly, best first. Each pair has a box `a`, a box `b` and
            its `share` of the similarity. No region is used twice.
        subspace_names: What each subspace stands for, such as `diagnosis` and `appearance`.
        findings: For a model of several findings, an entry for each finding by name, with the likeliest first. An entry
            has the finding's `probability_a` and `probability_b`, and the maps `map_a` and `map_b` (h, w) of what each
            region adds to the finding's log-odds.
        parts_a: (P,): if the cases have many images, the share of each image of `a`, in order. The shares sum to the
            similarity. The maps then have the shape (P, K, h, w), and `pairs` compares the image with the largest share
            in each case.
        parts_b: The share of each image of `b`, in the same form.
        images_a: For each image in `parts_a`, its `number`, its `title`, its `path`, its `slice` in that file, and a
            tile's `box`. The sections of a volume come after its slices, and name their `plane`. A frame of a video
            has its `seconds`.
        images_b: The same details for each image in `parts_b`.
        refinements: For a refined query, the share that comes from the more-like and less-like `marks`, and from each
            concept. These shares are not included in `parts_a`.
        peak_a: If `a` is a volume, the voxel that contributes most. It has the `number` and `title` of its slice, its
            `voxel` indices in the file, and its `position` in RAS millimetres. `concentration` is the share of all
            positive contributions that the strongest 2% of the volume hold, or of the negative ones if those weigh
            more. From 0.2 on the region `stands_out`.
        peak_b: The same for `b`.
    """

    similarity: float
    subspaces: np.ndarray
    map_a: np.ndarray
    map_b: np.ndarray
    whole_a: float
    whole_b: float
    box_a: Box
    box_b: Box
    pairs: list[dict[str, Any]]
    subspace_names: list[str] = field(default_factory=list)
    findings: dict[str, dict[str, Any]] = field(default_factory=dict)
    parts_a: np.ndarray | None = None
    parts_b: np.ndarray | None = None
    images_a: list[dict[str, Any]] = field(default_factory=list)
    images_b: list[dict[str, Any]] = field(default_factory=list)
    refinements: dict[str, float] = field(default_factory=dict)
    peak_a: dict[str, Any] | None = None
    peak_b: dict[str, Any] | None = None

    def as_json(self) -> dict[str, Any]:
        """Return the explanation as `lookalike explain --json` prints it.

        Returns:
            The attributes by name, with arrays as nested lists.
        """
        return _with_arrays_as_lists({attribute.name: getattr(self, attribute.name) for attribute in fields(self)})


def _with_arrays_as_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _with_arrays_as_lists(item) for name, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


@dataclass(frozen=True)
class Side:
    """What one of the two cases adds to a match."""

    case: EncodedCase
    maps: np.ndarray
    """(P, K, h, w): the share of the similarity that comes from each region of each image, for each subspace."""
    shares: np.ndarray
    """(P,): each image's share of the similarity, including the part that belongs to none of its regions."""
    best_number: int
    """The number of the image with the largest share."""
    best: Attribution
    """The case's vector, split over the positions of the image with the largest share. Other images are unplaced."""
    unplaced_share: float
    """The share of the similarity that belongs to no region of any of the case's images."""

    def described_images(self) -> list[dict[str, Any]]:
        return [self.case.parts.described(self.case.picture.path, number) for number in range(len(self.shares))]

    @cached_property
    def volume_map(self) -> VolumeMap | None:
        """The 3-D map, which adds up to the sum of `shares`. It is None unless the case is a volume."""
        return VolumeMap.of(self.case.contents, self.maps.sum(axis=1), self.shares, self.best.box)

    @property
    def is_thick_volume(self) -> bool:
        return bool(self.volume_map and is_thick(self.volume_map.volume))

    def described_peak(self) -> dict[str, Any] | None:
        return self.volume_map.described_peak() if self.volume_map else None


@dataclass(frozen=True)
class Match:
    """An explanation, with what is needed to draw it."""

    explanation: Explanation
    of_best_images: Explanation
    """A copy of the explanation whose maps show only one image of each case: the image with the largest share."""
    sides: tuple[Side, Side]

    @property
    def has_cases(self) -> bool:
        return self.explanation.parts_a is not None

    def names(self, hide_names: bool) -> list[str]:
        """Return a name for each of the two cases. With `hide_names`, it is not taken from a file."""
        noun = "case" if self.has_cases else "image"
        files = [side.case.picture.path.name for side in self.sides]
        return [f"First {noun}", f"Second {noun}"] if hide_names else files

    def best_images(self, window: Window | None) -> list[Image.Image]:
        """Read the image with the largest share from each of the two cases, at its full size."""
        return [side.case.contents.parts[side.best_number].read(window) for side in self.sides]

    def titles(self, hide_names: bool) -> list[str]:
        """Return a title for each of the two `best_images`. With `hide_names`, the titles contain no file name."""
        names = self.names(hide_names)
        if not self.has_cases:
            return names
        pairs = zip(names, self.sides, strict=True)
        return [f"{name}, {side.described_images()[side.best_number]['title']}" for name, side in pairs]


def peak_in_words(peak: dict[str, Any], mapped: str = "similarity") -> str:
    """Say where the peak of a volume's map lies, or that there is no clear peak."""
    if peak["stands_out"]:
        return f"The region that contributes most lies in {peak['title']}."
    return f"No region stands out: the {mapped} is spread over the volume."


def explain_match(
    encoder: Encoder, a: CaseInput, b: CaseInput, weights: list[float], refine: Refiner | None = None
) -> Match:
    """Explain the similarity of the query `a` to `b`, where `weights` are the shares of the subspaces."""
    has_cases = isinstance(a, CaseFiles) or isinstance(b, CaseFiles)
    case_a, case_b = (encoder.encode_case(_as_case_of_one(item) if has_cases else item) for item in (a, b))
    scales = np.sqrt(encoder.subspaces.scales(weights))
    vector_a, vector_b = case_a.encoded.vectors[0] * scales, case_b.encoded.vectors[0] * scales
    shift = refine(vector_a) if refine else Shift()
    first = _side(encoder, case_a, scales, shift, vector_b)
    second = _side(encoder, case_b, scales, Shift(), shift(vector_a))
    best = explain(first.best, second.best)
    if not has_cases:  # The maps of two single images have no axis for the images.
        return Match(best, best, (first, second))
    best = replace(
        best,
        parts_a=first.shares,
        parts_b=second.shares,
        images_a=first.described_images(),
        images_b=second.described_images(),
        peak_a=first.described_peak(),
        peak_b=second.described_peak(),
    )
    every_image = replace(
        best, map_a=first.maps, map_b=second.maps, whole_a=first.unplaced_share, whole_b=second.unplaced_share
    )
    return Match(every_image, best, (first, second))


def _as_case_of_one(item: CaseInput) -> CaseFiles:
    """Return a case as it is, and a single image as a case that has the very pixels with which it is searched."""
    return item if isinstance(item, CaseFiles) else replace(as_case_files(item), every_frame=True)


def _side(encoder: Encoder, case: EncodedCase, scales: np.ndarray, shift: Shift, other: np.ndarray) -> Side:
    """Work out what each image and region of a case adds to its similarity with the vector `other`.

    The case's images pass through the network a second time, because their positions' vectors were too many to keep
    while the other vector was still unknown.
    """
    maps, shares, best, best_number = {}, np.zeros(len(case.gains), np.float32), None, 0
    total, unplaced = np.zeros_like(other), sum(shift.terms.values(), np.zeros_like(other))
    for number, raw in raw_attributions_of_case(encoder, case):
        image = raw.scaled(case.gains[number] * scales * shift.scale)
        vector = image.vector
        maps[number], shares[number] = image.subspaces.sums(image.positions * other).transpose(2, 0, 1), vector @ other
        total, unplaced = total + vector, unplaced + image.unplaced
        if best is None or shares[number] > shares[best_number]:
            best, best_number = image, number
    assert best is not None
    all_maps = np.zeros((len(shares), *maps[best_number].shape), np.float32)
    all_maps[list(maps)] = list(maps.values())
    unplaced_in_best = best.unplaced + (total - best.vector) + sum(shift.terms.values())
    return Side(
        case,
        all_maps,
        shares,
        best_number,
        replace(best, unplaced=unplaced_in_best, shift=shift),
        float(unplaced @ other),
    )


def explain(a: Attribution, b: Attribution) -> Explanation:
    """Split the dot product of two vectors over the subspaces, and over the regions of one image on each side."""
    vector_a, vector_b = a.vector, b.vector
    return Explanation(
        similarity=float(vector_a @ vector_b),
        subspaces=a.subspaces.sums(vector_a * vector_b),
        map_a=a.subspaces.sums(a.positions * vector_b).transpose(2, 0, 1),
        map_b=b.subspaces.sums(b.positions * vector_a).transpose(2, 0, 1),
        whole_a=float(a.unplaced @ vector_b),
        whole_b=float(b.unplaced @ vector_a),
        box_a=a.box,
        box_b=b.box,
        pairs=strongest_pairs(a, b),
        subspace_names=a.subspaces.names,
        refinements=a.shift.shares(vector_b),
    )


def pair_shares(a: Attribution, b: Attribution) -> np.ndarray:
    """Return what each pair of grid cells adds to the similarity, as (cells of a, cells of b).

    The cells of each image are numbered row by row.
    """
    return a.positions.reshape(-1, a.positions.shape[2]) @ b.positions.reshape(-1, b.positions.shape[2]).T


def strongest_pairs(a: Attribution, b: Attribution) -> list[dict[str, Any]]:
    """Return the boxes and the share of the pairs of cells that add most to the similarity, using no cell twice."""
    shares, pairs = pair_shares(a, b), []
    for _ in range(_PAIRS_IN_AN_EXPLANATION):
        first, second = divmod(int(shares.argmax()), shares.shape[1])
        if shares[first, second] <= 0:
            break
        pairs.append({"a": _cell_box(a, first), "b": _cell_box(b, second), "share": float(shares[first, second])})
        shares[first, :] = shares[:, second] = 0
    return pairs


def _cell_box(attribution: Attribution, cell: int) -> Box:
    """Return the box of a grid cell, as fractions of the image."""
    (rows, columns), (left, top, right, bottom) = attribution.positions.shape[:2], attribution.box
    row, column = divmod(cell, columns)
    width, height = (right - left) / columns, (bottom - top) / rows
    return left + column * width, top + row * height, left + (column + 1) * width, top + (row + 1) * height
