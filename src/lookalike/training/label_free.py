"""Fitting the parts of a finished network that need no label and no group: the whitening of its subspaces."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from lookalike.inference.description import AppearanceSettings
from lookalike.inference.whitening import whitening_against
from lookalike.models.appearance import Appearance, pooled
from lookalike.models.building import project_content
from lookalike.models.devices import Runtime
from lookalike.models.network import Network
from lookalike.planning.config import Config
from lookalike.planning.rules.embedding import appearance_dim

# Earlier features know too little, and later ones are tuned too far.
_DEPTH = 0.6
# A covariance of fewer says nothing.
_FEWEST_IMAGES, _FEWEST_PAIRS = 8, 100
# Mean similarities of the untrained backbone: it tells such images apart as it is, or it finds them all alike.
_TOLD_APART, _ALL_ALIKE = 0.1, 0.5
_STRONGEST_ON_CONTENT, _LEAST_OF_THE_SHARE = 0.75, 0.1

Batches = Iterable[tuple[Tensor, Tensor | None]]
"""Frozen features of some images, and perhaps those of an augmented view of each."""


@torch.no_grad()
def fit_whitening(network: Network, config: Config, batches: Batches, runtime: Runtime) -> None:
    """Add the appearance subspace, if the config has one. Without training, the other subspace is whitened too."""
    layers = _tuned_layers(network.eval())

    def content_and_looks(inputs: Tensor) -> list[np.ndarray]:
        with runtime.autocast():
            last, middle = network.features(inputs, layers)
            attention = network.trainable.head(last).attention
        content = last.positions.mean(dim=1) if last.class_token is None else last.class_token
        return [part.float().cpu().numpy() for part in (content, pooled(middle, attention))]

    plain, differences = [], []
    for inputs, view in batches:
        plain.append(own := content_and_looks(inputs))
        if view is not None:
            differences.append(list(map(np.subtract, own, content_and_looks(view))))
    content, looks = map(np.concatenate, zip(*plain, strict=True))
    noises: list[np.ndarray | None] = [None, None]
    if sum(len(part) for part, _ in differences) >= _FEWEST_PAIRS:
        noises = list(map(np.concatenate, zip(*differences, strict=True)))

    share = config.embedding.appearance
    if not config.trains:
        if len(np.unique(content, axis=0)) < _FEWEST_IMAGES:
            project_content(network, torch.eye(content.shape[1]))
            return
        share *= max(_whiten_content(network, content, noises[0]), _LEAST_OF_THE_SHARE)
    if share:
        dim = appearance_dim(config.embedding)
        appearance = Appearance(AppearanceSettings(dim=dim, share=share, channels=looks.shape[1], tuned_layers=layers))
        appearance.fit(looks, noises[1])
        network.add_appearance(appearance)


def _whiten_content(network: Network, content: np.ndarray, noise: np.ndarray | None) -> float:
    """Only as far as the backbone finds these images alike, from 0 to 1, which it returns."""
    mean_similarity = normalize(torch.from_numpy(content)).mean(dim=0).square().sum().item()
    need = float(np.interp(mean_similarity, (_TOLD_APART, _ALL_ALIKE), (0, 1)))
    matrix = torch.from_numpy(whitening_against(content, noise, _STRONGEST_ON_CONTENT * need))
    # The mean is projected out and not subtracted, since an offset would belong to no position.
    mean = normalize(torch.from_numpy(content.mean(axis=0)) @ matrix, dim=0)
    project_content(network, matrix - need * torch.outer(matrix @ mean, mean))
    return need


def _tuned_layers(network: Network) -> int:
    """How many its features pass through."""
    used, frozen = network.description.backbone.stage or 0, network.description.backbone.frozen or 0
    if 2 * frozen >= used or not network.is_divisible:
        return 0
    return 1 + math.ceil(_DEPTH * used) - len(network.frozen.layers)
