"""What an exported file computes, and what its metadata say."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lookalike.data.views import Views
from lookalike.models.network import Network
from lookalike.segment.segmenter import Segmenter


@dataclass(frozen=True)
class Graph:
    module: nn.Module
    """From uint8 (B, H, W, 3) to a tuple of `outputs`."""
    views: Views
    outputs: list[str]
    facts: dict[str, Any]


def graph_of_network(network: Network) -> Graph:
    own = network.subspaces
    subspaces = {"sizes": own.sizes, "weights": own.weights, "names": own.names}
    facts = {"subspaces": subspaces, "classes": network.description.classes}
    return Graph(_Embedding(network), network.views, ["embedding", "attention"], facts)


def graph_of_segmenter(segmenter: Segmenter) -> Graph:
    return Graph(_Probability(segmenter), segmenter.views, ["probability"], {"threshold": segmenter.threshold})


class _Embedding(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        features, middle = self.network.features(self.network.frozen(pixels))
        output = self.network.pool(features, middle)
        # A head without attention weighs all positions alike.
        attention = torch.ones_like(features.grid[:, :1]) if output.attention is None else output.attention
        return output.joined(self.network.subspaces.weights), attention


class _Probability(nn.Module):
    def __init__(self, segmenter: Segmenter) -> None:
        super().__init__()
        self.unet, self._segmenter = segmenter.unet, segmenter

    def forward(self, pixels: Tensor) -> tuple[Tensor]:
        return (self._segmenter.over_flips(pixels),)
