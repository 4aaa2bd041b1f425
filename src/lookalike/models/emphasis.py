"""Stretching an embedding along the directions of its likely classes."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize


class Emphasis(nn.Module):
    """Cases of one likely class move together, and keep their order within it.

    The class probabilities act as gates. With those held fixed the map is linear, so explanations stay exact.
    """

    def __init__(self, classes: int, dim: int) -> None:
        super().__init__()
        self.directions: Tensor
        self.strength: Tensor
        self.sharpness: Tensor
        self.register_buffer("directions", torch.zeros(classes, dim))
        self.register_buffer("strength", torch.tensor(0.0))
        self.register_buffer("sharpness", torch.tensor(1.0))

    def forward(self, parts: Tensor, raw: Tensor) -> Tensor:
        """`parts` (B, N, D) are any shares of the embeddings `raw` (B, D), which set the gates."""
        with torch.autocast(raw.device.type, enabled=False):
            gates = self.strength * (self.sharpness * normalize(raw) @ self.directions.T).softmax(dim=1)
            return parts + (gates[:, None] * (parts @ self.directions.T)) @ self.directions
