"""Opening a run's model for commands that work on its records, and that seldom or never need its network."""

from functools import cached_property

import numpy as np

from lookalike.api.opening import open_encoder
from lookalike.errors import LookalikeError
from lookalike.gallery.store import Gallery
from lookalike.inference.backend import Backend, ImageOutputs
from lookalike.inference.description import Subspaces
from lookalike.inference.encoder import Encoder
from lookalike.inference.graph import SavedNetwork, StoredGraph
from lookalike.inference.model_folder import DESCRIPTION_FILE, model_folder, read_description
from lookalike.storage.run_folder import RunFolder


def deferred_encoder(run: RunFolder, device: str = "cpu") -> Encoder:
    """Return an encoder that loads its network only if it is given an image."""
    return Encoder(_DeferredBackend(run, device))


class _DeferredBackend:
    """Describes a model from the run's files.

    Without a graph, only PyTorch can work out the model's identity. The identity that the gallery records then stands
    in for it, and is checked if the network is loaded after all. A run with neither has an empty identity.
    """

    def __init__(self, run: RunFolder, device: str) -> None:
        self._folder, self._device = model_folder(run.path), device
        self.description, self._layout = read_description(self._folder)
        if stored := StoredGraph.read(self._folder, SavedNetwork.read(self._folder, DESCRIPTION_FILE)):
            self.identity: str = stored.facts["identity"]
        else:
            self.identity = Gallery.model_of(run.gallery) if Gallery.exists(run.gallery) else ""

    @property
    def subspaces(self) -> Subspaces:
        return Subspaces.of(self.description, self._layout["sizes"], self._layout["weights"])

    @property
    def precision(self) -> str:
        return self._loaded.precision

    @property
    def batch_size(self) -> int:
        return self._loaded.batch_size

    def run(self, pixels: np.ndarray, positions: bool = False, as_searched: bool = True) -> ImageOutputs:
        return self._loaded.run(pixels, positions, as_searched)

    @cached_property
    def _loaded(self) -> Backend:
        backend = open_encoder(self._folder, self._device).backend
        if backend.identity != self.identity:
            raise LookalikeError(
                f"The gallery beside {self._folder} holds the vectors of another model. Move the gallery away, and "
                "fill a new one with `lookalike index`."
            )
        return backend
