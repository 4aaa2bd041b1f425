"""Explaining a prediction, by mapping what each region of an image adds to the log-odds of each class or finding."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import product
from typing import Any

import numpy as np
import scipy
from PIL import Image

from lookalike.data.cases import CaseInput
from lookalike.data.views import Box
from lookalike.errors import LookalikeError, Message
from lookalike.explain import Attribution, raw_attributions, raw_attributions_of_case
from lookalike.inference.backend import ImageOutputs
from lookalike.inference.encoded import Encoded, Parts
from lookalike.inference.encoder import EncodedCase, Encoder
from lookalike.inference.volume_maps import VolumeMap, common_volume
from lookalike.prediction.answer import ANY_LEVEL, Answering

_VIEWS_ALONG_AN_AXIS = 3
# A network's grid with this many cells along its shorter side is fine enough, and its views are slow to compute.
_FINE_GRID = 24


@dataclass(frozen=True)
class Evidence:
    """Where one image speaks for and against each class or finding. Get one from `Model.evidence`.

    For each class, `maps[c].sum() + whole[c]` is `log_odds[c]`.

    Attributes:
        classes: The names of the C classes or findings that are mapped, by default with the likeliest first. The
            arrays follow this order.
        probabilities: (C,): the probabilities that `predict` gives, or NaN for an unfamiliar image.
        log_odds: (C,): for a finding with the probability p, log(p / (1 - p)). For a class, the mean of log(p / q) over
            the probabilities q of all other classes.
        maps: (C, H, W): what each region adds to the log-odds. A negative value speaks against the class.
        whole: (C,): the part of the log-odds that belongs to no region. It comes mostly from how common the class is,
            from the image's overall appearance, and from any other images of the case.
        box: The part of the image that the maps cover, as fractions: left, top, right, bottom.
        unfamiliar: Whether the image is unlike the training images. It then has no prediction to explain, so only
            `maps` holds numbers, and the classes are in the model's order.
        notes: Sentences that say which data the prediction rests on, and what its limits are.
        image: For a case of many images, the image that is mapped, with the keys of `Explanation.images_a`.
        peaks: For a volume, the peak of each class's 3-D map, with the keys of `Explanation.peak_a` and the map's
            `total`. The list is empty for any other case, and if one image was asked for.
    """

    classes: list[str]
    probabilities: np.ndarray
    log_odds: np.ndarray
    maps: np.ndarray
    whole: np.ndarray
    box: Box
    unfamiliar: bool
    notes: list[str] = field(default_factory=list)
    image: dict[str, Any] | None = None
    peaks: list[dict[str, Any]] = field(default_factory=list)

    def of_classes(self, names: Sequence[str]) -> "Evidence":
        """Return a copy with only some of the classes.

        Args:
            names: The classes to keep, in the order that they should have.

        Returns:
            The evidence for those classes.
        """
        rows = [self.classes.index(name) for name in names]
        attributes: dict[str, Any] = self._attributes() | {"classes": list(names)}
        attributes["peaks"] = [self.peaks[row] for row in rows if self.peaks]
        arrays: dict[str, Any] = {
            name: value[rows] for name, value in attributes.items() if isinstance(value, np.ndarray)
        }
        return Evidence(**attributes | arrays)

    def as_json(self) -> dict[str, Any]:
        """Return the evidence as `lookalike explain RUN IMAGE --json` prints it.

        Returns:
            The attributes by name, with arrays as nested lists and None in place of NaN.
        """
        return {
            name: np.ma.masked_invalid(value).tolist() if isinstance(value, np.ndarray) else value
            for name, value in self._attributes().items()
        }

    def _attributes(self) -> dict[str, Any]:
        return {attribute.name: getattr(self, attribute.name) for attribute in fields(Evidence)}


def evidence_of(encoder: Encoder, predictor: Answering, reduced: Image.Image, fine: bool = True) -> Evidence:
    """Explain the prediction for one image that `Views.reduce` has shrunk.

    Without `fine`, the maps have the network's grid, and the network runs only once.
    """
    return _evidence(encoder, predictor, reduced, None, encoder.subspaces.weights, fine)


def evidence_of_case(
    encoder: Encoder, predictor: Answering, item: CaseInput, names: Sequence[str], number: int | None
) -> tuple[Evidence, EncodedCase, list[VolumeMap]]:
    """Explain the prediction for an image or a case, for the classes in `names` or else for all classes.

    Only one image of a case is mapped: the one with this `number`, or else the one that speaks most for the first
    class. A model of cases explains its prediction for the whole case, and any other model that for the image alone.
    Without a `number`, a volume also gets a 3-D map for each class of the evidence.
    """
    model = encoder.description
    predictor.directions()  # A model that cannot predict raises its error before the case is read.
    _check_has_classes(encoder)
    names = list(dict.fromkeys(model.label_kind.class_named(name, model.classes, "--classes") for name in names))
    case, is_whole_case = encoder.encode_case(item), number is None
    if case.encoded.parts is None:
        _check_number(number, np.zeros(1, int), 1)
        evidence = evidence_of(encoder, predictor, case.picture.reduced)
    else:
        shares = _shares_of_images(encoder, predictor, case.encoded, model.classes.index(names[0]) if names else None)
        _check_number(number, np.flatnonzero(np.isfinite(shares)), len(shares))
        number = int(shares.argmax()) if number is None else number
        reduced = case.contents.reduced_image(number, encoder.views)
        if model.cases.whole:
            lengths = _squared_lengths(encoder, case.parts, number)
            evidence = _evidence(encoder, predictor, reduced, case.encoded, lengths, fine=True)
        else:
            evidence = evidence_of(encoder, predictor, reduced)
        evidence = replace(evidence, image=case.parts.described(case.picture.path, number))
    evidence, volume = evidence.of_classes(names or evidence.classes), common_volume(case.contents)
    if not (is_whole_case and volume is not None and volume.is_spatial and len(volume) > 1):
        return evidence, case, []
    directions = _directions(encoder, predictor)[:, [model.classes.index(name) for name in evidence.classes]]
    maps = _volume_maps(encoder, case, directions)
    peaks = [one.described_peak() | {"total": float(one.by_slice.sum())} for one in maps]
    return replace(evidence, peaks=peaks), case, maps


def prediction_map(
    encoder: Encoder,
    predictor: Answering,
    name: str | None,
    read_image: Callable[[int], Image.Image],
    case: Encoded | None = None,
    number: int | None = None,
) -> dict[str, Any]:
    """Return as JSON the map that `Evidence` has for the class `name`, or the map of a predicted number.

    `read_image` returns the reduced image with a given number. For a case of many images, whose embedding `case` is
    already known, only one image is read: the one with this `number`, or else the one that speaks most for the class.
    """
    model, kind = encoder.description, encoder.description.label_kind
    wanted = model.classes.index(kind.class_named(name or "", model.classes, "name")) if kind.predicts_classes else 0
    lengths, of_case = encoder.subspaces.weights, {}
    if case is not None and case.parts is not None:
        shares = _shares_of_images(encoder, predictor, case, wanted)
        number = int(shares.argmax()) if number is None else number
        of_case = {"image": number, "parts": np.where(np.isfinite(shares), shares, 0).tolist()}
    reduced = read_image(number or 0)
    if case is not None and case.parts is not None and model.cases.whole:
        lengths = _squared_lengths(encoder, case.parts[0], number or 0)
    directions = _directions(encoder, predictor)[:, [wanted]]
    maps, box = _maps(encoder, reduced, encoder.run([reduced], positions=True), directions, lengths, fine=True)
    return {"map": maps[0].tolist(), "box": box} | of_case


def evidence_in(
    pair: Sequence[Image.Image], encoder: Encoder, predictor: Answering | None, fine: bool = False
) -> dict[str, dict[str, Any]]:
    """Return each finding's probability and evidence map for two reduced images, as in `Explanation.findings`."""
    model = encoder.description
    if not (predictor and model.label_kind.classes_with_evidence(model.classes)):
        return {}
    sides = [evidence_of(encoder, predictor, image, fine).of_classes(model.classes) for image in pair]
    return {
        model.classes[number]: {
            f"probability_{name}": None if side.unfamiliar else float(side.probabilities[number])
            for name, side in zip("ab", sides, strict=True)
        }
        | {f"map_{name}": side.maps[number] for name, side in zip("ab", sides, strict=True)}
        for number in np.argsort(-np.nansum([side.probabilities for side in sides], axis=0), kind="stable")
    }


