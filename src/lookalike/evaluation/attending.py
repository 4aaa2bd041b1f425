"""The images on which each subspace concentrates most."""

from dataclasses import dataclass

import numpy as np
import torch

from lookalike.data.cache.images import ImageCache
from lookalike.models.encoder import TorchEncoder
from lookalike.models.heads import Head
from lookalike.models.positions import own_shares
from lookalike.storage.cache import Cache

STRONGEST = 12
_MOST_CANDIDATES = 600


@dataclass(frozen=True)
class Attended:
    row: int
    map: np.ndarray


def strongest_images(encoder: TorchEncoder, images: ImageCache, rows: np.ndarray, cache: Cache) -> list[list[Attended]]:
    """For each subspace, ranked by the map's peak. Empty if the head can give no map."""
    network = encoder.network
    if type(network.trainable.head).spread is Head.spread:
        return []
    features = encoder.cached_features(images, rows, cache)
    rows = np.sort(np.random.default_rng(0).permutation(rows)[:_MOST_CANDIDATES])
    maps = torch.cat([own_shares(network, batch) for batch in features.batches(rows)]).cpu().numpy()
    order = np.argsort(-maps.max(axis=(2, 3)), axis=0, kind="stable")[:STRONGEST]
    return [[Attended(int(rows[i]), maps[i, subspace]) for i in best] for subspace, best in enumerate(order.T)]
