"""The one way from images to vectors, for validation, evaluation, the gallery, explanations and the server alike."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lookalike.console import progress_bar
from lookalike.data.batches import read_pictures
from lookalike.data.cache.images import ImageCache
from lookalike.data.dataset import Dataset
from lookalike.data.images.held import AnyImage
from lookalike.models.devices import Precision, Runtime
from lookalike.models.feature_cache import FeatureCache, plain_views
from lookalike.models.frozen_stages import fingerprint
from lookalike.models.network import Network
from lookalike.models.trainable_stages import Output
from lookalike.storage.cache import Cache, key_of
from lookalike.storage.records import Records

_BATCHES_IN_A_FILE = 128


@dataclass(frozen=True)
class Encoded:
    vectors: np.ndarray
    """(N, D), of unit length."""
    appearances: np.ndarray
    """(N, C): the mean of the frozen or middle features, by which a probe predicts and odd images are told."""

    def __getitem__(self, rows: slice | np.ndarray) -> "Encoded":
        return Encoded(self.vectors[rows], self.appearances[rows])

    @classmethod
    def joining(cls, parts: Iterable["Encoded"]) -> "Encoded":
        parts = list(parts)
        return cls(
            np.concatenate([part.vectors for part in parts]), np.concatenate([part.appearances for part in parts])
        )


class Encoder:
    """A network in evaluation mode. All its methods end in `output`."""

    def __init__(self, network: Network, precision: Precision = "float32") -> None:
        """`precision` is that of the trainable stages. The frozen ones always run in float32 here."""
        self.network, self.views = network, network.views
        self.runtime = Runtime(network.device, precision)

    @cached_property
    def identity(self) -> str:
        """Equal for two networks that embed alike."""
        views, subspaces = self.views.settings, self.network.subspaces
        facts = views.image_size, views.evaluation, subspaces.sizes, subspaces.weights, *(views.window or ())
        return fingerprint(self.network, *facts)

    @torch.no_grad()
    def frozen_features(self, images: Sequence[Image.Image]) -> Tensor:
        """(B, C, h, w) or (B, tokens, C), for the evaluation views of images that `Views.reduce` has shrunk."""
        pixels = np.stack([self.views.evaluation_view(image) for image in images])
        with self.runtime.exact().autocast():
            return self.network.frozen(self.runtime.send(pixels))

    @torch.no_grad()
    def output(self, frozen_features: Tensor) -> Output:
        with self.runtime.autocast():
            return self.network.eval().output(frozen_features)

    def encode(self, frozen_features: Tensor) -> Encoded:
        output = self.output(frozen_features)
        if output.middle_mean is not None and (self.network.frozen.is_empty or self.network.has_channels_last):
            appearances = output.middle_mean
        elif self.network.frozen.is_empty:
            appearances = output.feature
        elif self.network.has_channels_last and self.network.description.backbone.by_blocks:
            # The galleries of a model of 0.1.0, which is never `by_blocks`, hold the mean over the other axes.
            appearances = frozen_features.float().mean(dim=(1, 2))
        else:
            appearances = frozen_features.float().mean(dim=(2, 3) if frozen_features.ndim == 4 else 1)
        return Encoded(output.joined(self.network.subspaces.weights).cpu().numpy(), appearances.cpu().numpy())

    def encode_images(self, images: Sequence[Image.Image]) -> Encoded:
        return self.encode(self.frozen_features(images))

    def encode_files(self, paths: Sequence[AnyImage], skipped: dict[str, str] | None = None) -> Iterator[Encoded]:
        """A batch at a time. An unreadable file is an error, unless `skipped` is there to note it in."""
        with progress_bar("Embedding", len(paths)) as advance:
            for batch in read_pictures(self.views, paths, skipped):
                yield self.encode_images([picture.reduced for picture in batch])
                advance(len(batch))

    def embed_files(self, paths: Sequence[AnyImage], skipped: dict[str, str] | None = None) -> np.ndarray:
        """The vectors alone: (N, D)."""
        none = np.empty((0, sum(self.network.subspaces.sizes)), np.float32)
        return np.concatenate([none, *(batch.vectors for batch in self.encode_files(paths, skipped))])

    def encode_all(self, paths: Sequence[AnyImage], skipped: dict[str, str] | None = None) -> Encoded:
        if batches := list(self.encode_files(paths, skipped)):
            return Encoded.joining(batches)
        return self.encode_images([Image.new("RGB", (1, 1))])[:0]  # No rows, of the right widths.

    def embed_dataset(self, dataset: Dataset) -> np.ndarray:
        """A row for each sample. Unreadable ones move to `dataset.skipped`."""
        vectors = self.embed_files([sample.path for sample in dataset.samples], dataset.skipped)
        dataset.drop_skipped()
        return vectors

    def cached_features(self, images: ImageCache, rows: np.ndarray, cache: Cache) -> FeatureCache:
        features = FeatureCache(images, self.network.frozen, self.runtime.exact(), cache)
        features.store(plain_views(rows), "Features")
        return features

    def encode_rows(self, images: ImageCache, rows: np.ndarray, cache: Cache) -> Encoded:
        """Some of a data set's images, through the caches."""
        keys = (key_of(images.digests[row]) for row in rows)
        records = Records(cache, "embeddings", [self.identity, self.runtime.precision], keys)

        def make(places: np.ndarray) -> Iterator[tuple[bytes, str]]:
            digests = (images.digests[row] for row in rows[places])
            for encoded in map(self.encode, features.batches(rows[places])):
                yield from ((row.tobytes(), next(digests)) for row in np.hstack([encoded.vectors, encoded.appearances]))
                advance(len(encoded.vectors))

        if len(missing := records.missing()):
            features = self.cached_features(images, rows[missing], cache)
            title = "Embedding" if self.network.description.head else "The untrained backbone"
            with progress_bar(title, len(missing)) as advance:
                records.fill(records.gaps(_BATCHES_IN_A_FILE * features.batch_size), make)
            cache.make_room(0)
        table = np.stack([np.frombuffer(records.read(place), np.float32) for place in range(len(rows))])
        return Encoded(*(part.copy() for part in np.hsplit(table, [sum(self.network.subspaces.sizes)])))
