"""Recalibrating a predictor to a small labelled sample from another source, without any training."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lookalike.data.labels import LabelKind
from lookalike.metrics.probes import fit_scales, held_out_probabilities, logits_of
from lookalike.prediction.predictor import SHARE_UNFAMILIAR, Examples, Predictor, conformal_scores

# Another clinic can move a logit by several units, so the prior on each bias is much wider than it is in validation.
_BIAS_DEVIATION = 2.0


def recalibrated(predictor: Predictor, sample: Examples, classes: Sequence[str], kind: LabelKind) -> Predictor:
    """Return the predictor with the `sample` in place of its validation images.

    Only a temperature and a bias for each class are fitted, so a small sample is enough. The differential and any
    operating point get new thresholds, from probabilities that were each fitted without the image's group.
    """
    features, probes, held_out = np.hstack([sample.encoded.vectors, sample.encoded.appearances]), [], []
    for probe, labels in zip(kind.split_probe(predictor.probe), kind.questions(sample.truths), strict=True):
        logits = logits_of(probe, features)[None]
        (scale,), bias = fit_scales(logits, labels, _BIAS_DEVIATION)
        probes.append(np.vstack([scale * probe[:-1], scale * probe[-1] + bias]))
        held_out.append(held_out_probabilities(logits, labels, sample.groups, _BIAS_DEVIATION))
    probabilities = kind.join_probabilities(held_out)
    if familiarity := predictor.familiarity:
        # The sample's images are the ordinary ones from now on. The limit never falls, since a small sample's is noisy.
        limit = np.maximum(familiarity.limit, familiarity.limit_for(sample.encoded.appearances, SHARE_UNFAMILIAR))
        familiarity = replace(familiarity, limit=limit)
    scores: dict[str, Any] = conformal_scores(probabilities, sample, kind)
    predictor = replace(
        predictor,
        probe=kind.join_probes(probes),
        familiarity=familiarity,
        validation_images=len(sample.truths),
        priors=probabilities.mean(axis=0),
        is_recalibrated=True,
        **scores,
    )
    results, point = predictor.held_out_on(sample, kind, probabilities), predictor.operating_point
    point = point and point.chosen_on(results, point.positive, classes, kind)
    return replace(predictor, held_out=results, operating_point=point)
