"""Giving a finished network its appearance subspace. No label and no group has a part in it."""

import math

import numpy as np
import torch

from lookalike.models.appearance import Appearance, AppearanceSettings, pooled
from lookalike.models.feature_cache import FeatureCache
from lookalike.models.network import Network
from lookalike.planning.config import EmbeddingSettings
from lookalike.planning.rules.budget import IMAGES_FOR_APPEARANCE
from lookalike.planning.rules.embedding import appearance_dim

# Earlier features know too little, and later ones are tuned too far.
_DEPTH = 0.6


@torch.no_grad()
def add_appearance(network: Network, settings: EmbeddingSettings, features: FeatureCache, rows: np.ndarray) -> None:
    """Fitted to some of `rows`. `features` are those of the network's frozen stages."""
    trainable, layers, means = network.eval().trainable, _tuned_layers(network), []
    for inputs in features.batches(np.sort(np.random.default_rng(0).permutation(rows)[:IMAGES_FOR_APPEARANCE])):
        with features.runtime.autocast():
            last, middle = network.features(inputs, layers)
            attention = trainable.head(last).attention
        means.append(pooled(middle, attention).cpu().numpy())
    dim, channels = appearance_dim(settings), means[0].shape[1]
    appearance = Appearance(
        AppearanceSettings(dim=dim, share=settings.appearance, channels=channels, tuned_layers=layers)
    )
    appearance.fit(np.concatenate(means))
    network.add_appearance(appearance)


def _tuned_layers(network: Network) -> int:
    """How many its features pass through."""
    used, frozen = network.description.backbone.stage or 0, network.description.backbone.frozen or 0
    if 2 * frozen >= used or not network.is_divisible:
        return 0
    return 1 + math.ceil(_DEPTH * used) - len(network.frozen.layers)
