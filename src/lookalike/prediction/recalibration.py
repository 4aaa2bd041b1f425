"""Recalibrating a predictor to a small labelled sample from another source, without any training."""

from dataclasses import replace
from functools import singledispatch
from typing import Any

import numpy as np

from lookalike.data.labels import LabelKind
from lookalike.metrics.probes import fit_scales, held_out_probabilities, logits_of
from lookalike.metrics.ridge import blended_probe
from lookalike.prediction.familiarity import SHARE_UNFAMILIAR
from lookalike.prediction.predictor import Examples, Predictor, conformal_scores
from lookalike.prediction.regressor import Regressor, held_out_errors

# Another clinic can move a logit by several units, so the prior on each bias is much wider than it is in validation.
_BIAS_DEVIATION = 2.0


def recalibrated(predictor: Predictor, sample: Examples, kind: LabelKind) -> tuple[Predictor, np.ndarray]:
    """Return the predictor with the `sample` in place of its validation images, and with no operating point.

    Only a scale and a bias for each output are fitted, so a small sample is enough. The second result holds the
    sample's `Answer.outputs`, each from a fit without the image's group. They also set the differential or interval.
    """
    if familiarity := predictor.familiarity:
        # The sample's images are the ordinary ones from now on. The limit never falls, since a small sample's is noisy.
        limit = np.maximum(familiarity.limit, familiarity.limit_for(sample.encoded.appearances, SHARE_UNFAMILIAR))
        familiarity = replace(familiarity, limit=limit)
    predictor = replace(
        predictor,
        familiarity=familiarity,
        validation_images=len(sample.truths),
        operating_point=None,
        is_recalibrated=True,
    )
    return _rescaled(predictor, np.hstack([sample.encoded.vectors, sample.encoded.appearances]), sample, kind)


@singledispatch
def _rescaled(
    predictor: Predictor, features: np.ndarray, sample: Examples, kind: LabelKind
) -> tuple[Predictor, np.ndarray]:
    probes, held_out = [], []
    for probe, labels in zip(kind.split_probe(predictor.probe), kind.questions(sample.truths), strict=True):
        logits = logits_of(probe, features)[None]
        (scale,), bias = fit_scales(logits, labels, _BIAS_DEVIATION)
        probes.append(np.vstack([scale * probe[:-1], scale * probe[-1] + bias]))
        held_out.append(held_out_probabilities(logits, labels, sample.groups, _BIAS_DEVIATION))
    probabilities = kind.join_probabilities(held_out)
    scores: dict[str, Any] = conformal_scores(probabilities, sample, kind)
    predictor = replace(predictor, probe=kind.join_probes(probes), **scores)
    results = predictor.held_out_on(sample, kind)
    return replace(predictor, held_out=results, priors=results.probabilities.mean(axis=0)), probabilities


@_rescaled.register
def _of_values(
    predictor: Regressor, features: np.ndarray, sample: Examples, kind: LabelKind
) -> tuple[Predictor, np.ndarray]:
    true, median = sample.truths[:, 1], predictor.usual_values[1]
    probe, values = blended_probe([predictor.probe], logits_of(predictor.probe, features).T[None], true, sample.groups)
    floor = np.where((true < 0).any(), -np.inf, predictor.floor)
    values = values.clip(floor)
    predictor = replace(
        predictor,
        probe=probe,
        floor=floor,
        median_error=np.abs(true - median).mean(keepdims=True),
        **held_out_errors(values, sample),
    )
    return predictor, np.column_stack(np.broadcast_arrays(values, np.nan, np.nan, median))
