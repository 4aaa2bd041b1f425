"""Combining the probabilities of a case's frames into one prediction, for a model that learned single images.

A frame here is any image of a case, so also a slice or a tile. Averaging would hide a class that only some frames show,
and taking the maximum would flag every long clip. So a class is predicted only if chance does not explain its
frames. A class that even one frame shows with near certainty is still never ruled out.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy
from scipy.special import logit, ndtr, ndtri

from lookalike.data.labels import LabelKind
from lookalike.errors import some_of
from lookalike.prediction.answer import Frames, number_ranges

# The chance that noise alone makes some frames of a clip stand out, whatever the clip's length.
_FALSE_ALARM_RATE = 0.05
_WINDOW_LENGTHS = (1, 3, 9, 27)
# Frames that stand out count only if they form a run of `_SHORTEST_RUN` frames, or if those that reach
# `_CLEAR_PROBABILITY` make up `_SHARE_OF_LONE_FRAMES` of the clip.
_SHORTEST_RUN, _CLEAR_PROBABILITY, _SHARE_OF_LONE_FRAMES = 3, 0.9, 0.01
# If any frame gives a class this probability, the class stays in the differential and the frame is named, however long
# the clip is.
_NEAR_CERTAINTY = 0.99
# A class counts as shown without further tests if its margin over 50% (2p - 1, or 0 where that is negative) has this
# mean over all frames. A tenth of the frames at 90% is just enough.
_WIDESPREAD_MARGIN = 0.08
# If at least this share of a case's frames is unfamiliar, no class is ruled out.
_SHARE_UNREAD = 0.1
_LEAST_PROBABILITY, _LEAST_DEVIATION = 1e-12, 0.1


@dataclass(frozen=True)
class CasePrediction:
    """The prediction for one case of many frames, over C classes."""

    probabilities: np.ndarray
    """The class probabilities (C,), averaged over the frames that decide the prediction."""
    named: np.ndarray
    """A boolean array (C,) that says which classes are part of the predicted label."""
    possible: np.ndarray
    """A boolean array (C,) that says which classes cannot be ruled out."""
    shown_in: dict[int, np.ndarray]
    """For each class that the case shows, by class number, the rows of the frames that show it."""
    unfamiliar: bool


def predict_case(
    probabilities: np.ndarray,
    unfamiliar: np.ndarray,
    uninformed: np.ndarray,
    thresholds: np.ndarray,
    classes: list[str],
    kind: LabelKind,
) -> CasePrediction:
    """Combine the predictions for a case's frames into the prediction for the case.

    `probabilities` (N, C) are the frames' probabilities in order, and `unfamiliar` (N,) says which frames are unlike
    the training images. An unfamiliar frame can keep a class in the differential, but is never named as showing a
    class. In the case's probabilities it counts with the default probabilities `uninformed` (C,).
    """
    suspected = kind.frames_by_class(probabilities, frames_showing)
    shown_in = {number: rows[~unfamiliar[rows]] for number, rows in suspected.items() if not unfamiliar[rows].all()}
    means = {number: probabilities[rows].mean(axis=0) for number, rows in shown_in.items()}
    is_unfamiliar = bool(unfamiliar.mean() > 0.5)
    overall = np.where(unfamiliar[:, None], uninformed, probabilities).mean(axis=0)

    case, deciding = (uninformed, []) if is_unfamiliar else kind.join_frames(overall, means, classes)
    named = np.isin(np.arange(len(classes)), deciding) if deciding else kind.said(case[None])[0]

    # Each set of frames gives a differential, and the case's differential is the union of them all.
    of_frames = [probabilities[rows].mean(axis=0) for rows in suspected.values()]
    possible = np.logical_or.reduce(kind.differential(np.array([case, overall, *of_frames]), thresholds))
    possible[list(suspected)] = True
    for number in np.flatnonzero(probabilities.max(axis=0) >= _NEAR_CERTAINTY).tolist():
        possible[number] = True
        if len(clear := np.flatnonzero((probabilities[:, number] >= _CLEAR_PROBABILITY) & ~unfamiliar)):
            shown_in[number] = np.union1d(shown_in.get(number, clear), clear)
    possible = kind.without_gaps(possible[None])[0] | (unfamiliar.mean() >= _SHARE_UNREAD)
    return CasePrediction(case, named, possible, shown_in, is_unfamiliar)


def frames_against_vote(frames: Frames, vote: str, predicted: Sequence[str]) -> str:
    """Return a note that names the frames which show a class other than the neighbours' `vote`, or "" if none do.

    The note is needed because a search compares the mean of a case's frames, in which a short finding is lost.
    If the vote is among the `predicted` classes, only the other predicted classes count against it.
    """
    others = [
        f"{name} in {len(numbers):,} of its {frames.count:,} frames ({some_of(number_ranges(numbers, first=1), 5)})"
        for name, numbers in frames.shown_in.items()
        if name != vote and (name in predicted or vote not in predicted)
    ]
    if not others:
        return ""
    return (
        f"The model sees {' and '.join(others)}, counted from 1. The neighbours are matched to the whole case and may "
        "not reflect these frames, so their vote is left out. Use `predict`, which has --per-image."
    )


def frames_showing(probabilities: np.ndarray) -> np.ndarray:
    """Return the rows of the frames that show a class, given each frame's probability (N,) for that class.

    The result is empty if the frames in which the class is likely could be explained by noise.
    """
    likely = probabilities > 0.5
    if not likely.any() or np.mean((2 * probabilities - 1) * likely) >= _WIDESPREAD_MARGIN:
        return np.flatnonzero(likely)
    logits = logit(probabilities.astype(float).clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY))
    marked = likely & (_standing_out(logits) | _in_strong_runs(logits))
    has_run = (np.convolve(marked, np.ones(_SHORTEST_RUN, int)) == _SHORTEST_RUN).any()
    has_enough = np.mean(marked & (probabilities >= _CLEAR_PROBABILITY)) >= _SHARE_OF_LONE_FRAMES
    return np.flatnonzero(marked & (has_run or has_enough))


def _standing_out(logits: np.ndarray) -> np.ndarray:
    """Return whether each frame (N,) lies in a window whose mean logit is too high to be this clip's noise.

    This is a scan statistic. The noise is taken to be a Gaussian AR(1) process. Its deviation comes from the frames
    below the median, and its correlation from the median step between frames, so that a finding inflates neither.
    Bonferroni's bound over all windows holds however much they overlap.
    """
    count, centre = len(logits), np.median(logits)
    deviation = max(centre - np.quantile(logits, ndtr(-1)), _LEAST_DEVIATION)
    step = np.median(np.abs(np.diff(logits))) / ndtri(0.75) if count > 1 else 0
    correlation = max(0, 1 - (step / deviation) ** 2 / 2)
    lengths = [length for length in _WINDOW_LENGTHS if length == 1 or 4 * length <= count]
    bound = -ndtri(_FALSE_ALARM_RATE / (count * len(lengths)))
    marked = np.zeros(count, bool)
    for length in lengths:
        window, places = np.ones(length), np.arange(length)
        deviation_of_mean = deviation * np.sqrt(np.mean(correlation ** np.abs(places[:, None] - places)))
        is_high = np.convolve(logits - centre, window, "valid") / length > bound * deviation_of_mean
        marked |= np.convolve(is_high, window) > 0
    return marked


def _in_strong_runs(logits: np.ndarray) -> np.ndarray:
    """Return whether each frame (N,) lies in a run of confident frames, if those runs are strong enough for the clip.

    The runs' odds must sum to at least N, because the odds that one of N frames shows a class are the mean of the
    frames' odds, however they are correlated. A run counts with the odds of its weakest frame, so that a single noisy
    frame counts for nothing.
    """
    sustained = scipy.ndimage.grey_opening(logits, _SHORTEST_RUN, mode="constant", cval=-np.inf)
    is_clear = sustained >= logit(_CLEAR_PROBABILITY)
    return is_clear & (np.exp(sustained[is_clear]).sum() >= len(logits))
