"""The gate over a case's images. With it held fixed, a case is a sum over its images, as each is over its positions."""

import torch
from torch import Tensor, nn

_WIDTH = 64


class ImageGate(nn.Module):
    """Ilse et al.'s attention for multiple-instance learning (2018), eq. 8. It starts as the plain mean."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.hidden, self.score = nn.Linear(channels, _WIDTH), nn.Linear(_WIDTH, 1, bias=False)
        nn.init.zeros_(self.score.weight)

    def forward(self, features: Tensor) -> Tensor:
        """From the pooled features (B, M, C) of each case's M images to weights (B, M) that sum to 1."""
        return self.scores(features).softmax(dim=1)

    def scores(self, features: Tensor) -> Tensor:
        """From pooled features (..., C) to each image's score (...), which does not depend on the other images."""
        with torch.autocast(features.device.type, enabled=False):
            hidden = self.hidden(nn.functional.layer_norm(features.float(), features.shape[-1:])).tanh()
            return self.score(hidden)[..., 0]
