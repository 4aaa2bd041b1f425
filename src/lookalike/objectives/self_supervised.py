"""The tasks that DiVA compares with DaNCE in its fig. 4. Each teaches one subspace, and uses no label."""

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
    """Gidaris et al. (2018): tell by how many quarters a view was turned."""

    def __init__(self, subspace: int, dim: int, images: int, temperature: float) -> None:
        super().__init__(subspace, dim, images, temperature)
        self.logits = nn.Linear(dim, 4)

    def forward(self, batch: Batch) -> Tensor:
        assert batch._turned
        output, quarters = batch._turned
        return cross_entropy(self.logits(output.subspaces[self._subspace]) / self._temperature, quarters)


class DeepCluster(SelfSupervised):
    """Caron et al. (2018): tell an image's cluster, which each round finds anew among the pooled features.

    The classifier is the clusters' centres in the subspace, since a new layer would not learn within a round.
    """

    def __init__(self, subspace: int, dim: int, images: int, temperature: float) -> None:
        super().__init__(subspace, dim, images, temperature)
        self.clusters: Tensor
        self.centres: Tensor
        self.register_buffer("clusters", torch.zeros(images, dtype=torch.long))
        self.register_buffer("centres", torch.zeros(_PSEUDO_CLASSES, dim))

    def start_round(self, index: int, embed: Callable[[], TrainingSet], rng: np.random.Generator) -> None:
        found, device = embed(), self.centres.device
        count = int(np.clip(len(found.rows) // _FEWEST_IMAGES_OF_A_PSEUDO_CLASS, 2, _PSEUDO_CLASSES))
        clusters = torch.from_numpy(kmeans(found.features.numpy(), count, int(rng.integers(2**31)), 1)).long()
        sums = torch.zeros(self.centres.shape).index_add(0, clusters, found.subspaces[self._subspace])
        self.clusters[found.rows.to(device)] = clusters.to(device)
        self.centres.copy_(normalize(sums))

    def forward(self, batch: Batch) -> Tensor:
        logits = batch.output.subspaces[self._subspace] @ self.centres.T / self._temperature
        return cross_entropy(logits.masked_fill(~self.centres.any(dim=1), -torch.inf), self.clusters[batch.images])


class InstanceDiscrimination(SelfSupervised):
    """Wu et al. (2018): tell an image's own entry in a bank of all training images from those of others."""

    def __init__(self, subspace: int, dim: int, images: int, temperature: float) -> None:
        super().__init__(subspace, dim, images, temperature)
        self.bank: Tensor
        self.register_buffer("bank", torch.zeros(images, dim))
        self._latest: tuple[Tensor, Tensor] | None = None

    def start_round(self, index: int, embed: Callable[[], TrainingSet], rng: np.random.Generator) -> None:
        if index == 0:
            found = embed()
            self.bank[found.rows.to(self.bank.device)] = found.subspaces[self._subspace].to(self.bank.device)

    def forward(self, batch: Batch) -> Tensor:
        embeddings, count, device = batch.output.subspaces[self._subspace], len(self.bank), self.bank.device
        self._latest = batch.images, embeddings.detach()
        few = count <= _NEGATIVES
        others = torch.arange(count, device=device) if few else torch.randint(count, (_NEGATIVES,), device=device)
        # The entries of held-out images stay zero.
        ignored = (batch.images[:, None] == others) | ~self.bank[others].any(dim=1)
        own = (embeddings * self.bank[batch.images]).sum(dim=1, keepdim=True)
        logits = torch.cat([own, (embeddings @ self.bank[others].T).masked_fill(ignored, -torch.inf)], dim=1)
        return -(logits / self._temperature).log_softmax(dim=1)[:, 0].mean()

    def after_step(self) -> None:
        """An entry moves halfway to the new embedding."""
        assert self._latest
        images, embeddings = self._latest
        self.bank.index_add_(0, images, embeddings)
        self.bank[images] = normalize(self.bank[images])


TASKS: dict[str, type[SelfSupervised]] = {
    "rotnet": RotNet,
    "deepcluster": DeepCluster,
    "instance": InstanceDiscrimination,
}
