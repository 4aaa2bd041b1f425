"""Classifiers whose maps are Grad-CAM or an attention gate."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from lookalike.models.feature_map import FeatureMap
from lookalike.models.heads.gate import GateHead


class Baseline(nn.Module):
    """Both methods take the trunk's features (B, C, h, w) and class numbers (B,)."""

    zooms: tuple[float, ...] = (0.7, 0.8, 0.9, 1.0)
    """The shares of an image's sides that a training view may show."""

    def __init__(self, trunk: nn.Module, channels: int, classes: int) -> None:
        super().__init__()
        self.trunk = trunk

    def loss(self, features: Tensor, labels: Tensor) -> Tensor:
        raise NotImplementedError

    def maps(self, features: Tensor, labels: Tensor) -> Tensor:
        raise NotImplementedError

    def predict(self, features: Tensor) -> Tensor:
        """The class to map for an image that has none. Any will do where all classes share one map."""
        return features.new_zeros(len(features), dtype=torch.long)


class GradCam(Baseline):
    def __init__(self, trunk: nn.Module, channels: int, classes: int) -> None:
        super().__init__(trunk, channels, classes)
        self.logits = nn.Linear(channels, classes)

    def loss(self, features: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(self.logits(features.mean(dim=(2, 3))).float(), labels)

    def maps(self, features: Tensor, labels: Tensor) -> Tensor:
        with torch.enable_grad():
            features = features.detach().requires_grad_()
            own_logits = self.logits(features.mean(dim=(2, 3))).gather(1, labels[:, None])
            (gradients,) = torch.autograd.grad(own_logits.sum(), features)
        return (gradients.mean(dim=(2, 3), keepdim=True) * features.detach()).sum(dim=1).relu()

    def predict(self, features: Tensor) -> Tensor:
        return self.logits(features.mean(dim=(2, 3))).argmax(dim=1)


class GatedClassifier(Baseline):
    """ADSL's attention gate, taught by cross-entropy in place of a metric loss."""

    def __init__(self, trunk: nn.Module, channels: int, classes: int) -> None:
        super().__init__(trunk, channels, classes)
        # On a ResNet's raw features, all positive, Adam's first steps shut the gate for good.
        self.centre = nn.BatchNorm2d(channels, affine=False)
        self.head = GateHead(channels, [classes], GateHead.Options())

    def loss(self, features: Tensor, labels: Tensor) -> Tensor:
        positions = self.centre(features).flatten(2).transpose(1, 2)
        return cross_entropy(
            self.head(FeatureMap(positions, (features.shape[2], features.shape[3]))).raw.float(), labels
        )

    def maps(self, features: Tensor, labels: Tensor) -> Tensor:
        return self.head.gate(self.centre(features))[:, 0]
