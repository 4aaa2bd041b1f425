"""The similarity of two cases, taken apart over subspaces, images and regions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
from PIL import Image

from lookalike.data.batches import batch_size_for
from lookalike.explain.explanation import Explanation, strongest_pairs
from lookalike.explain.spread import Refiner, Shift, Spread, raw_spreads
from lookalike.models.encoder import EncodedCase, Encoder


@dataclass(frozen=True)
class Side:
    """One case's part in a match."""

    maps: np.ndarray
    """(P, K, h, w)."""
    shares: np.ndarray
    """(P,), which also hold what has no place in the maps."""
    best: Spread
    """Of the image with the largest share, as it enters the case's vector."""
    picture: Image.Image

    @property
    def number(self) -> int:
        return int(np.where(self.maps.any(axis=(1, 2, 3)), self.shares, -np.inf).argmax())


def explain_cases(
    encoder: Encoder, a: EncodedCase, b: EncodedCase, weights: list[float], refine: Refiner | None = None
) -> tuple[Explanation, Side, Side]:
    scales = np.sqrt(encoder.network.subspaces.scales(weights))
    ours, theirs = (one.encoded.vectors[0] * scales for one in (a, b))
    shift = refine(ours) if refine else Shift()
    ours = shift(ours)
    first, second = side_of(encoder, a, scales * shift.scale, theirs), side_of(encoder, b, scales, ours)
    why = Explanation(
        similarity=(similarity := float(ours @ theirs)),
        subspaces=first.best.by_subspace(ours * theirs),
        map_a=first.maps,
        map_b=second.maps,
        whole_a=_rest(similarity, first.maps),
        whole_b=_rest(similarity, second.maps),
        box_a=first.best.box,
        box_b=second.best.box,
        pairs=strongest_pairs(first.best, second.best),
        subspace_names=encoder.network.subspaces.names,
        parts_a=first.shares,
        parts_b=second.shares,
        images_a=_described(a),
        images_b=_described(b),
        refinements=shift.shares(theirs),
    )
    return why, first, second


def of_best_images(why: Explanation, first: Side, second: Side) -> Explanation:
    """With the maps of those alone. All other images count among what has no place."""
    a, b = first.maps[first.number], second.maps[second.number]
    return replace(why, map_a=a, map_b=b, whole_a=_rest(why.similarity, a), whole_b=_rest(why.similarity, b))


def side_of(encoder: Encoder, case: EncodedCase, scales: np.ndarray, other: np.ndarray) -> Side:
    """Its images are read a second time, since their positions' vectors are too many to hold."""
    found, best, shares = {}, None, np.zeros(len(case.gains), np.float32)
    for number, image, spread in _spreads(encoder, case, scales):
        found[number], shares[number] = (
            spread.by_subspace(spread.parts * other).transpose(2, 0, 1),
            spread.vector @ other,
        )
        best = (number, spread, image) if best is None or shares[number] > shares[best[0]] else best
    assert best
    maps = np.zeros((len(shares), *found[best[0]].shape), np.float32)
    maps[list(found)] = list(found.values())
    return Side(maps, shares, best[1], best[2])


def _spreads(encoder: Encoder, case: EncodedCase, scales: np.ndarray) -> Iterator[tuple[int, Image.Image, Spread]]:
    images = ((number, image) for number, image in enumerate(case.contents.reduced(encoder.views)) if image is not None)
    while batch := list(islice(images, batch_size_for(encoder.views))):
        for (number, image), spread in zip(batch, raw_spreads(encoder, [image for _, image in batch]), strict=True):
            gains = case.gains[number] * scales
            yield number, image, replace(spread, parts=spread.parts * gains, whole=spread.whole * gains)


def _rest(similarity: float, maps: np.ndarray) -> float:
    rest = similarity - float(maps.sum(dtype=np.float64))
    return rest if abs(rest) > 1e-5 else 0.0


def _described(case: EncodedCase) -> list[dict[str, object]]:
    return [case.parts.described(case.picture.path, number) for number in range(len(case.gains))]
