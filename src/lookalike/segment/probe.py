"""Make maps of structures with a logistic regression on the features of the run's model, which is called the probe.

The probe learns from a few drawn masks, or from the rough masks that the model's attention gives. Cross-validation over
drawn masks chooses how the maps are finished and cut, and estimates their Dice.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, product
from operator import itemgetter
from typing import Literal

import numpy as np
import torch
from PIL import Image
from scipy import ndimage
from torch import Tensor
from torch.nn.functional import softplus

from lookalike.cache.images import ImageCache
from lookalike.console import progress_bar
from lookalike.io.masks import Regions
from lookalike.metrics.intervals import share
from lookalike.metrics.overlap import THRESHOLDS
from lookalike.networks.pixels import average_pooled
from lookalike.segment.maps import AttentionMaps, along_colours
from lookalike.segment.packed import PackedRegions
from lookalike.segment.prediction import CrossValidation, ProbeRecord
from lookalike.segment.truths import BATCH, TrueMasks
from lookalike.segment.unet import Shape, frames_of, per_structure, resized

_DECAY, _ITERATIONS = 0.1, 20
_LEAST_SHARE_OF_A_STRUCTURE = 0.15
"""The positions of a small structure are weighted up until they have this share of the loss."""
_OUTSIDE_THE_ATTENTION = 0.2
"""What is added to the attention before it multiplies a map, so that the map survives where the attention misses."""
_PEAK_FACTORS, _FAINTEST_PEAK = (0.5, 1.0, 1.5), 0.1
_MOST_IMAGES, _MOST_VALUES, _FEWEST_SLICES = 150, 60_000_000, 6
_MOST_FOLDS = 10
_EDGE_OF_A_PIECE, _LEAST_PEAK_OF_A_PIECE = 0.4, 0.75
"""A piece of a map is a connected region above the first share of the map's peak. It must reach the second share."""


class ProbeMaps:
    """Makes maps (B, K, h, w) of the structures that the probe has learned. It is a `MapSource`."""

    def __init__(self, model: AttentionMaps, weights: Tensor, record: ProbeRecord) -> None:
        """`weights` (C + 1, K) holds the weights of the features, followed by the biases."""
        self.model, self.weights, self.record = model, weights, record

    def __call__(self, images: Sequence[Image.Image], labels: Sequence[str]) -> Tensor:
        if self.record.maps == "attention":
            return per_structure(self.model(images, labels))
        batches = (images[start : start + BATCH] for start in range(0, len(images), BATCH))
        maps = torch.cat([_probabilities(self.model.fine_features(batch), self.weights) for batch in batches])
        if self.record.maps == "product":
            maps = _with_attention(maps, self.model(images, labels))
        full_peaks = torch.tensor(self.record.full_peaks)
        return _shapes(maps, images, full_peaks) * _strengths(maps, full_peaks)


@dataclass(frozen=True)
class FittedProbe:
    source: ProbeMaps
    threshold: float
    cross_validation: CrossValidation | None


