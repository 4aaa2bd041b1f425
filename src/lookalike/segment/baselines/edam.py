"""The embedded discriminative attention mechanism (Wu et al., 2021)."""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, normalize, one_hot

from lookalike.errors import LookalikeError
from lookalike.segment.baselines.classifiers import Baseline

_WIDTH, _MOST_CLASSES = 128, 50


class Edam(Baseline):
    def __init__(self, trunk: nn.Module, channels: int, classes: int) -> None:
        super().__init__(trunk, channels, classes)
        if classes > _MOST_CLASSES:
            raise LookalikeError(f"EDAM has a transformer for each class, and takes up to {_MOST_CLASSES} classes.")
        # The spare mask has no classifier, and so takes up the background.
        self.masks = nn.Conv2d(channels, classes + 1, 3, padding=1, bias=False)
        self.reduce = nn.Conv2d(channels, _WIDTH, 1, bias=False)
        self.which_image = nn.Parameter(torch.empty(2, 1, _WIDTH).normal_(std=0.02))
        self.dropout = nn.Dropout(0.1)
        self.transformers = nn.ModuleList(
            nn.TransformerEncoderLayer(_WIDTH, 2, 512, 0.1, "gelu", batch_first=True, norm_first=True)
            for _ in range(classes)
        )
        self.classifiers = nn.Parameter(torch.empty(classes, _WIDTH))
        for weight in (self.masks.weight, self.reduce.weight, self.classifiers):
            nn.init.xavier_uniform_(weight)

    def class_masks(self, features: Tensor) -> Tensor:
        """(B, classes + 1, h, w), whose squares sum to 1 at each position."""
        return normalize(self.masks(features).float(), dim=1).abs()

    def logits(self, features: Tensor) -> Tensor:
        """(B, classes). Images 2i and 2i + 1 are a pair that shares a class, and attend to each other."""
        masks, reduced = self.class_masks(features).flatten(2), self.reduce(features).flatten(2).transpose(1, 2)
        positions, logits = reduced.shape[1], []
        code = _position_code(2 * positions, features.device) + self.which_image.expand(2, positions, -1).flatten(0, 1)
        for index, transformer in enumerate(self.transformers):
            tokens = (masks[:, index, :, None] * reduced).reshape(-1, 2 * positions, _WIDTH)
            attended = transformer(self.dropout(tokens + code))
            logits.append(attended.reshape(reduced.shape).mean(dim=1) @ self.classifiers[index])
        return torch.stack(logits, dim=1)

    def loss(self, features: Tensor, labels: Tensor) -> Tensor:
        logits = self.logits(features).float()
        return binary_cross_entropy_with_logits(logits, one_hot(labels, logits.shape[1]).float())

    def maps(self, features: Tensor, labels: Tensor) -> Tensor:
        return self.class_masks(features)[torch.arange(len(labels)), labels]

    def predict(self, features: Tensor) -> Tensor:
        """Each image is paired with itself."""
        return self.logits(features.repeat_interleave(2, dim=0))[::2].argmax(dim=1)


def _position_code(count: int, device: torch.device) -> Tensor:
    angles = torch.arange(count, device=device)[:, None] * 1e4 ** (-torch.arange(0, _WIDTH, 2, device=device) / _WIDTH)
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)
