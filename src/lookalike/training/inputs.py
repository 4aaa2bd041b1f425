"""The front's output for views of the images: read from the cache where it is there, else computed."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lookalike.console import progress_bar, warn
from lookalike.data.image_cache import ImageCache
from lookalike.data.views import Views
from lookalike.models.front import Front
from lookalike.storage.cache import Cache
from lookalike.storage.record_file import RecordFile
from lookalike.training.devices import Runtime

View = tuple[int, int]
"""A row and a number. Number 0 is the evaluation view, and the others are augmented."""

_VIEWS_IN_A_FILE = 512
_PIXELS_IN_A_BATCH = 700_000


class Inputs:
    def __init__(self, images: ImageCache, front: Front, runtime: Runtime, cache: Cache) -> None:
        self.images, self.runtime = images, runtime
        self.batch_size = batch_size_for(images.views)
        self.fingerprint = front.fingerprint()
        self._front, self._cache = front, cache
        self._dtype = getattr(torch, runtime.precision)
        self._stored: dict[int, dict[int, tuple[RecordFile, int]]] = {}
        self._shape = self._as_stored(self._compute([self._pixels((0, 0))])).shape[1:]

    @property
    def bytes_per_view(self) -> int:
        return math.prod(self._shape) * self._dtype.itemsize

    def missing(self, views: Sequence[View]) -> int:
        """How many of these views `store` would have to compute."""
        return sum(len(chunk) for chunk in _chunks(views) if not self._cache.has(self._path(chunk)))

    def store(self, views: Sequence[View], title: str) -> None:
        if self._front.is_empty:
            return
        missing = self.missing(views)
        if (needed := missing * self.bytes_per_view) and not self._cache.make_room(needed):
            warn(
                f"Features need {needed / 1e9:.1f} GB, more than fits in {self._cache.folder}, so they are "
                "computed anew each time, which is much slower. Set --cache-dir or LOOKALIKE_CACHE_GB."
            )
            return
        with progress_bar(title, missing) as advance:
            for chunk in _chunks(views):
                file = self._cache.fill(self._path(chunk), self._records(chunk, advance))
                for index, (row, number) in enumerate(chunk):
                    self._stored.setdefault(row, {})[number] = file, index

    def evaluation(self, rows: np.ndarray) -> Tensor:
        if all(row in self._stored for row in rows.tolist()):
            return self._read([self._stored[row][0] for row in rows.tolist()])
        return self._compute([self._pixels((row, 0)) for row in rows.tolist()])

    def batches(self, rows: np.ndarray) -> Iterator[Tensor]:
        """The evaluation views of many rows."""
        return (
            self.evaluation(rows[start : start + self.batch_size]) for start in range(0, len(rows), self.batch_size)
        )

    def training(self, rows: np.ndarray, rng: np.random.Generator) -> Tensor:
        if all(row in self._stored for row in rows.tolist()):
            choices = [list(self._stored[row].values()) for row in rows.tolist()]
            return self._read([places[rng.integers(len(places))] for places in choices])
        return self._compute([self.images.views.training_view(self.images[row], rng) for row in rows.tolist()])

    def _path(self, chunk: Sequence[View]) -> Path:
        views = self.images.views.settings.model_dump()
        contents = [(self.images.digests[row], number) for row, number in chunk]
        return self._cache.path("features", self.fingerprint, views, str(self._dtype), contents)

    def _records(self, chunk: Sequence[View], advance: Callable[[float], None]) -> Iterator[bytes]:
        for start in range(0, len(chunk), self.batch_size):
            features = self._as_stored(self._compute([self._pixels(view) for view in chunk[start:][: self.batch_size]]))
            yield from (record.tobytes() for record in features.cpu().flatten(1).view(torch.uint8).numpy())
            advance(len(features))

    def _pixels(self, view: View) -> np.ndarray:
        row, number = view
        if number == 0:
            return self.images.views.evaluation_view(self.images[row])
        # Seeded by the image and not by the run, so that runs with different seeds share the cache.
        rng = np.random.default_rng([int(self.images.digests[row], 16), number])
        return self.images.views.training_view(self.images[row], rng)

    @torch.no_grad()
    def _compute(self, pixels: list[np.ndarray]) -> Tensor:
        with self.runtime.autocast():
            return self._front(torch.from_numpy(np.stack(pixels)).to(self.runtime.device))

    def _as_stored(self, features: Tensor) -> Tensor:
        """With the channels last."""
        return (features.permute(0, 2, 3, 1) if features.ndim == 4 else features).to(self._dtype).contiguous()

    def _read(self, places: list[tuple[RecordFile, int]]) -> Tensor:
        records = [torch.frombuffer(file.read(index), dtype=self._dtype) for file, index in places]
        features = torch.stack(records).unflatten(1, self._shape).to(self.runtime.device)
        return features.permute(0, 3, 1, 2) if features.ndim == 4 else features


def batch_size_for(views: Views) -> int:
    """How many images to pass through a network at once, outside a training step."""
    return max(4, _PIXELS_IN_A_BATCH // (views.height * views.width))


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
