"""The frozen stages' output for views of the images: read from the cache where it is there, else computed."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from lookalike.cache.images import ImageCache
from lookalike.console import progress_bar, warn
from lookalike.data.views import batch_size_for
from lookalike.io.reader import READER_VERSION
from lookalike.networks.devices import Resident, Runtime
from lookalike.networks.distributed import ProcessGroup
from lookalike.networks.pixels import Pixels, turned_by_quarters
from lookalike.networks.stages import FrozenStages
from lookalike.storage.cache import Cache, key_of
from lookalike.storage.records import Records

_VIEWS_IN_A_FILE = 512


class FeatureCache:
    """The features of cases, whose rows are those of an `ImageCache`.

    The public methods take `views` of cases as an (N, 2) array with a row and a view number each. View 0 is the
    evaluation view, and the others are augmented. A view of a case is that view of each of its images. The private
    methods take views of images, with an image's number in place of the row.
    """

    def __init__(
        self,
        images: ImageCache,
        frozen: FrozenStages,
        runtime: Runtime,
        cache: Cache,
        process_group: ProcessGroup | None = None,
        per_case: int = 1,
    ) -> None:
        """`per_case` is how many images `training` draws from each case."""
        self.images, self.per_case = images, per_case if images.has_cases else 1
        self.runtime, self.process_group = runtime, process_group or ProcessGroup()
        self.batch_size = batch_size_for(images.views, runtime.is_cuda)
        self.fingerprint = frozen.fingerprint()
        self._frozen, self._cache = frozen, cache
        self._pixels, self._resident = Pixels(images, runtime), Resident(runtime)
        self._dtype = getattr(torch, runtime.precision)
        self._parts: list[Records | None] = []
        """One for each call of `store`. None if the cache had no room."""
        self._stored = np.empty((0, 4), np.int32)
        """For each stored view, sorted: its image, its view number, its part, and its place in that part."""
        self._starts = np.zeros(len(images.image_digests) + 1, int)
        """Where each image's views begin in `_stored`."""
        self._chances: np.ndarray | None = None
        self._live = False
        self._shape = self._as_stored(self._compute(self._pixels.plain([0]))).shape[1:]

    @property
    def bytes_per_view(self) -> int:
        return math.prod(self._shape) * self._dtype.itemsize

    def missing(self, views: np.ndarray) -> int:
        """How many of these views `store` would have to compute. A case counts by the share of its images."""
        of_images = self._of_images(views)
        return round(len(self._records(of_images).missing()) * len(views) / max(1, len(of_images)))

    def store(self, views: np.ndarray, title: str) -> None:
        """The views are all plain, or all augmented. Training draws from them, whether or not the cache has room."""
        self._store(self._of_images(views), title)

    def draw_augmented(self, chances: np.ndarray | None, live: bool) -> None:
        """`chances` gives each row's probability that `training` draws a stored augmented view, and not the plain view.

        With `live`, every view is made anew, and no chances are needed.
        """
        self._chances = None if chances is None else np.repeat(chances, np.diff(self.images.starts))
        self._live = live

    def image_batches(self, rows: np.ndarray) -> Iterator[Tensor]:
        """The evaluation views of all images of these cases, one case after another, a batch at a time."""
        return self._batches(self.images.numbers(rows))

    def batches(self, rows: np.ndarray) -> Iterator[Tensor]:
        """The evaluation view of the middle image of each case, a batch at a time."""
        return self._batches(self.images.middles(rows))

    def training(self, rows: np.ndarray, rng: np.random.Generator, shard: slice = slice(None)) -> Tensor:
        """A random view of `per_case` images of each case in `rows[shard]`, which is the same whatever the shard."""
        numbers = self.images.draw(rows, self.per_case, rng)
        start, stop, _ = shard.indices(len(rows))
        shard = slice(start * self.per_case, stop * self.per_case)
        if self._live or not self._counts(numbers).all():
            return self.augmented(numbers, rng, shard)
        draws, numbers = rng.integers(2**62, size=len(numbers))[shard], numbers[shard]
        chances = 0 if self._chances is None else self._chances[numbers]
        places = np.where(draws < chances * 2**62, 1 + draws % np.maximum(self._counts(numbers) - 1, 1), 0)
        return self._read(self._starts[numbers] + places)

    def turned(self, rows: np.ndarray, quarters: np.ndarray, rng: np.random.Generator, shard: slice) -> Tensor:
        """A new random view of the middle image of each case in `rows[shard]`, turned by its `quarters`."""
        pixels = self._random_pixels(self.images.middles(rows), rng, shard)
        return self._compute(turned_by_quarters(pixels, quarters[shard]))

    def plain(self, numbers: np.ndarray) -> Tensor:
        """The evaluation views of the images with these numbers."""
        if self._counts(numbers).all():
            firsts = self._stored[self._starts[numbers]].tolist()
            if all(view == 0 and self._parts[part] for _, view, part, _ in firsts):
                return self._read(self._starts[numbers])
        return self._compute(self._pixels.plain(numbers.tolist()))

    def augmented(self, numbers: np.ndarray, rng: np.random.Generator, shard: slice = slice(None)) -> Tensor:
        """A new random view of each image in `numbers[shard]`."""
        return self._compute(self._random_pixels(numbers, rng, shard))

    def _random_pixels(self, numbers: np.ndarray, rng: np.random.Generator, shard: slice) -> Tensor:
        seeds = rng.integers(2**62, size=len(numbers))[shard].tolist()
        return self._pixels.augmented(numbers[shard].tolist(), list(map(np.random.default_rng, seeds)))

    def _batches(self, numbers: np.ndarray) -> Iterator[Tensor]:
        size = self.batch_size
        return (self.plain(numbers[start : start + size]) for start in range(0, len(numbers), size))

    def _of_images(self, views: np.ndarray) -> np.ndarray:
        rows, view_numbers = views.T
        return np.column_stack([self.images.numbers(rows), np.repeat(view_numbers, self.images.counts(rows))])

    def _store(self, views: np.ndarray, title: str) -> None:
        if self._frozen.is_empty:
            return
        added = np.column_stack([views, np.full(len(views), len(self._parts)), np.arange(len(views))])
        self._parts.append(self._filled(views, title))
        stored = np.concatenate([self._stored, added], dtype=np.int32)
        self._stored = stored[np.lexsort((stored[:, 1], stored[:, 0]))]
        self._starts = np.searchsorted(self._stored[:, 0], np.arange(len(self._starts)))

    def _counts(self, numbers: np.ndarray) -> np.ndarray:
        """How many views of each image are stored."""
        return self._starts[numbers + 1] - self._starts[numbers]

    def _records(self, views: np.ndarray) -> Records:
        # Evaluation views are shared by runs that augment differently.
        matter = None if views[:, 1].any() else {"image_size", "window", "evaluation"}
        view_settings = self.images.views.settings.model_dump(include=matter)
        settings = self.fingerprint, view_settings, str(self._dtype), READER_VERSION
        keys = (key_of(self.images.image_digests[image], int(number)) for image, number in zip(*views.T, strict=True))
        return Records(self._cache, "features", settings, keys)

    def _filled(self, views: np.ndarray, title: str) -> Records | None:
        records, ranks = self._records(views), self.process_group
        missing, gaps = len(records.missing()), records.gaps(_VIEWS_IN_A_FILE)
        needed = missing * self.bytes_per_view
        if ranks.any_rank(needed > 0 and not self._cache.make_room(needed)):
            warn(
                f"Features need {needed / 1e9:.1f} GB, more than fits in {self._cache.folder}, so they are "
                "computed anew each time, which is much slower. Set --cache-dir or LOOKALIKE_CACHE_GB."
            )
            return None

        exact = None
        if ranks.any_rank(missing > 0) and self.runtime.precision != "float32" and not views[:, 1].any():
            # The gallery needs these in float32, so they are computed so once, and rounded.
            exact = FeatureCache(self.images, self._frozen, self.runtime.exact(), self._cache, ranks)
            exact._store(views, title)

        def make(places: np.ndarray) -> Iterator[tuple[bytes, str]]:
            for start in range(0, len(places), self.batch_size):
                batch = views[places[start : start + self.batch_size]].tolist()
                images = np.array([image for image, _ in batch])
                fresh = self._as_stored(exact.plain(images)).flatten(1) if exact else self._fresh(batch)
                for image, record in zip(images, fresh.cpu().view(torch.uint8).numpy(), strict=True):
                    yield record.tobytes(), self.images.case_digest(image)
                advance(len(batch))

        with progress_bar(title, missing / ranks.world_size) as advance:
            # Ranks that share a cache thus share the work.
            records.fill(gaps[ranks.rank :: ranks.world_size], make)
            ranks.any_rank(False)
            records.fill(records.gaps(_VIEWS_IN_A_FILE), make)
        return records

    def _fresh(self, views: Sequence[Sequence[int]]) -> Tensor:
        return self._as_stored(self._compute(self._pixels_of(views))).flatten(1)

    def _pixels_of(self, views: Sequence[Sequence[int]]) -> Tensor:
        images = [image for image, _ in views]
        if views[0][1] == 0:
            return self._pixels.plain(images)
        # Seeded by the image and not by the run, so that runs with different seeds share the cache.
        rngs = [np.random.default_rng([int(self.images.image_digests[image], 16), number]) for image, number in views]
        return self._pixels.augmented(images, rngs)

    @torch.no_grad()
    def _compute(self, pixels: Tensor) -> Tensor:
        with self.runtime.autocast():
            return self._frozen(pixels)

    def _as_stored(self, features: Tensor) -> Tensor:
        """With the channels last."""
        return (features.permute(0, 2, 3, 1) if features.ndim == 4 else features).to(self._dtype).contiguous()

    def _read(self, indices: np.ndarray) -> Tensor:
        """Those of `_stored`."""
        stored = self._stored[indices].tolist()
        views, places = (
            [(image, number) for image, number, _, _ in stored],
            [(part, place) for *_, part, place in stored],
        )
        cached = {view: where for view, where in zip(views, places, strict=True) if self._parts[where[0]]}
        if self.runtime.device.type == "cpu" and cached.keys() == set(views):
            flat = self._batch(places)
        else:
            found = {
                view: self._resident.get(where, lambda one: self._batch([one])[0]) for view, where in cached.items()
            }
            for plain in (True, False):
                if lacking := [view for view in views if view not in found and (view[1] == 0) == plain]:
                    found |= zip(lacking, self._fresh(lacking), strict=True)
            flat = torch.stack([found[view] for view in views])
        features = flat.unflatten(1, self._shape)
        return features.permute(0, 3, 1, 2) if features.ndim == 4 else features

    def _batch(self, places: Sequence[tuple[int, int]]) -> Tensor:
        batch = torch.empty(len(places), self.bytes_per_view, dtype=torch.uint8)
        for target, (part, place) in zip(batch.numpy(), places, strict=True):
            records = self._parts[part]
            assert records
            target.data[:] = records.read(place)
        return batch.view(self._dtype)


def plain_views(rows: np.ndarray) -> np.ndarray:
    return np.column_stack([rows, np.zeros_like(rows)])
