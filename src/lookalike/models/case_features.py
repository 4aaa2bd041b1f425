"""The feature cache, for rows that are cases of many images."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from lookalike.data.cache.cases import CaseCache
from lookalike.data.cache.images import Images
from lookalike.models.devices import Runtime
from lookalike.models.feature_cache import FeatureCache
from lookalike.models.frozen_stages import FrozenStages
from lookalike.models.process_group import ProcessGroup
from lookalike.storage.cache import Cache


def features_of(
    images: Images, frozen: FrozenStages, runtime: Runtime, cache: Cache, process_group: ProcessGroup | None = None
) -> FeatureCache:
    if isinstance(images, CaseCache):
        return CaseFeatures(images, frozen, runtime, cache, process_group)
    return FeatureCache(images, frozen, runtime, cache, process_group)


class CaseFeatures(FeatureCache):
    """A view of a case is that view of all its images. `evaluation` gives its middle image, as its picture."""

    images: CaseCache

    def __init__(
        self, cases: CaseCache, frozen: FrozenStages, runtime: Runtime, cache: Cache, ranks: ProcessGroup | None
    ) -> None:
        super().__init__(cases.images, frozen, runtime, cache, ranks)
        self.images, self._sizes = cases, np.diff(cases.starts)

    def missing(self, views: np.ndarray) -> int:
        of_images = self._of_images(views)
        return round(super().missing(of_images) * len(views) / max(1, len(of_images)))

    def store(self, views: np.ndarray, title: str) -> None:
        super().store(self._of_images(views), title)

    def draw_augmented(self, chances: np.ndarray | None, live: bool) -> None:
        super().draw_augmented(None if chances is None else np.repeat(chances, self._sizes), live)

    def evaluation(self, rows: np.ndarray) -> Tensor:
        return super().evaluation(self.images.middles(rows))

    def of_case(self, row: int) -> Iterator[Tensor]:
        """The evaluation views of all its images, a batch at a time."""
        features, rows = self.by_image(np.array([row]))
        return features.batches(rows)

    def training(self, rows: np.ndarray, rng: np.random.Generator, shard: slice = slice(None)) -> Tensor:
        """`per_case` images of each, at even steps from a random start. In a smaller case some repeat."""
        places = (np.arange(self.per_case) + rng.random((len(rows), 1))) / self.per_case
        drawn = self.images.starts[rows, None] + (places * self._sizes[rows, None]).astype(int)
        start, stop, _ = shard.indices(len(rows))
        return super().training(drawn.ravel(), rng, slice(start * self.per_case, stop * self.per_case))

    def by_image(self, rows: np.ndarray) -> tuple[FeatureCache, np.ndarray]:
        plain = FeatureCache.__new__(FeatureCache)
        vars(plain).update(vars(self), images=self._images, per_case=1)
        return plain, self.images.rows_of(rows)

    def _of_images(self, views: np.ndarray) -> np.ndarray:
        return np.column_stack([self.images.rows_of(views[:, 0]), np.repeat(views[:, 1], self._sizes[views[:, 0]])])
