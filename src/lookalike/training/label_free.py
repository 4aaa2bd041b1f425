"""Fitting the parts of a finished network that need no label and no group: the whitening of its subspaces."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from lookalike.models.appearance import Appearance, AppearanceSettings, pooled
from lookalike.models.building import project_content
from lookalike.models.devices import Runtime
from lookalike.models.network import Network
from lookalike.models.whitening import whitening_of
from lookalike.planning.config import Config
from lookalike.planning.rules.embedding import appearance_dim

# Earlier features know too little, and later ones are tuned too far.
_DEPTH = 0.6
# A covariance of fewer images says nothing.
_FEWEST_IMAGES = 8


@torch.no_grad()
def fit_whitening(network: Network, config: Config, frozen_features: Iterable[Tensor], runtime: Runtime) -> None:
    """Add the appearance subspace, if the config has one. Without training, the other subspace is whitened too."""
    layers, means, contents = _tuned_layers(network.eval()), [], []
    for inputs in frozen_features:
        with runtime.autocast():
            last, middle = network.features(inputs, layers)
            attention = network.trainable.head(last).attention
        means.append(pooled(middle, attention).cpu().numpy())
        contents.append((last.positions.mean(dim=1) if last.whole is None else last.whole).float().cpu().numpy())
    content, looks = np.concatenate(contents), np.concatenate(means)
    if not config.trains:
        # Not centred, since an offset belongs to no position, and would blur the maps.
        is_enough = len(np.unique(content, axis=0)) >= _FEWEST_IMAGES
        matrix = whitening_of(content, centred=False) if is_enough else np.eye(content.shape[1], dtype=np.float32)
        project_content(network, torch.from_numpy(matrix))
        if not is_enough:
            return
    if share := config.embedding.appearance:
        dim = appearance_dim(config.embedding)
        appearance = Appearance(AppearanceSettings(dim=dim, share=share, channels=looks.shape[1], tuned_layers=layers))
        appearance.fit(looks)
        network.add_appearance(appearance)


def _tuned_layers(network: Network) -> int:
    """How many its features pass through."""
    used, frozen = network.description.backbone.stage or 0, network.description.backbone.frozen or 0
    if 2 * frozen >= used or not network.is_divisible:
        return 0
    return 1 + math.ceil(_DEPTH * used) - len(network.frozen.layers)