def _check_has_classes(encoder: Encoder) -> None:
    if not encoder.description.label_kind.predicts_classes:
        raise LookalikeError(
            Message("This model predicts a number, so it has no classes to map. Give two images to explain a match.")
        )


def _check_number(number: int | None, usable: np.ndarray, count: int) -> None:
    if number is None or number in usable:
        return
    if 0 <= number < count:
        raise LookalikeError(Message("That image of the case is blank, damaged or not scored. Choose another."))
    raise LookalikeError(Message(f"--number must be from 1 to {count} for this case. Python counts from 0."))


def _directions(encoder: Encoder, predictor: Answering) -> np.ndarray:
    """Return the directions (D, C) in the embedding along which each class's log-odds rise, or a predicted number."""
    model, directions = encoder.description, predictor.directions()
    kind = model.label_kind
    return directions @ kind.contrasts(len(model.classes)) if kind.predicts_classes else directions


def _squared_lengths(encoder: Encoder, parts: Parts, number: int) -> list[float]:
    return encoder.subspaces.sums(parts.vectors[number] ** 2).tolist()


def _shares_of_images(encoder: Encoder, predictor: Answering, case: Encoded, wanted: int | None) -> np.ndarray:
    """Return how much each image of a case speaks for the class with the number `wanted`, or else for the likeliest.

    An image that cannot be mapped gets minus infinity.
    """
    assert case.parts is not None
    model, parts = encoder.description, case.parts[0]
    shares = np.full(len(parts.images), -np.inf)
    if wanted is None:
        wanted = int(predictor.answer(case, ANY_LEVEL).probabilities[0].argmax())
    if model.cases.whole or parts.alone is None or not model.label_kind.predicts_classes:
        return np.where(parts.vectors.any(axis=1), parts.vectors @ _directions(encoder, predictor)[:, wanted], shares)
    numbers, images = parts.as_single_images()
    answer = predictor.answer(images, ANY_LEVEL)
    shares[numbers] = np.where(answer.unfamiliar, -1, answer.probabilities[:, wanted])
    return shares


