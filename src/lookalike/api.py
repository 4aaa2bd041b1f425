"""The public functions, and the model object."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lookalike.models.network import Network
from lookalike.workflows import train as training
from lookalike.workflows.embed import embed_files, open_network
from lookalike.workflows.options import TrainOptions


class Model:
    """A trained model. Get one from `lookalike.train` or `lookalike.load`."""

    def __init__(self, network: Network) -> None:
        self._network = network

    @property
    def classes(self) -> list[str]:
        """The classes that it was trained on."""
        return list(self._network.description.classes)

    @property
    def subspace_sizes(self) -> list[int]:
        """The subspaces lie side by side in an embedding, in this order."""
        return list(self._network.rest.sizes)

    def embed(self, paths: Iterable[str | Path] | str | Path) -> np.ndarray:
        """One row for each image: float32 (N, D) of unit length, so that a dot product is a similarity."""
        paths = [paths] if isinstance(paths, str | Path) else paths
        return embed_files(self._network, [Path(path).expanduser() for path in paths])

    def __repr__(self) -> str:
        method, backbone = self._network.description.method, self._network.description.architecture.name
        return f"<lookalike.Model: {method} on {backbone}, subspaces {self.subspace_sizes}>"


def train(
    data: str | Path | None = None,
    out: str | Path | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    **options: Any,
) -> Model:
    """Train on a folder or a table, write the run to the folder `out`, and return the model.

    `options` are those of `lookalike train`, with underscores: `method="adsl"`, `label="dx"`, `minutes=5`.
    `settings` reaches any key of `config.toml`: `{"optimiser.weight_decay": 0.01}`.
    """
    if out is None:
        raise TypeError("train() needs `out`, the folder to write the run to")
    parsed = TrainOptions(**options)
    return load(training.train(data, out, parsed, settings).path, device=parsed.device)


def load(path: str | Path, *, device: str | None = None) -> Model:
    """Open a run, or its `model/` folder alone. This needs no network."""
    return Model(open_network(path, device))
