"""Splitting a network's raw embedding into the vectors that its positions add."""

import torch
from torch import Tensor

from lookalike.models.class_token import patches_in_class_token
from lookalike.models.devices import without_tf32
from lookalike.models.feature_map import FeatureMap
from lookalike.models.network import Network
from lookalike.models.trainable_stages import PATCH_SCALE_BESIDE_CLASS_TOKEN


def position_vectors(network: Network, inputs: Tensor, features: FeatureMap, middle: Tensor) -> tuple[Tensor, Tensor]:
    """Return each position's vector (B, h, w, D) and the unplaced rest (B, D), which sum to the raw embedding.

    `inputs` are the frozen features, and `features` and `middle` are what `Network.features` makes of them.
    """
    trainable = network.trainable
    parts = trainable.head.spread(features)
    unplaced = torch.zeros_like(parts[:, 0])
    if trainable.class_projection is not None:
        traced = patches_in_class_token(trainable.branches[0], inputs, parts.shape[1])
        placed = torch.zeros_like(parts) if traced is None else trainable.class_projection(traced)
        parts = PATCH_SCALE_BESIDE_CLASS_TOKEN * parts + placed
        unplaced = trainable.class_projection(features.class_token) - placed.sum(dim=1)
    if trainable.emphasis is not None:
        shares = torch.cat([unplaced[:, None], parts], dim=1).float()
        shares = trainable.emphasis(shares, shares.sum(dim=1))
        unplaced, parts = shares[:, 0], shares[:, 1:]
    if network.appearance is not None:
        looks = network.appearance.spread(middle, trainable.head(features).attention)
        parts, unplaced = torch.cat([parts, looks], dim=2), torch.cat([unplaced, torch.zeros_like(looks[:, 0])], dim=1)
    return parts.unflatten(1, features.shape), unplaced


@torch.no_grad()
@without_tf32()
def own_shares(network: Network, inputs: Tensor) -> Tensor:
    """(B, K, h, w): each position's share in each normalised subspace of its image, from the frozen features."""
    (parts, unplaced), sizes = position_vectors(network, inputs, *network.features(inputs)), network.subspaces.sizes
    raws = (parts.sum(dim=(1, 2)) + unplaced).split(sizes, dim=1)
    pairs = zip(parts.split(sizes, dim=3), raws, strict=True)
    return torch.stack(
        [torch.einsum("bhwd,bd->bhw", own, raw / raw.square().sum(1, keepdim=True)) for own, raw in pairs], dim=1
    )
