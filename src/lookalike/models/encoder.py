"""Passing many images through the trained part of a network."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lookalike.models.feature_cache import FeatureCache
from lookalike.models.network import Network
from lookalike.models.trainable_stages import Output, TrainableStages


@dataclass(frozen=True)
class Encoded:
    vectors: np.ndarray
    """(N, D), of unit length."""
    appearances: np.ndarray
    """(N, C): the mean frozen feature. Training discards what does not tell the classes apart, and this keeps it."""

    def __getitem__(self, rows: slice) -> "Encoded":
        return Encoded(self.vectors[rows], self.appearances[rows])

    @classmethod
    def joining(cls, parts: Iterable["Encoded"]) -> "Encoded":
        parts = list(parts)
        return cls(
            np.concatenate([part.vectors for part in parts]), np.concatenate([part.appearances for part in parts])
        )


def outputs(trainable: TrainableStages, inputs: FeatureCache, rows: np.ndarray) -> Iterator[Output]:
    """The output for the evaluation views, a batch at a time."""
    trainable.eval()
    for batch in inputs.batches(rows):
        with torch.no_grad(), inputs.runtime.autocast():
            output = trainable(batch)
        yield output


@torch.no_grad()
def encode(network: Network, frozen_features: Tensor) -> Encoded:
    output = network.trainable(frozen_features)
    if network.frozen.is_empty:
        appearances = output.feature
    else:
        appearances = frozen_features.float().mean(dim=(2, 3) if frozen_features.ndim == 4 else 1)
    return Encoded(output.joined(network.trainable.weights).cpu().numpy(), appearances.cpu().numpy())
