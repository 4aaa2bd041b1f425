"""The frozen stages' output for views of the images: read from the cache where it is there, else computed."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lookalike.console import progress_bar, warn
from lookalike.data.batches import batch_size_for
from lookalike.data.cache.images import ImageCache
from lookalike.models.devices import Resident, Runtime
from lookalike.models.frozen_stages import FrozenStages
from lookalike.models.pixels import Pixels
from lookalike.models.process_group import ProcessGroup
from lookalike.storage.cache import Cache
from lookalike.storage.record_file import RecordFile

View = tuple[int, int]
"""A row and a number. Number 0 is the evaluation view, and the others are augmented."""

_Place = tuple[RecordFile, int]

_VIEWS_IN_A_FILE = 512


class FeatureCache:
    def __init__(
        self,
        images: ImageCache,
        frozen: FrozenStages,
        runtime: Runtime,
        cache: Cache,
        process_group: ProcessGroup | None = None,
    ) -> None:
        self.images, self.runtime, self.process_group = images, runtime, process_group or ProcessGroup()
        self.batch_size = batch_size_for(images.views, runtime.is_cuda)
        self.fingerprint = frozen.fingerprint()
        self._frozen, self._cache = frozen, cache
        self._pixels, self._resident = Pixels(images, runtime), Resident(runtime)
        self._dtype = getattr(torch, runtime.precision)
        self._numbers: dict[int, list[int]] = {}
        self._places: dict[View, _Place] = {}
        self._shape = self._as_stored(self._compute(self._pixels.plain([0]))).shape[1:]

    @property
    def bytes_per_view(self) -> int:
        return math.prod(self._shape) * self._dtype.itemsize

    def missing(self, views: Sequence[View]) -> int:
        """How many of these views `store` would have to compute."""
        return sum(len(chunk) for chunk in _chunks(views) if not self._cache.has(self._path(chunk)))

    def store(self, views: Sequence[View], title: str) -> None:
        """The views are all plain, or all augmented. Training draws from them, whether or not the cache has room."""
        if self._frozen.is_empty:
            return
        for row, number in views:
            self._numbers.setdefault(row, []).append(number)
        missing, chunks = self.missing(views), list(_chunks(views))
        needed = missing * self.bytes_per_view
        if self.process_group.any_rank(needed > 0 and not self._cache.make_room(needed)):
            warn(
                f"Features need {needed / 1e9:.1f} GB, more than fits in {self._cache.folder}, so they are "
                "computed anew each time, which is much slower. Set --cache-dir or LOOKALIKE_CACHE_GB."
            )
            return
        with progress_bar(title, missing / self.process_group.world_size) as advance:
            # Ranks that share a cache thus share the work.
            for chunk in chunks[self.process_group.rank :: self.process_group.world_size]:
                self._cache.fill(self._path(chunk), self._records(chunk, advance))
            self.process_group.any_rank(False)
            for chunk in chunks:
                file = self._cache.fill(self._path(chunk), self._records(chunk, advance))
                self._places |= {view: (file, index) for index, view in enumerate(chunk)}

    def evaluation(self, rows: np.ndarray) -> Tensor:
        if all(view in self._places for view in plain_views(rows)):
            return self._read(plain_views(rows))
        return self._compute(self._pixels.plain(rows.tolist()))

    def batches(self, rows: np.ndarray) -> Iterator[Tensor]:
        """The evaluation views of many rows."""
        return (
            self.evaluation(rows[start : start + self.batch_size]) for start in range(0, len(rows), self.batch_size)
        )

    def training(self, rows: np.ndarray, rng: np.random.Generator, shard: slice = slice(None)) -> Tensor:
        """A random view of each of `rows[shard]`, which is the same whatever the shard."""
        own, draws = rows[shard].tolist(), rng.integers(2**62, size=len(rows))[shard].tolist()
        if all(row in self._numbers for row in rows.tolist()):
            pairs = zip(own, draws, strict=True)
            return self._read([(row, self._numbers[row][draw % len(self._numbers[row])]) for row, draw in pairs])
        return self._compute(self._pixels.augmented(own, [np.random.default_rng(draw) for draw in draws]))

    def _path(self, chunk: Sequence[View]) -> Path:
        views = self.images.views.settings.model_dump()
        contents = [(self.images.digests[row], number) for row, number in chunk]
        return self._cache.path("features", self.fingerprint, views, str(self._dtype), contents)

    def _records(self, chunk: Sequence[View], advance: Callable[[float], None]) -> Iterator[bytes]:
        for start in range(0, len(chunk), self.batch_size):
            features = self._fresh(chunk[start:][: self.batch_size])
            yield from (record.tobytes() for record in features.cpu().view(torch.uint8).numpy())
            advance(len(features))

    def _fresh(self, views: Sequence[View]) -> Tensor:
        return self._as_stored(self._compute(self._pixels_of(views))).flatten(1)

    def _pixels_of(self, views: Sequence[View]) -> Tensor:
        rows = [row for row, _ in views]
        if views[0][1] == 0:
            return self._pixels.plain(rows)
        # Seeded by the image and not by the run, so that runs with different seeds share the cache.
        rngs = [np.random.default_rng([int(self.images.digests[row], 16), number]) for row, number in views]
        return self._pixels.augmented(rows, rngs)

    @torch.no_grad()
    def _compute(self, pixels: Tensor) -> Tensor:
        with self.runtime.autocast():
            return self._frozen(pixels)

    def _as_stored(self, features: Tensor) -> Tensor:
        """With the channels last."""
        return (features.permute(0, 2, 3, 1) if features.ndim == 4 else features).to(self._dtype).contiguous()

    def _read(self, views: list[View]) -> Tensor:
        found = {view: self._resident.get(view, self._record) for view in views if view in self._places}
        for plain in (True, False):
            if lacking := [view for view in views if view not in found and (view[1] == 0) == plain]:
                found |= zip(lacking, self._fresh(lacking), strict=True)
        features = torch.stack([found[view] for view in views]).unflatten(1, self._shape)
        return features.permute(0, 3, 1, 2) if features.ndim == 4 else features

    def _record(self, view: View) -> Tensor:
        file, index = self._places[view]
        return torch.frombuffer(file.read(index), dtype=self._dtype)


def plain_views(rows: np.ndarray) -> list[View]:
    return [(row, 0) for row in rows.tolist()]


def extra_views(rows: np.ndarray, draw_rates: np.ndarray, count: int) -> list[View]:
    """Share `count` augmented views among the rows by how often each is drawn, so that rare classes get most.

    This is Webster's apportionment. A larger count only extends the list, and so reuses the cache.
    """
    most = np.ceil(draw_rates * (count + 2 * len(rows))).astype(int) + 1
    owners = np.repeat(np.arange(len(rows)), most)
    numbers = np.arange(len(owners)) - np.repeat(np.cumsum(most) - most, most) + 1
    order = np.argsort(-draw_rates[owners] / (numbers + 0.5), kind="stable")[:count]
    return list(zip(rows[owners[order]].tolist(), numbers[order].tolist(), strict=True))


def _chunks(views: Sequence[View]) -> Iterator[Sequence[View]]:
    return (views[start : start + _VIEWS_IN_A_FILE] for start in range(0, len(views), _VIEWS_IN_A_FILE))
