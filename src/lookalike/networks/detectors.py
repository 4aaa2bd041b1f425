"""Detectors, which are linear scores that are high at the positions where a class shows.

They are fitted to the labels of whole images, by multiple-instance learning on frozen features.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

_TOP_SHARE, _DECAY = 0.05, 0.2
_STEPS, _FIRST_STEPS = 150, 30


def top_count(positions: int) -> int:
    """Return by how many of its highest-scoring positions an image is judged."""
    return max(1, round(positions * _TOP_SHARE))


@torch.enable_grad()
def fit_detectors(features: Tensor, attention: Tensor, present: Tensor, images: int = 1) -> tuple[Tensor, Tensor]:
    """Fit a score for each of K classes that is high at positions which tell the class from the other images.

    It takes features (B, N, C), attention (B, N), and whether each class is `present` (B, K). It returns weights
    (C + 1, K), whose last row is a bias with which an average position scores 0, and offsets (K,) that turn the scores
    into logits. An image is judged by its few highest-scoring positions, and weight decay keeps a score on what most
    images of the class share. The features are standardised in place. If each row holds the positions of several
    `images`, the class need only show in one of them.
    """
    mean, deviation = features.mean(dim=(0, 1)), features.std(dim=(0, 1)) + 1e-6
    features, top = features.sub_(mean).div_(deviation), top_count(features.shape[1] // images)
    weights = features.new_zeros(features.shape[2], present.shape[1], requires_grad=True)
    offsets = features.new_zeros(present.shape[1], requires_grad=True)
    optimiser = torch.optim.Adam([{"params": [weights], "lr": 3e-3}, {"params": [offsets], "lr": 0.05}])
    # The images with and without a class weigh the same in all.
    shares = 1 / torch.where(present, present.sum(dim=0), (~present).sum(dim=0))
    rows = torch.arange(len(features), device=features.device)[:, None, None]
    for step in range(_STEPS):
        # In the first steps, the attention picks the positions that represent an image. Otherwise a score may settle on
        # the empty background, where a transformer keeps what it knows of the whole image.
        ranking = attention[:, :, None] if step < _FIRST_STEPS else features @ weights.detach()
        picked = features[rows, ranking.topk(top, dim=1).indices].mean(dim=1)
        logits = (picked * weights.T).sum(dim=2) + offsets
        loss = binary_cross_entropy_with_logits(logits, present.float(), shares, reduction="sum")
        optimiser.zero_grad()
        (loss + _DECAY * weights.square().sum()).backward()
        optimiser.step()
    plain = weights.detach() / deviation[:, None]
    return torch.cat([plain, -(mean @ plain)[None]]), offsets.detach()


class Detectors(nn.Module):
    """Gives each position the probability that it shows any class. Before `fit`, that is one half everywhere."""

    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        self.weights: Tensor
        self.biases: Tensor
        self.register_buffer("weights", torch.zeros(channels, classes))
        self.register_buffer("biases", torch.zeros(classes))

    def forward(self, features: Tensor) -> Tensor:
        """Return the probability (B, N) of the likeliest class at each position, from the features (B, N, C)."""
        return (features @ self.weights + self.biases).amax(dim=2).sigmoid()

    def fit(self, features: Tensor, attention: Tensor, labels: Tensor) -> None:
        """Fit the detectors to images with these class numbers (B,). The other arguments are as in `fit_detectors`."""
        present = labels[:, None] == torch.arange(len(self.biases), device=labels.device)
        weights, offsets = fit_detectors(features, attention, present)
        self.weights, self.biases = weights[:-1].clone(), weights[-1] + offsets