def _evidence(
    encoder: Encoder,
    predictor: Answering,
    reduced: Image.Image,
    case: Encoded | None,
    squared_lengths: list[float],
    fine: bool,
) -> Evidence:
    """Map one image's part in the prediction for its `case`, or for the image alone if that is None.

    `squared_lengths` holds, for each subspace, the squared length of what the image adds to the embedding.
    """
    _check_has_classes(encoder)
    model, outputs = encoder.description, encoder.run([reduced], positions=True)
    encoded = case or encoder.encode_outputs(outputs)
    answer = predictor.answer(encoded, ANY_LEVEL)
    log_odds = predictor.logits(encoded)[0] @ model.label_kind.contrasts(len(model.classes))
    maps, box = _maps(encoder, reduced, outputs, _directions(encoder, predictor), squared_lengths, fine)

    unfamiliar = bool(answer.unfamiliar[0])
    probabilities, log_odds = np.where(unfamiliar, np.nan, [answer.probabilities[0], log_odds])
    whole = log_odds - maps.sum(axis=(1, 2))
    evidence = Evidence(answer.classes, probabilities, log_odds, maps, whole, box, unfamiliar, answer.notes)
    return evidence.of_classes([answer.classes[number] for number in np.argsort(-log_odds, kind="stable")])


