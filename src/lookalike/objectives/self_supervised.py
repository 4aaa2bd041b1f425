"""The self-supervised tasks that figure 4 of the DiVA paper compares with its DaNCE task.

Each task trains one subspace and uses no labels.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from lookalike.metrics.embedding import kmeans
from lookalike.objectives.base import Batch, TrainingSet

_PSEUDO_CLASSES, _FEWEST_IMAGES_OF_A_PSEUDO_CLASS = 300, 4
_NEGATIVES = 4096


class SelfSupervised(nn.Module):
    """The base class of tasks that train one subspace without labels. `forward` returns the task's loss."""

    def __init__(self, subspace: int, dim: int, images: int, temperature: float) -> None:
        super().__init__()
        self._subspace, self._temperature = subspace, temperature

    def forward(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def start_round(self, index: int, embed: Callable[[], TrainingSet], rng: np.random.Generator) -> None:
        pass

    def after_step(self) -> None:
        pass


class RotNet(SelfSupervised):
    """The task of predicting by how many quarter turns an image was rotated (Gidaris et al., 2018)."""

    def __init__(self, subspace: int, dim: int, images: int, temperature: float) -> None:
        super().__init__(subspace, dim, images, temperature)
        self.logits = nn.Linear(dim, 4)

    def forward(self, batch: Batch) -> Tensor:
        assert batch._turned
        output, quarters = batch._turned
        return cross_entropy(self.logits(output.subspaces[self._subspace]) / self._temperature, quarters)


class DeepCluster(SelfSupervised):
    """The task of predicting an image's cluster (Caron et al., 2018).

    The pooled features are clustered again before each round. The clusters' centres in the subspace serve as the
    classifier's weights, because a new linear layer would not converge within one round.
    """

    def __init__(self, subspace: int, dim: int, images: int, temperature: float) -> None:
        super().__init__(subspace, dim, images, temperature)
        self.clusters: Tensor
        self.centres: Tensor
        self.register_buffer("clusters", torch.zeros(images, dtype=torch.long))
        self.register_buffer("centres", torch.zeros(_PSEUDO_CLASSES, dim))

    def start_round(self, index: int, embed: Callable[[], TrainingSet], rng: np.random.Generator) -> None:
        training_set, device = embed(), self.centres.device
        count = int(np.clip(len(training_set.rows) // _FEWEST_IMAGES_OF_A_PSEUDO_CLASS, 2, _PSEUDO_CLASSES))
        clusters = torch.from_numpy(kmeans(training_set.features.numpy(), count, int(rng.integers(2**31)), 1)).long()
        sums = torch.zeros(self.centres.shape).index_add(0, clusters, training_set.subspaces[self._subspace])
        self.clusters[training_set.rows.to(device)] = clusters.to(device)
        self.centres.copy_(normalize(sums))

    def forward(self, batch: Batch) -> Tensor:
        logits = batch.output.subspaces[self._subspace] @ self.centres.T / self._temperature
        return cross_entropy(logits.masked_fill(~self.centres.any(dim=1), -torch.inf), self.clusters[batch.images])


class InstanceDiscrimination(SelfSupervised):
    """The task of recognising an image's entry in a memory bank of all training images' embeddings (Wu et al.,
    2018)."""

    def __init__(self, subspace: int, dim: int, images: int, temperature: float) -> None:
        super().__init__(subspace, dim, images, temperature)
        self.bank: Tensor
        self.register_buffer("bank", torch.zeros(images, dim))
        self._latest: tuple[Tensor, Tensor] | None = None

    def start_round(self, index: int, embed: Callable[[], TrainingSet], rng: np.random.Generator) -> None:
        if index == 0:
            training_set = embed()
            self.bank[training_set.rows.to(self.bank.device)] = training_set.subspaces[self._subspace].to(
                self.bank.device
            )

    def forward(self, batch: Batch) -> Tensor:
        embeddings, count, device = batch.output.subspaces[self._subspace], len(self.bank), self.bank.device
        self._latest = batch.images, embeddings.detach()
        uses_whole_bank = count <= _NEGATIVES
        negatives = (
            torch.arange(count, device=device)
            if uses_whole_bank
            else torch.randint(count, (_NEGATIVES,), device=device)
        )
        # Ignore the image itself, and the validation and test images, whose entries in the bank stay zero.
        ignored = (batch.images[:, None] == negatives) | ~self.bank[negatives].any(dim=1)
        positive_logits = (embeddings * self.bank[batch.images]).sum(dim=1, keepdim=True)
        logits = torch.cat(
            [positive_logits, (embeddings @ self.bank[negatives].T).masked_fill(ignored, -torch.inf)], dim=1
        )
        return -(logits / self._temperature).log_softmax(dim=1)[:, 0].mean()

    def after_step(self) -> None:
        """Move the bank's entry for each image of the last batch halfway towards the image's new embedding."""
        assert self._latest
        images, embeddings = self._latest
        self.bank.index_add_(0, images, embeddings)
        self.bank[images] = normalize(self.bank[images])


TASKS: dict[str, type[SelfSupervised]] = {
    "rotnet": RotNet,
    "deepcluster": DeepCluster,
    "instance": InstanceDiscrimination,
}
