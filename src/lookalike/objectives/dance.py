"""DiVA's sample-specific task: tell another view of an image from a queue of other images."""

import copy

import torch
from torch import Tensor, nn

from lookalike.models.trainable_stages import TrainableStages
from lookalike.objectives.sphere import distances, log_inverse_density

_FARTHEST = 1.4


def contrastive_estimation(
    anchors: Tensor, keys: Tensor, queue: Tensor, temperature: float, weighted: bool, capped: bool = True
) -> Tensor:
    """DiVA eq. 6 if `weighted`, else eq. 5, both with the positive in the denominator. (B, D), (B, D) and (Q, D).

    `capped` weights have a mean of 1 before they are cut at λ = 1. A higher λ would make spreading out cost more than
    staying collapsed. Otherwise they sum to 1, as in the released code, and collapse costs no more than perfection.
    """
    negatives = anchors @ queue.T
    if weighted:
        distance = distances(anchors.detach(), queue)
        near = distance <= _FARTHEST
        # Normalised over the queue. The fill is finite, so that a row with no near entry gives zeros, not NaN.
        log_weights = log_inverse_density(distance, anchors.shape[1]).masked_fill(~near, -1e30)
        weights = log_weights.softmax(dim=1) * near
        negatives = negatives * ((len(queue) * weights).clamp(max=1) if capped else weights)
    logits = torch.cat([(anchors * keys).sum(dim=1, keepdim=True), negatives], dim=1) / temperature
    return -logits.log_softmax(dim=1)[:, 0].mean()


class Memory(nn.Module):
    """A running average of the network, and a queue of its latest embeddings."""

    def __init__(self, trainable: TrainableStages, dim: int, length: int, momentum: float) -> None:
        super().__init__()
        self.network = copy.deepcopy(trainable).requires_grad_(False).eval()
        self._momentum = momentum
        self.queue: Tensor
        self.register_buffer("queue", torch.zeros(length, dim))

    def train(self, mode: bool = True) -> "Memory":
        return super().train(False)

    def push(self, keys: Tensor) -> None:
        self.queue = torch.cat([self.queue, keys])[-len(self.queue) :]

    @torch.no_grad()
    def follow(self, trainable: TrainableStages) -> None:
        for own, trained in zip(self.network.parameters(), trainable.parameters(), strict=True):
            own.lerp_(trained, 1 - self._momentum)
        # BatchNorm's statistics are copied: where they train, stale ones would not fit the averaged weights.
        for buffer, current in zip(self.network.buffers(), trainable.buffers(), strict=True):
            buffer.copy_(current)
