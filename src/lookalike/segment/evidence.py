"""What sets images with an object apart from those of the background class, position by position."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

_TOP_SHARE, _DECAY = 0.05, 1.0
_STEPS, _FIRST_STEPS = 150, 10


def fit_evidence(with_object: Tensor, without: Tensor) -> Tensor:
    """From features (B, N, C) to the C weights and the bias of a score that is 0 for an average position.

    This is multiple-instance learning: an image is judged by its highest few positions. The strong decay keeps the
    score on what most objects share.
    """
    features = torch.cat([with_object, without])
    mean, deviation = features.mean(dim=(0, 1)), features.std(dim=(0, 1)) + 1e-6
    features = features.sub_(mean).div_(deviation)
    weights, offset = (features.new_zeros(size, requires_grad=True) for size in (features.shape[2], 1))
    optimiser = torch.optim.Adam([{"params": [weights], "lr": 3e-3}, {"params": [offset], "lr": 0.05}])
    for step in range(_STEPS):
        # At first no position is higher than another, so all count.
        top = max(1, round(features.shape[1] * (1 if step < _FIRST_STEPS else _TOP_SHARE)))
        logits = (features @ weights).topk(top).values.mean(dim=1) + offset
        loss = softplus(-logits[: len(with_object)]).mean() + softplus(logits[len(with_object) :]).mean()
        optimiser.zero_grad()
        (loss + _DECAY * weights.square().sum()).backward()
        optimiser.step()
    plain = weights.detach() / deviation
    return torch.cat([plain, -(plain @ mean)[None]])
