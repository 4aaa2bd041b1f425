"""What sets images with an object apart from those of the background class, position by position."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

_TOP_SHARE, _DECAY = 0.05, 0.2
_STEPS, _FIRST_STEPS = 150, 30


def fit_evidence(features: Tensor, attention: Tensor, has_object: Tensor) -> Tensor:
    """From features (B, N, C) to the C weights and the bias of a score that is 0 for an average position.

    This is multiple-instance learning: an image is judged by its highest few positions. The decay keeps the score on
    what most objects share. The features are standardised in place.
    """
    mean, deviation = features.mean(dim=(0, 1)), features.std(dim=(0, 1)) + 1e-6
    features, top = features.sub_(mean).div_(deviation), max(1, round(features.shape[1] * _TOP_SHARE))
    weights, offset = (features.new_zeros(size, requires_grad=True) for size in (features.shape[2], 1))
    optimiser = torch.optim.Adam([{"params": [weights], "lr": 3e-3}, {"params": [offset], "lr": 0.05}])
    for step in range(_STEPS):
        # At first the attention (B, N) picks them. Left to itself, the score may settle on the object's surroundings.
        scores = features @ weights
        logits = scores.gather(1, (attention if step < _FIRST_STEPS else scores).topk(top).indices).mean(dim=1) + offset
        loss = softplus(-logits[has_object]).mean() + softplus(logits[~has_object]).mean()
        optimiser.zero_grad()
        (loss + _DECAY * weights.square().sum()).backward()
        optimiser.step()
    plain = weights.detach() / deviation
    return torch.cat([plain, -(plain @ mean)[None]])
