"""Embedding the images of a data set, through the caches."""

from collections.abc import Iterator

import numpy as np

from lookalike.console import progress_bar
from lookalike.data.image_cache import ImageCache
from lookalike.models.front import fingerprint
from lookalike.models.network import Network
from lookalike.storage.cache import Cache
from lookalike.training.devices import Runtime
from lookalike.training.inference import embeddings
from lookalike.training.inputs import Inputs, plain_views


def embed_rows(network: Network, images: ImageCache, rows: np.ndarray, runtime: Runtime, cache: Cache) -> np.ndarray:
    """Unit vectors (N, D). They are computed in float32, and so are those of `Model.embed`."""
    inputs = Inputs(images, network.front, runtime.exact(), cache)
    inputs.store(plain_views(rows), "Features")
    with progress_bar("Embedding", len(rows)) as advance:
        return embeddings(network.rest, inputs, rows, advance)


def embed_untrained(
    network: Network, images: ImageCache, rows: np.ndarray, runtime: Runtime, cache: Cache
) -> np.ndarray:
    """The same for the baseline, whose vectors are worth keeping, since every run on these data needs them."""

    def records() -> Iterator[bytes]:
        inputs = Inputs(images, network.front, runtime.exact(), cache)
        inputs.store(plain_views(rows), "Features")
        # The features are the model's, but the long remainder of the backbone runs at the quick precision.
        inputs.runtime = runtime
        with progress_bar("The untrained backbone", len(rows)) as advance:
            yield from (vector.tobytes() for vector in embeddings(network.rest, inputs, rows, advance))

    identity = fingerprint(network, network.description.model_dump_json(), runtime.precision)
    file = cache.fill(cache.path("untrained", identity, [images.digests[row] for row in rows]), records())
    return np.stack([np.frombuffer(file.read(index), np.float32) for index in range(len(rows))])