def _maps(
    encoder: Encoder,
    reduced: Image.Image,
    outputs: ImageOutputs,
    directions: np.ndarray,
    squared_lengths: list[float],
    fine: bool,
) -> tuple[np.ndarray, Box]:
    """Return what each region adds along each of the directions (D, C), as (C, H, W), and the box that is mapped."""
    (unshifted,) = raw_attributions(encoder, [reduced], outputs)
    is_refined = fine and min(unshifted.positions.shape[:2]) < _FINE_GRID
    views = _with_shifted_views(encoder, reduced, unshifted) if is_refined else [unshifted]
    maps = np.stack([view.weighted(squared_lengths).positions @ directions for view in views])
    return _mean_of_views(maps), unshifted.box


def _volume_maps(encoder: Encoder, case: EncodedCase, directions: np.ndarray) -> list[VolumeMap]:
    """Return what each voxel adds along each of the directions (D, C). The images pass through the network again.

    A model of single images scores each slice alone, so its maps add up to the mean over the slices.
    """
    maps, shares = {}, np.zeros((len(case.gains), directions.shape[1]))
    is_pooled, count = encoder.description.cases.whole, int(case.gains.any(axis=1).sum())
    alone = [weight / count**2 for weight in encoder.subspaces.weights]
    for number, raw in raw_attributions_of_case(encoder, case):
        image = raw.scaled(case.gains[number]) if is_pooled else raw.weighted(alone)
        maps[number], shares[number] = image.positions @ directions, image.vector @ directions
    all_maps = np.zeros((len(shares), *maps[number].shape), np.float32)
    all_maps[list(maps)] = list(maps.values())
    of_classes = zip(np.moveaxis(all_maps, -1, 0), shares.T, strict=True)
    return list(filter(None, (VolumeMap.of(case.contents, *of_class, image.box) for of_class in of_classes)))


def _with_shifted_views(encoder: Encoder, reduced: Image.Image, unshifted: Attribution) -> list[Attribution]:
    """Return the attributions of a square of views, row by row, whose frames lie a fraction of a cell apart.

    The middle view is `unshifted`. Where a frame leaves the image, the image is mirrored.
    """
    pixels, steps, size = encoder.views.evaluation_view(reduced), _VIEWS_ALONG_AN_AXIS, encoder.backend.batch_size
    height, width = pixels.shape[:2]
    cell = np.divide((height, width), unshifted.positions.shape[:2])
    downs, rights = np.outer(cell, (np.arange(steps) - steps // 2) / steps).round().astype(int)
    padded = np.pad(pixels, [(downs[-1],) * 2, (rights[-1],) * 2, (0, 0)], "symmetric")
    corners = product(downs + downs[-1], rights + rights[-1])
    views, middle = [padded[top : top + height, left : left + width] for top, left in corners], steps**2 // 2
    del views[middle]
    shifted: list[Attribution] = []
    for start in range(0, len(views), size):
        batch = np.stack(views[start : start + size])
        outputs = encoder.backend.run(batch, positions=True, as_searched=False)
        shifted += raw_attributions(encoder, [reduced] * len(batch), outputs)
    return [*shifted[:middle], unshifted, *shifted[middle:]]


def _mean_of_views(maps: np.ndarray) -> np.ndarray:
    """Average the maps (S², h, w, C) of a square of views on a grid that is S times as fine, as (C, S·h, S·w).

    Each cell's value is spread evenly over the area that the cell covered in its view. What falls outside the image is
    mirrored back, so the result adds up to the mean of the views' sums.
    """
    steps, (rows, columns) = math.isqrt(len(maps)), maps.shape[1:3]
    interleaved = maps.reshape(steps, steps, rows, columns, -1).transpose(4, 2, 0, 3, 1)
    at_centres = interleaved.reshape(-1, rows * steps, columns * steps).astype(np.float32)
    return scipy.ndimage.uniform_filter(at_centres, (1, steps, steps), mode="reflect") / len(maps)