def fit_probe(
    model: AttentionMaps,
    images: ImageCache,
    drawn: TrueMasks,
    without_object: Sequence[int],
    groups: np.ndarray,
    may_use_attention: bool,
    from_labels: FittedProbe | None = None,
) -> FittedProbe:
    """Fit the probe to the drawn masks, and cross-validate it over their `groups`, which has an entry for each row.

    `without_object` holds the image numbers of the background class, some of which serve as further examples. If there
    are any, the images of the other classes are known to have an object. `from_labels` is a probe that learned from
    the attention. It then takes the attention's place, and its weights may be averaged with those of the new probe.
    """
    drawn = _affordable(drawn, model.fine_features([images.image(drawn.numbers[0])]).numel(), images.has_cases)
    pictures = images.read_several([*drawn.numbers, *without_object[: max(2, len(drawn) // 3)]])
    with progress_bar("Features for the probe", len(pictures)) as advance:
        parts = []
        for start in range(0, len(pictures), BATCH):
            parts.append(model.fine_features(pictures[start : start + BATCH]))
            advance(len(parts[-1]))
    features, truths = torch.cat(parts), torch.from_numpy(drawn.stacked())
    targets = torch.zeros(len(features), truths.shape[1], *features.shape[1:3])
    targets[: len(drawn)] = average_pooled(truths.float(), features.shape[1:3])

    # Each mask is predicted by a probe that saw no mask of its group. With one group there is nothing to hold out.
    weights, folds = _fit(features, targets), _folds(drawn, groups)
    held_out = _probabilities(features[: len(drawn)], weights)
    for fold in np.unique(folds) if folds.any() else ():
        others = torch.from_numpy(np.append(folds != fold, np.ones(len(features) - len(drawn), bool)))
        held_out[folds == fold] = _probabilities(features[~others], _fit(features[others], targets[others]))

    candidates: list[tuple[Literal["probe", "product"], Tensor, Tensor]] = [("probe", weights, held_out)]
    sources, curves = [], []
    if from_labels:
        guide = from_labels.source.weights
        logits = held_out.logit(1e-6) + _probabilities(features[: len(drawn)], guide).logit(1e-6)
        candidates = [("probe", (weights + guide) / 2, (logits / 2).sigmoid()), *(candidates if folds.any() else ())]
    elif may_use_attention:
        attention = torch.cat([model(batch, [""] * len(batch)) for _, batch in drawn.batches(images)])
        candidates.insert(0, ("product", weights, _with_attention(held_out, attention)))
        if truths.shape[1] == 1:  # Attention has one foreground. A few masks must not make its maps worse.
            sources.append(ProbeMaps(model, weights, ProbeRecord(maps="attention", full_peaks=())))
            dices, has_structure = drawn.dice_curves(resized(per_structure(attention), truths.shape[2:]).numpy())
            curves.append(dices)
            candidates = candidates if folds.any() else []
    present = truths.flatten(2).any(dim=2)
    is_certain = present.all(dim=0) & (bool(len(without_object)) and not images.has_cases)
    for kind, its_weights, maps in candidates:
        usual = torch.where(present, maps.amax(dim=(2, 3)), torch.nan).nanmedian(dim=0).values.nan_to_num(1)
        shapes = resized(
            _shapes(maps, pictures[: len(drawn)], min(_PEAK_FACTORS) * usual * ~is_certain), truths.shape[2:]
        )
        # Only masks that lack a structure can show how faint a peak must be to mean that the structure is absent.
        for factor in _PEAK_FACTORS[:1] if present.all() else _PEAK_FACTORS:
            full_peaks = factor * usual * ~is_certain
            sources.append(ProbeMaps(model, its_weights, ProbeRecord(maps=kind, full_peaks=tuple(full_peaks.tolist()))))
            dices, has_structure = drawn.dice_curves((shapes * _strengths(maps, full_peaks)).numpy())
            curves.append(dices)

    best, threshold = _best(np.stack(curves))
    case_folds = np.array(list(dict(zip(drawn.rows, folds.tolist(), strict=True)).values()))
    estimate = _estimate(np.stack(curves), has_structure, case_folds, groups[drawn.cases]) if folds.any() else None
    return FittedProbe(sources[best], float(THRESHOLDS[threshold]), estimate)


def fit_probe_to_attention(
    model: AttentionMaps, images: ImageCache, rows: np.ndarray, maps: Tensor, without_object: Sequence[int], size: Shape
) -> FittedProbe | None:
    """Fit the probe to the masks that the attention `maps` (N, 1, h, w) of single images give, unless all are empty.

    The attention errs differently in each image, whereas a linear probe can learn only what the masks have in common.
    So the probe's maps are better than the masks that it learned from. Its threshold is the one that fits them best.
    """
    masks = (resized(maps, size)[:, 0] > 0.5).numpy()
    if not (numbers := rows[: len(masks)][masks.any(axis=(1, 2))].tolist()):
        return None
    regions = [PackedRegions.at_size(Regions(size, {1: mask}), size) for mask in masks if mask.any()]
    rough = TrueMasks(numbers, numbers, regions, [1.0] * len(numbers))
    # These masks cannot validate anything, so they form one group, which is not cross-validated.
    return fit_probe(model, images, rough, without_object, np.zeros(max(numbers) + 1, int), may_use_attention=False)


def _affordable(drawn: TrueMasks, values_of_an_image: int, has_cases: bool) -> TrueMasks:
    """Return as many of the masks as fit the limits of time and memory, beginning with those of rare structures."""
    most = min(_MOST_IMAGES, max(2 * _FEWEST_SLICES, _MOST_VALUES // values_of_an_image))
    of_cases = groupby(zip(drawn.rows, drawn.present, strict=True), itemgetter(0))
    present = np.stack([np.any([shown for _, shown in pairs], axis=0) for _, pairs in of_cases])
    order = np.random.default_rng(0).permutation(len(present))
    examples = [case for has in present[order].T for case in order[has][:3]]
    cases = [*dict.fromkeys([*examples, *order])][: most // _FEWEST_SLICES if has_cases else most]
    return drawn.of_cases(np.array(drawn.cases)[cases]).thinned(max(1, most // len(cases)))


def _folds(drawn: TrueMasks, groups: np.ndarray) -> np.ndarray:
    """Return each image's fold. The groups with an object are dealt first, and all are 0 if there is only one such."""
    of_images = groups[drawn.rows]
    with_object = dict.fromkeys(of_images[drawn.present.any(axis=1)].tolist())
    count = min(len(with_object), _MOST_FOLDS if len(drawn) <= 3 * _MOST_FOLDS else _MOST_FOLDS // 2)
    order = {group: place for place, group in enumerate(with_object | dict.fromkeys(of_images.tolist()))}
    return np.array([order[group] % max(1, count) for group in of_images.tolist()])


def _best(curves: np.ndarray) -> tuple[int, int]:
    """Return the best option and threshold, by their indices in Dice scores (options, cases, K, thresholds).

    The mean curve is smoothed, since a few masks give a ragged one.
    """
    padded = np.pad(curves.mean(axis=(1, 2)), ((0, 0), (2, 2)), mode="edge")
    smooth = np.lib.stride_tricks.sliding_window_view(padded, 5, axis=1).mean(axis=2)
    option, threshold = np.unravel_index(smooth.argmax(), smooth.shape)
    return int(option), int(threshold)


def _estimate(curves: np.ndarray, has_structure: np.ndarray, folds: np.ndarray, groups: np.ndarray) -> CrossValidation:
    """Return the mean Dice of the structures that are present, with the choices for each fold made on the others."""
    dices = np.zeros(has_structure.shape)
    for fold in np.unique(folds):
        option, threshold = _best(curves[:, folds != fold])
        dices[folds == fold] = curves[option, folds == fold, :, threshold]
    scored = has_structure.any(axis=1)
    mean = share((dices * has_structure).sum(axis=1)[scored] / has_structure.sum(axis=1)[scored], groups[scored])
    return CrossValidation(
        dice=mean.value, interval=(mean.low, mean.high), masks=int(scored.sum()), folds=len(np.unique(folds))
    )


def _fit(features: Tensor, targets: Tensor) -> Tensor:
    """Fit a logistic regression from features (B, h, w, C) to targets (B, K, h, w), and return weights (C + 1, K)."""
    inputs, targets = features.flatten(0, 2), targets.permute(0, 2, 3, 1).flatten(0, 2)
    mean, shares = inputs.mean(dim=0), targets.mean(dim=0)
    weighted = torch.where(shares > 0, shares.clamp(min=_LEAST_SHARE_OF_A_STRUCTURE), 0)
    inside = targets * weighted / shares.clamp(min=1e-9)
    outside = (1 - targets) * (1 - weighted) / (1 - shares).clamp(min=1e-9)
    weights = torch.zeros(inputs.shape[1], targets.shape[1], requires_grad=True)
    biases = weighted.logit(1e-6).requires_grad_()
    optimiser = torch.optim.LBFGS([weights, biases], max_iter=_ITERATIONS, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        logits = inputs @ weights + (biases - mean @ weights)
        value = (inside * softplus(-logits) + outside * softplus(logits)).mean(dim=0).sum()
        (value := value + _DECAY * weights.square().sum()).backward()
        return value

    optimiser.step(loss)
    return torch.cat([weights, (biases - mean @ weights)[None]]).detach()


def _probabilities(features: Tensor, weights: Tensor) -> Tensor:
    return (features @ weights[:-1] + weights[-1]).sigmoid().permute(0, 3, 1, 2)


def _with_attention(maps: Tensor, attention: Tensor) -> Tensor:
    return maps * (resized(per_structure(attention), maps.shape[2:]) + _OUTSIDE_THE_ATTENTION)


def _shapes(maps: Tensor, images: Sequence[Image.Image], full_peaks: Tensor) -> Tensor:
    """Scale each map (B, K, h, w) to a peak of 1, drop its weak pieces, and move its edge to a change of colour."""
    peaks, pixels = maps.amax(dim=(2, 3)), frames_of(images, (4 * maps.shape[2], 4 * maps.shape[3]))
    shapes = torch.zeros(*maps.shape[:2], *along_colours(maps[:1, 0], pixels[:1]).shape[1:])
    for structure, start in product(range(maps.shape[1]), range(0, len(maps), BATCH)):
        rows = (
            start + (peaks[start : start + BATCH, structure] > _FAINTEST_PEAK * full_peaks[structure]).nonzero()[:, 0]
        )
        if len(rows):
            scaled = maps[rows, structure] / peaks[rows, structure, None, None]
            shapes[rows, structure] = along_colours(_without_weak_pieces(scaled), pixels[rows])
    return shapes


def _without_weak_pieces(maps: Tensor) -> Tensor:
    """Return maps (B, h, w), whose peaks are 1, with zeros in the pieces that stay far below that peak."""
    kept = maps.clone()
    for values in kept.numpy():
        pieces = ndimage.label(values > _EDGE_OF_A_PIECE)[0]
        values[(pieces > 0) & ~np.isin(pieces, pieces[values > _LEAST_PEAK_OF_A_PIECE])] = 0
    return kept


def _strengths(maps: Tensor, full_peaks: Tensor) -> Tensor:
    """Return the factor (B, K, 1, 1) that fades a map whose peak is too low for its structure to be present."""
    return (maps.amax(dim=(2, 3)) / full_peaks.clamp(min=1e-9)).clamp(max=1).square()[..., None, None]
