"""Embedding images: those of a data set through the caches, and any others as they come."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from lookalike.console import progress_bar
from lookalike.data.cache.images import ImageCache
from lookalike.data.images.pictures import Picture, in_parallel, read_picture
from lookalike.data.images.reader import UnreadableImage
from lookalike.data.views import Views
from lookalike.models.devices import Runtime
from lookalike.models.encoder import Encoded, encode
from lookalike.models.feature_cache import FeatureCache, batch_size_for, plain_views
from lookalike.models.frozen_stages import fingerprint
from lookalike.models.network import Network
from lookalike.storage.cache import Cache


def encode_rows(network: Network, images: ImageCache, rows: np.ndarray, runtime: Runtime, cache: Cache) -> Encoded:
    """The front always runs in float32. So does the rest if `runtime` says so, and the vectors are `Model.embed`'s."""

    def records() -> Iterator[bytes]:
        inputs = FeatureCache(images, network.frozen, runtime.exact(), cache)
        inputs.store(plain_views(rows), "Features")
        title = "Embedding" if network.description.head else "The untrained backbone"
        with progress_bar(title, len(rows)) as advance:
            for batch in inputs.batches(rows):
                with runtime.autocast():
                    encoded = encode(network, batch)
                yield from (row.tobytes() for row in np.hstack([encoded.vectors, encoded.appearances]))
                advance(len(batch))

    key = identity(network), runtime.precision, [images.digests[row] for row in rows]
    file = cache.fill(cache.path("embeddings", *key), records())
    table = np.stack([np.frombuffer(file.read(index), np.float32) for index in range(len(rows))])
    return Encoded(*(part.copy() for part in np.hsplit(table, [sum(network.trainable.sizes)])))


def identity(network: Network) -> str:
    """Equal for two networks that embed alike."""
    views, trainable = network.description.views, network.trainable
    return fingerprint(
        network, views.image_size, views.evaluation, trainable.sizes, trainable.weights, *(views.window or ())
    )


def read_pictures(views: Views, paths: Sequence[Path], skipped: dict[str, str] | None) -> Iterator[list[Picture]]:
    """In batches. An unreadable file is an error, unless `skipped` is there to note it in."""

    def read(path: Path) -> Picture | UnreadableImage:
        try:
            return read_picture(path, views)
        except UnreadableImage as error:
            return error

    def readable() -> Iterator[Picture]:
        for path, result in zip(paths, in_parallel(read, paths), strict=True):
            if isinstance(result, Picture):
                yield result
            elif skipped is None:
                raise result
            else:
                skipped[str(path)] = result.reason

    pictures = readable()
    while batch := list(islice(pictures, batch_size_for(views))):
        yield batch


def encode_pictures(network: Network, pictures: Sequence[Picture]) -> Encoded:
    return encode(network, network.frozen_features([picture.reduced for picture in pictures]))


def embed_files(network: Network, paths: Sequence[Path], skipped: dict[str, str] | None = None) -> np.ndarray:
    """Unit vectors (N, D) in float32."""
    vectors, done = np.empty((len(paths), sum(network.trainable.sizes)), np.float32), 0
    with progress_bar("Embedding", len(paths)) as advance:
        for batch in read_pictures(network.views, paths, skipped):
            vectors[done : done + len(batch)] = encode_pictures(network, batch).vectors
            done += len(batch)
            advance(len(batch))
    return vectors[:done]
