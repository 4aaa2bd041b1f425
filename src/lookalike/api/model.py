"""The model object, and the two ways to get one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lookalike.api.segmentation import AnyPath, Segmentation
from lookalike.commands.cluster import cluster
from lookalike.commands.explain import explain_files
from lookalike.explain.explanation import Explanation
from lookalike.models.encoder import Encoder
from lookalike.models.saving import open_encoder
from lookalike.planning.options import ColumnOptions, TrainOptions
from lookalike.storage.run_folder import RunFolder

if TYPE_CHECKING:
    from lookalike.gallery.search import Searcher


class Model:
    """A trained model. Get one from `lookalike.train` or `lookalike.load`."""

    def __init__(self, encoder: Encoder, run: RunFolder) -> None:
        self._encoder, self._network, self._run = encoder, encoder.network, run

    @property
    def classes(self) -> list[str]:
        """The classes that it was trained on."""
        return list(self._network.description.classes)

    @property
    def subspace_sizes(self) -> list[int]:
        """The subspaces lie side by side in an embedding, in this order."""
        return list(self._network.trainable.sizes)

    def embed(self, paths: Iterable[AnyPath] | AnyPath) -> np.ndarray:
        """One row for each image: float32 (N, D) of unit length, so that a dot product is a similarity."""
        return self._encoder.embed_files(_paths(paths))

    def explain(self, a: AnyPath, b: AnyPath, *, out: AnyPath | None = None, overwrite: bool = False) -> Explanation:
        """Why the two images are alike, in shares that sum to their similarity. With `out`, also as a picture."""
        first, second = _paths([a, b])
        return explain_files(
            self._encoder, first, second, _paths(out)[0] if out else None, overwrite, self._run.hides_names
        )

    def index(
        self,
        data: AnyPath,
        *,
        keep_columns: Sequence[str] = (),
        folder_labels: bool | None = None,
        prune: bool = False,
        dry_run: bool = False,
        **columns: Any,
    ) -> dict[str, Any]:
        """Add new and changed images to the run's gallery. `columns` are `label`, `group`, `image_column`, `images`."""
        from lookalike.commands.index import index

        settings = ColumnOptions(**columns).data_settings(data, keep_columns=keep_columns)
        return asdict(index(self._run, self._encoder, settings, prune, dry_run, folder_labels))

    def search(
        self,
        queries: Iterable[AnyPath] | AnyPath,
        k: int = 10,
        *,
        where: Sequence[str] | str = (),
        exclude_group: str | None = None,
        one_per_group: bool = False,
        weights: Sequence[float] | None = None,
        box: Sequence[float] | None = None,
        exact: bool = False,
    ) -> list[dict[str, Any]]:
        """The gallery's nearest cases to images or folders, as the rows that `lookalike search --json` prints."""
        from lookalike.commands.search import search
        from lookalike.gallery.search import SearchOptions

        options = SearchOptions(
            k=k,
            where=[where] if isinstance(where, str) else where,
            exclude_group=None if exclude_group is None else str(exclude_group),
            one_per_group=one_per_group,
            weights=None if weights is None else list(weights),
            box=None if box is None else list(box),
            exact=exact,
        )
        return search(self._searcher, _paths(queries), options)

    def cluster(
        self,
        data: AnyPath,
        k: int | None = None,
        *,
        out: AnyPath | None = None,
        overwrite: bool = False,
        **columns: Any,
    ) -> list[dict[str, Any]]:
        """Each image's `path`, `cluster` and `similarity` to its centre. With `out`, also a CSV file and sheets."""
        settings = ColumnOptions(**columns).data_settings(data)
        return cluster(self._encoder, settings, k, _paths(out)[0] if out else None, overwrite)

    @cached_property
    def segment(self) -> Segmentation:
        """Masks from class labels: `.train`, `.mask`, `.probability`, `.predict`, `.evaluate` and `.compare`."""
        return Segmentation(self._run, str(self._network.device))

    @cached_property
    def _searcher(self) -> "Searcher":
        # Imported late, since LanceDB is slow to load and is not safe in a process that forks.
        from lookalike.gallery.search import Searcher

        return Searcher(self._run, self._encoder)

    def __repr__(self) -> str:
        method, backbone = self._network.description.method, self._network.description.architecture.name
        return f"<lookalike.Model: {method} on {backbone}, subspaces {self.subspace_sizes}>"


def train(
    data: AnyPath | None = None,
    out: AnyPath | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    **options: Any,
) -> Model:
    """Train on a folder or a table, write the run to the folder `out`, and return the model.

    `options` are those of `lookalike train`, with underscores: `method="adsl"`, `label="dx"`, `minutes=5`.
    `settings` reaches any key of `config.toml`: `{"optimiser.weight_decay": 0.01}`.
    """
    from lookalike.commands import train as training

    if out is None:
        raise TypeError("train() needs `out`, the folder to write the run to")
    parsed = TrainOptions(**options)
    return load(training.train(data, out, parsed, settings).path, device=parsed.device)


def load(path: AnyPath, *, device: str | None = None) -> Model:
    """Open a run, or its `model/` folder alone, which has no gallery. This needs no network."""
    return Model(open_encoder(path, device), RunFolder(Path(path).expanduser().absolute()))


def _paths(paths: Iterable[AnyPath] | AnyPath) -> list[Path]:
    return [Path(path).expanduser() for path in ([paths] if isinstance(paths, str | Path) else paths)]
