"""Passing many images through the trained part of a network."""

from collections.abc import Callable, Iterator

import numpy as np
import torch

from lookalike.models.rest import Output, Rest
from lookalike.training.inputs import Inputs


def outputs(rest: Rest, inputs: Inputs, rows: np.ndarray) -> Iterator[Output]:
    """The output for the evaluation views, a batch at a time."""
    rest.eval()
    for start in range(0, len(rows), inputs.batch_size):
        with torch.no_grad(), inputs.runtime.autocast():
            output = rest(inputs.evaluation(rows[start : start + inputs.batch_size]))
        yield output


def embeddings(
    rest: Rest, inputs: Inputs, rows: np.ndarray, advance: Callable[[float], None] | None = None
) -> np.ndarray:
    """Unit vectors (N, D)."""
    parts = []
    for output in outputs(rest, inputs, rows):
        parts.append(output.joined(rest.weights).cpu().numpy())
        if advance:
            advance(len(parts[-1]))
    return np.concatenate(parts)
