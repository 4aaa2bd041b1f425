"""Where an image speaks for each finding. The predictor is linear in the embedding, so the shares are exact."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from PIL import Image

from lookalike.data.labels.text import folded
from lookalike.errors import LookalikeError, Message, some_of
from lookalike.explain.attribution import raw_attributions
from lookalike.gallery.answer import Answer
from lookalike.inference.encoded import Encoded
from lookalike.inference.encoder import Encoder

# The level sets only the differential, so any level serves a caller that does not use the differential.
ANY_LEVEL = 0.9


class Answering(Protocol):
    def answer(self, encoded: Encoded, level: float) -> Answer: ...

    def directions(self) -> np.ndarray: ...


def direction_of(finding: str, encoder: Encoder, predictor: Answering) -> np.ndarray:
    """(D,)."""
    model = encoder.description
    if not model.label_kind.classes_with_evidence(model.classes):
        raise LookalikeError(Message("This model learned no findings. To allow only one class, filter by label=NAME."))
    if folded(finding) not in (known := list(map(folded, model.classes))):
        raise LookalikeError(Message(f"The model knows no such finding. Choose from: {some_of(model.classes, 30)}."))
    return predictor.directions()[:, known.index(folded(finding))]


def evidence_in(
    pair: Sequence[Image.Image], encoder: Encoder, predictor: Answering | None
) -> dict[str, dict[str, Any]]:
    """As `Explanation.findings`, for two reduced images."""
    model = encoder.description
    if not (predictor and model.label_kind.classes_with_evidence(model.classes)):
        return {}
    outputs, directions, weights = encoder.run(pair, positions=True), predictor.directions(), encoder.subspaces.weights
    answer = predictor.answer(encoder.encode_outputs(outputs), ANY_LEVEL)
    maps = [one.weighted(weights).positions @ directions for one in raw_attributions(encoder, pair, outputs)]
    return {
        model.classes[number]: {
            f"probability_{side}": None if odd else float(own[number])
            for side, own, odd in zip("ab", answer.probabilities, answer.unfamiliar, strict=True)
        }
        | {f"map_{side}": own[:, :, number] for side, own in zip("ab", maps, strict=True)}
        for number in np.argsort(-answer.probabilities.sum(axis=0), kind="stable")
    }
