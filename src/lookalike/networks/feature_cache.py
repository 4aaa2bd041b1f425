"""The cache of the frozen stages' output for each view of an image. Features that it lacks are computed on demand."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lookalike.cache.images import ImageCache
from lookalike.console import muted, progress_bar, warn
from lookalike.data.views import batch_size_for
from lookalike.inference.runtime import Graph, GraphPrecision, has_bfloat16, images_at_once
from lookalike.io.faults import PassingFault
from lookalike.io.reader import READER_VERSION
from lookalike.networks.devices import ResidentTensors, Runtime
from lookalike.networks.distributed import ProcessGroup
from lookalike.networks.pixels import Pixels, turned_by_quarters
from lookalike.networks.stages import FrozenStages
from lookalike.storage.cache import Cache, key_of
from lookalike.storage.records import Records

_VIEWS_IN_A_FILE = 512
# Tracing the frozen stages takes about as long as their graph saves on this many images.
_FEWEST_IMAGES_FOR_A_GRAPH = 1500


class FeatureCache:
    """The frozen stages' output for the cases of an `ImageCache`, which are addressed by their rows in that cache.

    The public methods take `views` of cases as an (N, 2) array, with a case's row and a view number in each line. View
    0 is the evaluation view, and the other views are augmented. A view of a case is that view of each of its images.
    The private methods take views of images, with an image's number in place of the row.
    """

    def __init__(
        self,
        images: ImageCache,
        frozen: FrozenStages,
        runtime: Runtime,
        cache: Cache,
        process_group: ProcessGroup | None = None,
    ) -> None:
        self.images = images
        self.runtime, self.process_group = runtime, process_group or ProcessGroup()
        self.batch_size = batch_size_for(images.views, runtime.is_cuda)
        self.fingerprint = frozen.fingerprint()
        self._frozen, self._cache = frozen, cache
        self._pixels, self._resident = Pixels(images, runtime), ResidentTensors(runtime)
        self._dtype = getattr(torch, runtime.precision)
        self._record_sets: list[Records | None] = []
        """The cached records of each call of `store`, or None where the cache had no room for them."""
        self._stored = np.empty((0, 4), np.int32)
        """(N, 4), sorted: each stored view's image, view number, index in `_record_sets` and place in that set."""
        self._starts = np.zeros(len(images.image_digests) + 1, int)
        """For each image, the index in `_stored` at which its views begin."""
        self._chances: np.ndarray | None = None
        self._live = False
        self._graph_precision = _precision_of_a_graph(runtime, len(images.image_digests))
        self._shape = self._as_stored(self._compute(self._pixels.plain([0]))).shape[1:]

    @property
    def bytes_per_view(self) -> int:
        return math.prod(self._shape) * self._dtype.itemsize

    def missing(self, views: np.ndarray) -> int:
        """Return how many of these views `store` would have to compute.

        A view of a case that is partly cached counts as a fraction, in proportion to the images that are missing.
        """
        image_views = self._image_views(views)
        return round(len(self._records(image_views).missing()) * len(views) / max(1, len(image_views)))

    def store(self, views: np.ndarray, title: str) -> None:
        """Compute and cache the features of these views, under a progress bar with this title.

        The views must be all evaluation views or all augmented views. Training then draws from them, even if the cache
        has no room and they must be computed each time.
        """
        if self._frozen.is_empty:
            return
        views = self._image_views(views)
        added = np.column_stack([views, np.full(len(views), len(self._record_sets)), np.arange(len(views))])
        self._record_sets.append(self._filled(views, title))
        stored = np.concatenate([self._stored, added], dtype=np.int32)
        self._stored = stored[np.lexsort((stored[:, 1], stored[:, 0]))]
        self._starts = np.searchsorted(self._stored[:, 0], np.arange(len(self._starts)))

    def draw_augmented(self, chances: np.ndarray, live: bool) -> None:
        """Set how the method `training` chooses augmented views.

        `chances` gives each row's probability of getting a stored augmented view instead of its evaluation view. With
        `live`, every view is augmented anew, and `chances` has no effect.
        """
        self._chances = np.repeat(chances, np.diff(self.images.starts))
        self._live = live

    def shrink_augmented(self, scale: float, multiple: int) -> None:
        """Multiply the sides of all further live views by `scale`, and round them to multiples of `multiple`."""
        self._pixels.shrink_augmented(scale, multiple)

    def image_batches(self, rows: np.ndarray) -> Iterator[Tensor]:
        """Yield batches of features for the evaluation view of every image of these cases, case by case."""
        return map(self.plain, self._in_batches(self.images.numbers(rows)))

    def pixel_batches(self, rows: np.ndarray) -> Iterator[Tensor]:
        """Yield the pixels that each batch of `image_batches` is computed from."""
        return (self._pixels.plain(batch.tolist()) for batch in self._in_batches(self.images.numbers(rows)))

    def batches(self, rows: np.ndarray) -> Iterator[Tensor]:
        """Yield, in batches, the features of the evaluation view of each case's middle image."""
        return map(self.plain, self._in_batches(self.images.middles(rows)))

    def training(self, numbers: np.ndarray, rng: np.random.Generator, shard: slice = slice(None)) -> Tensor:
        """Return the features of a random view of each image in `numbers[shard]`, which is (B,) or (B, M) for B cases.

        The random draws are made for all `numbers`, so a case gets the same views whichever shard it falls in.
        """
        (start, stop, _), per_case = shard.indices(len(numbers)), numbers[0].size
        numbers, shard = numbers.ravel(), slice(start * per_case, stop * per_case)
        if self._live or not self._view_counts(numbers).all():
            return self.augmented(numbers, rng, shard)
        draws, numbers = rng.integers(2**62, size=len(numbers))[shard], numbers[shard]
        chances = 0 if self._chances is None else self._chances[numbers]
        places = np.where(draws < chances * 2**62, 1 + draws % np.maximum(self._view_counts(numbers) - 1, 1), 0)
        return self._read(self._starts[numbers] + places)

    def turned(self, rows: np.ndarray, quarters: np.ndarray, rng: np.random.Generator, shard: slice) -> Tensor:
        """Return the features of a new, rotated random view of the middle image of each case in `rows[shard]`.

        `quarters` gives the number of quarter turns for each row.
        """
        pixels = self._random_pixels(self.images.middles(rows), rng, shard)
        return self._compute(turned_by_quarters(pixels, quarters[shard]))

    def plain(self, numbers: np.ndarray) -> Tensor:
        """Return the features of the evaluation views of the images with these numbers."""
        if self._view_counts(numbers).all():
            firsts = self._stored[self._starts[numbers]].tolist()
            if all(view == 0 and self._record_sets[record_set] for _, view, record_set, _ in firsts):
                return self._read(self._starts[numbers])
        return self._compute(self._pixels.plain(numbers.tolist()))

    def augmented(self, numbers: np.ndarray, rng: np.random.Generator, shard: slice = slice(None)) -> Tensor:
        """Return the features of a new random view of each image in `numbers[shard]`."""
        return self._compute(self._random_pixels(numbers, rng, shard))

    def _random_pixels(self, numbers: np.ndarray, rng: np.random.Generator, shard: slice) -> Tensor:
        seeds = rng.integers(2**62, size=len(numbers))[shard].tolist()
        return self._pixels.augmented(numbers[shard].tolist(), list(map(np.random.default_rng, seeds)))

    def _in_batches(self, numbers: np.ndarray) -> Iterator[np.ndarray]:
        size = self.batch_size
        return (numbers[start : start + size] for start in range(0, len(numbers), size))

    def _image_views(self, views: np.ndarray) -> np.ndarray:
        """Expand views of cases into the views of all their images."""
        rows, view_numbers = views.T
        return np.column_stack([self.images.numbers(rows), np.repeat(view_numbers, self.images.counts(rows))])

    def _view_counts(self, numbers: np.ndarray) -> np.ndarray:
        """Return how many views of each of these images are stored."""
        return self._starts[numbers + 1] - self._starts[numbers]

    def _records(self, views: np.ndarray) -> Records:
        # The key of evaluation views leaves out the augmentation, so that runs that augment differently share them.
        relevant_settings = None if views[:, 1].any() else {"image_size", "window", "evaluation", "slide_profiles"}
        view_settings = self.images.views.settings.model_dump(include=relevant_settings)
        # A graph rounds differently from PyTorch, and a training must not depend on which of the two filled the cache.
        engine = ["graph"] if self._graph_precision else []
        settings = self.fingerprint, view_settings, str(self._dtype), READER_VERSION, *engine
        keys = (key_of(self.images.image_digests[image], int(number)) for image, number in zip(*views.T, strict=True))
        return Records(self._cache, "features", settings, keys)

    def _filled(self, views: np.ndarray, title: str) -> Records | None:
        """Compute the views that the cache lacks, and return the records of all views, or None if they do not fit."""
        records, ranks = self._records(views), self.process_group
        missing, gaps = len(records.missing()), records.gaps(_VIEWS_IN_A_FILE)
        needed = missing * self.bytes_per_view
        if ranks.any_rank(needed > 0 and not self._cache.make_room(needed)):
            warn(
                f"The backbone's features need {needed / 1e9:.1f} GB, which do not fit in the cache at "
                f"{self._cache.folder}. They are computed anew each time, which is much slower. "
                "Choose a larger disk with --cache-dir, or raise the cache's limit with LOOKALIKE_CACHE_GB."
            )
            return None

        def make(places: np.ndarray) -> Iterator[tuple[bytes, str]]:
            size = images_at_once(self.batch_size) if self._graph else self.batch_size
            for start in range(0, len(places), size):
                batch = views[places[start : start + size]].tolist()
                for (image, _), record in zip(batch, self._fresh(batch).cpu().view(torch.uint8).numpy(), strict=True):
                    yield record.tobytes(), self.images.case_digest(image)
                advance(len(batch))

        with progress_bar(title, missing / ranks.world_size) as advance:
            # Each rank first fills its share of the gaps, and then any that remain if the ranks have separate caches.
            records.fill(gaps[ranks.rank :: ranks.world_size], make)
            ranks.any_rank(False)
            records.fill(records.gaps(_VIEWS_IN_A_FILE), make)
        return records

    def _fresh(self, views: Sequence[Sequence[int]]) -> Tensor:
        """Compute the features of these views, flattened to one row each as the cache stores them."""
        pixels = self._pixels_of(views)
        if self._graph and self._graph_precision:
            features = torch.from_numpy(self._graph.run(pixels.contiguous().numpy(), 1, self._graph_precision)[0])
        else:
            features = self._compute(pixels)
        return self._as_stored(features).flatten(1)

    @cached_property
    def _graph(self) -> Graph | None:
        """The frozen stages as a graph, or None if they run in PyTorch."""
        if not self._graph_precision:
            return None
        from lookalike.networks.tracing import Calling, trace  # That module imports this one.

        weights = {name: tensor.contiguous().numpy() for name, tensor in self._frozen.state_dict().items()}
        content = b""
        with muted(), suppress(PassingFault):
            module = Calling(self._frozen, lambda pixels: (self._frozen(pixels),))
            content = trace(module, self.images.views, ["features"], weights)
        return Graph(content, weights) if content else None

    def _pixels_of(self, views: Sequence[Sequence[int]]) -> Tensor:
        images = [image for image, _ in views]
        if views[0][1] == 0:
            return self._pixels.plain(images)
        # A view is seeded by its image and not by the run, so that runs with different seeds share the cache.
        rngs = [np.random.default_rng([int(self.images.image_digests[image], 16), number]) for image, number in views]
        return self._pixels.augmented(images, rngs)

    @torch.no_grad()
    def _compute(self, pixels: Tensor) -> Tensor:
        with self.runtime.autocast():
            return self._frozen(pixels)

    def _as_stored(self, features: Tensor) -> Tensor:
        """Return the features in the cache's layout: with the channels last, and at the runtime's precision."""
        return (features.permute(0, 2, 3, 1) if features.ndim == 4 else features).to(self._dtype).contiguous()

    def _read(self, indices: np.ndarray) -> Tensor:
        """Return the features of the views at these indices of `_stored`. Views that are not cached are computed."""
        stored = self._stored[indices].tolist()
        views, places = (
            [(image, number) for image, number, _, _ in stored],
            [(record_set, place) for *_, record_set, place in stored],
        )
        cached = {view: where for view, where in zip(views, places, strict=True) if self._record_sets[where[0]]}
        if self.runtime.device.type == "cpu" and cached.keys() == set(views):
            flat = self._read_records(places)
        else:
            by_view = {
                view: self._resident.get(where, lambda location: self._read_records([location])[0])
                for view, where in cached.items()
            }
            for plain in (True, False):
                if lacking := [view for view in views if view not in by_view and (view[1] == 0) == plain]:
                    by_view |= zip(lacking, self._fresh(lacking), strict=True)
            flat = torch.stack([by_view[view] for view in views])
        features = flat.unflatten(1, self._shape)
        return features.permute(0, 3, 1, 2) if features.ndim == 4 else features

    def _read_records(self, places: Sequence[tuple[int, int]]) -> Tensor:
        """Read one row for each place, which is an index in `_record_sets` and a place within that set."""
        batch = torch.empty(len(places), self.bytes_per_view, dtype=torch.uint8)
        for target, (record_set, place) in zip(batch.numpy(), places, strict=True):
            records = self._record_sets[record_set]
            assert records
            target.data[:] = records.read(place)
        return batch.view(self._dtype)


def _precision_of_a_graph(runtime: Runtime, images: int) -> GraphPrecision | None:
    """Return the precision at which a graph should compute the features of a data set, or None if PyTorch should."""
    if runtime.device.type != "cpu" or images < _FEWEST_IMAGES_FOR_A_GRAPH:
        return None
    if runtime.precision == "float32":
        return "float32"
    return "bfloat16" if runtime.precision == "bfloat16" and has_bfloat16() else None


def plain_views(rows: np.ndarray) -> np.ndarray:
    """Return the evaluation view of each row, as the (N, 2) array of views that `FeatureCache` takes."""
    return np.column_stack([rows, np.zeros_like(rows)])
