"""The frozen first part of a network, whose output can be cached."""

import hashlib

import torch
from torch import Tensor, nn

from lookalike.inference.description import Architecture


class FrozenStages(nn.Module):
    def __init__(self, architecture: Architecture, layers: list[nn.Module]) -> None:
        super().__init__()
        self.architecture = architecture
        self.layers = nn.Sequential(*layers).requires_grad_(False).eval()
        self.mean: Tensor
        self.std: Tensor
        self.register_buffer("mean", 255 * torch.tensor(architecture.mean), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(architecture.std), persistent=False)

    @property
    def is_empty(self) -> bool:
        return len(self.layers) == 0

    def forward(self, pixels: Tensor) -> Tensor:
        """From uint8 (B, H, W, 3), which is channels-last already."""
        return self.layers(((pixels - self.mean) / self.std).permute(0, 3, 1, 2))

    def train(self, mode: bool = True) -> "FrozenStages":
        return super().train(False)

    def fingerprint(self) -> str:
        """Equal for two sets of frozen stages that compute the same."""
        return fingerprint(
            self.layers, self.architecture.model_dump_json(exclude={"name", "licence"}), len(self.layers)
        )


def fingerprint(module: nn.Module, *facts: object) -> str:
    digest = hashlib.sha256(repr(facts).encode())
    for tensor in module.state_dict().values():
        digest.update(tensor.detach().cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()
