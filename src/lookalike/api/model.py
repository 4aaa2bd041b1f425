"""The model object, and the two ways to get one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from torch import nn

from lookalike.api.arguments import AnyPath, options_from
from lookalike.api.segmentation import Segmentation
from lookalike.commands.cluster import cluster
from lookalike.commands.explain import explain_files
from lookalike.evaluation.run_predictor import RunPredictor
from lookalike.explain.explanation import Explanation
from lookalike.gallery.prediction import Answer
from lookalike.models.backbones.own_module import remember
from lookalike.models.encoder import Encoder
from lookalike.models.saving import open_encoder
from lookalike.planning.options import DEFAULT_LEVEL, ColumnOptions, TrainOptions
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
        return self._network.subspaces.sizes

    @property
    def subspace_names(self) -> list[str]:
        """In the same order. By default `diagnosis`, which tells the classes apart, and `appearance`."""
        return self._network.subspaces.names

    def embed(self, paths: Iterable[AnyPath] | AnyPath, appearance: float | None = None) -> np.ndarray:
        """Turn images into vectors of unit length, so that a dot product is a similarity.

        Args:
            paths: One image file, or several.
            appearance: The share of the similarity, 0 to 1, that is looks and not diagnosis; by default the model's.

        Returns:
            float32 (N, D), one row for each image, in their order.
        """
        subspaces = self._network.subspaces
        scales = np.sqrt(subspaces.scales(subspaces.shares(appearance=appearance)))
        return self._encoder.embed_files(_paths(paths)) * scales

    def predict(self, images: Iterable[AnyPath] | AnyPath, *, level: float = DEFAULT_LEVEL) -> Answer:
        """Give each class a probability that is calibrated on validation, and name those that cannot be ruled out.

        Args:
            images: One image file, or several.
            level: How often the differential holds the true class, for each class.

        Returns:
            The probabilities and the differential of each image, in their order, and what they rest on.
        """
        return self._predictor.answer(self._encoder.encode_all(_paths(images)), level)

    def explain(
        self,
        a: AnyPath,
        b: AnyPath,
        *,
        out: AnyPath | None = None,
        overwrite: bool = False,
        appearance: float | None = None,
    ) -> Explanation:
        """Show why two images are alike.

        Args:
            a: An image file.
            b: The one to compare it with.
            out: Also draw the maps, to this `.png`, `.jpg`, `.pdf` or `.svg` file.
            overwrite: Replace an existing `out`.
            appearance: The share of the similarity that is looks, as in `search`.

        Returns:
            The similarity, and the shares of it that each subspace and each region has.
        """
        first, second = _paths([a, b])
        return explain_files(
            self._encoder, first, second, _paths(out)[0] if out else None, overwrite, self._run.hides_names, appearance
        )

    def index(
        self,
        data: AnyPath,
        *,
        label: str | None = None,
        group: str | None = None,
        split: str | None = None,
        image_column: str | None = None,
        images: AnyPath | None = None,
        join: AnyPath | None = None,
        join_on: str | None = None,
        keep_columns: Sequence[str] | str = (),
        folder_labels: bool | None = None,
        prune: bool = False,
        dry_run: bool = False,
        cache_dir: AnyPath | None = None,
    ) -> dict[str, Any]:
        """Add new and changed images to the run's gallery. They need no labels.

        The run's own label, group and kept columns apply wherever `data` has them too.

        Args:
            data: A folder of images, or a table.
            label: The table's column of classes, or its one-hot columns with commas between them.
            group: The column of patients, lesions or studies. `"PatientID"` is hashed, and may be DICOM's.
            split: The column that says train, val or test. `"none"` ignores any given split.
            image_column: The column of paths or ids, if several could be meant.
            images: The folder of the table's images, if they do not lie beside it.
            join: A second table, for columns that the first lacks.
            join_on: The column that links the two tables, or `"FIRST=SECOND"` if its names differ.
            keep_columns: Further columns for the gallery to keep, to show and filter by: `["age", "sex"]` or
                `"age,sex"`.
            folder_labels: Whether the folders' names are labels; by default only those that are known classes.
            prune: Also erase the cases that have vanished from `data`, from the cache too.
            dry_run: Only say what would change.
            cache_dir: The cache to erase pruned cases from, if the run did not use the usual one.

        Returns:
            The paths that were `added`, `updated` and `removed`, and how many are `unchanged`.
        """
        from lookalike.commands.index import index

        settings = options_from(ColumnOptions, locals()).data_settings(data, keep_columns=keep_columns)
        return asdict(index(self._run, self._encoder, settings, prune, dry_run, folder_labels, cache_dir))

    def remove(
        self,
        *,
        groups: Iterable[str | int] | str | int = (),
        cases: Iterable[AnyPath] | AnyPath = (),
        dry_run: bool = False,
        cache_dir: AnyPath | None = None,
    ) -> dict[str, Any]:
        """Erase patients or images from the run and from the cache, along with any copies of their pictures.

        The run's pages and plots that may show them are deleted. The weights, and your own files, stay as they are.

        Args:
            groups: Patients or lesions. A patient's own id finds its hashed form.
            cases: Paths of images. The files need no longer exist.
            dry_run: Only say what would go.
            cache_dir: The cache to erase them from, if the run did not use the usual one.

        Returns:
            The paths that were `removed`, the `copies` among them, the run's files that were `deleted`, and how many
            of the images the weights were `trained_on` and `validated_on`.

        Raises:
            LookalikeError: If the run does not know one of the names. Nothing is removed then.
        """
        from lookalike.commands.remove import remove

        names = groups if isinstance(groups, Iterable) and not isinstance(groups, str) else [groups]
        return asdict(remove(self._run, self._encoder, list(map(str, names)), _paths(cases), dry_run, cache_dir))

    def search(
        self,
        queries: Iterable[AnyPath] | AnyPath,
        k: int = 10,
        *,
        where: Sequence[str] | str = (),
        exclude_group: str | int | None = None,
        one_per_group: bool = False,
        weights: Iterable[float] | None = None,
        appearance: float | None = None,
        box: Iterable[float] | None = None,
        exact: bool = False,
        exclude_own_group: bool = False,
        each_class: bool = False,
        level: float = DEFAULT_LEVEL,
        out: AnyPath | None = None,
        overwrite: bool = False,
    ) -> list[dict[str, Any]]:
        """Find the most similar cases in the run's gallery.

        Args:
            queries: One image file or folder of images, or several.
            k: How many cases to find for each image.
            where: Filters on the label, the group or a kept column, such as `"sex=female"`, `"label!=nv"` or
                `"age>=50"`.
            exclude_group: Leave out this patient or lesion.
            one_per_group: Give only the nearest image of each group.
            weights: How much each subspace counts, such as `[1, 0, 2]`. Appearance's weight may be left out.
            appearance: The share of the similarity, 0 to 1, that is looks and not diagnosis; by default the model's.
            box: Search by this part of the query: left, top, right and bottom, in pixels or as fractions up to 1.
            exact: Do not use the approximate index of a large gallery.
            exclude_own_group: Where a query is one of the gallery's images, leave it out together with its group.
            each_class: Give the `k` nearest cases of each class in the query's differential, the likeliest class
                first. Each row then has its class's `probability`.
            level: That of the differential, as in `predict`.
            out: Also draw the queries beside their cases, to this `.png`, `.jpg`, `.pdf` or `.svg` file.
            overwrite: Replace an existing `out`.

        Returns:
            One row for each match, best first within each query: its `query`, `path`, `similarity`, `label`, `group`
                and kept `columns`. Each row also has the neighbours' `vote` and its `vote_share`, and whether the query
                is `unfamiliar`.
        """
        from lookalike.commands.search import search
        from lookalike.gallery.search import SearchOptions

        options = SearchOptions(
            k=k,
            where=[where] if isinstance(where, str) else where,
            exclude_group=None if exclude_group is None else str(exclude_group),
            one_per_group=one_per_group,
            weights=None if weights is None else list(weights),
            appearance=appearance,
            box=None if box is None else list(box),
            exact=exact,
            exclude_own_group=exclude_own_group,
            each_class=each_class,
            level=level,
        )
        return search(self._searcher, _paths(queries), options, _paths(out)[0] if out else None, overwrite)

    def cluster(
        self,
        data: AnyPath,
        k: int | None = None,
        *,
        out: AnyPath | None = None,
        label: str | None = None,
        group: str | None = None,
        split: str | None = None,
        image_column: str | None = None,
        images: AnyPath | None = None,
        join: AnyPath | None = None,
        join_on: str | None = None,
        overwrite: bool = False,
    ) -> list[dict[str, Any]]:
        """Sort images into clusters of similar ones. They need no labels.

        Args:
            data: A folder of images, or a table.
            k: How many clusters; by default the number with the best silhouette.
            out: Also write `clusters.csv` and a contact sheet for each cluster to this folder.
            label: The table's column of classes, or its one-hot columns with commas between them.
            group: The column of patients, lesions or studies. `"PatientID"` is hashed, and may be DICOM's.
            split: The column that says train, val or test. `"none"` ignores any given split.
            image_column: The column of paths or ids, if several could be meant.
            images: The folder of the table's images, if they do not lie beside it.
            join: A second table, for columns that the first lacks.
            join_on: The column that links the two tables, or `"FIRST=SECOND"` if its names differ.
            overwrite: Replace the clusters in `out`.

        Returns:
            Each image's `path`, its `cluster`, from 1 for the largest, and its `similarity` to that cluster's centre.
        """
        settings = options_from(ColumnOptions, locals()).data_settings(data)
        return cluster(self._encoder, settings, k, _paths(out)[0] if out else None, overwrite)

    @cached_property
    def segment(self) -> Segmentation:
        """Masks from class labels: `.train`, `.mask`, `.probability`, `.predict`, `.evaluate` and `.compare`."""
        return Segmentation(self._run, str(self._network.device))

    @cached_property
    def _predictor(self) -> RunPredictor:
        return RunPredictor(self._run, self._encoder)

    @cached_property
    def _searcher(self) -> "Searcher":
        # Imported late, since LanceDB is slow to load and is not safe in a process that forks.
        from lookalike.gallery.search import Searcher

        return Searcher(self._run, self._encoder, self._predictor.answer)

    def __repr__(self) -> str:
        method, backbone = self._network.description.method, self._network.description.architecture.name
        return f"<lookalike.Model: {method} on {backbone}, subspaces {self.subspace_sizes}>"


def train(
    data: AnyPath | None = None,
    out: AnyPath | None = None,
    *,
    label: str | None = None,
    group: str | None = None,
    split: str | None = None,
    image_column: str | None = None,
    images: AnyPath | None = None,
    join: AnyPath | None = None,
    join_on: str | None = None,
    keep_columns: Sequence[str] | str | None = None,
    hide_names: bool | None = None,
    unseen_classes: bool | None = None,
    split_from: AnyPath | None = None,
    window: Sequence[float] | str | None = None,
    method: str | None = None,
    recipe: Literal["default", "paper"] | None = None,
    backbone: AnyPath | nn.Module | None = None,
    pretrained: bool | None = None,
    stage: int | None = None,
    frozen: int | None = None,
    image_size: int | Sequence[int] | str | None = None,
    dim: int | None = None,
    subspaces: int | None = None,
    splitting: bool | None = None,
    head: str | None = None,
    objective: str | None = None,
    schedule: str | None = None,
    loss: str | None = None,
    miner: str | None = None,
    learning_rate: float | None = None,
    minutes: float | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    refit: bool | None = None,
    seed: int | None = None,
    device: str | None = None,
    tensorboard: bool | None = None,
    config: AnyPath | None = None,
    settings: Mapping[str, Any] | None = None,
    cache_dir: AnyPath | None = None,
    resume: bool = False,
    overwrite: bool = False,
) -> Model:
    """Train a model on labelled images, as `lookalike train` does.

    An argument overrules `settings`, which overrule `config`, which overrules the recipe. What is left at `None`
    everywhere is worked out from the data, the hardware and the time, and recorded in the run's `config.toml`.

    Args:
        data: A folder with a subfolder for each class, or a table. It may be left out with `config` or `resume`.
        out: The folder to write the run to. Required.
        label: The table's column of classes, or its one-hot columns with commas between them.
        group: The column of patients, lesions or studies. A group is never split, and never retrieves itself.
            `"PatientID"` is hashed, and may be DICOM's.
        split: The column that says train, val or test. `"none"` ignores any given split.
        image_column: The column of paths or ids, if several could be meant.
        images: The folder of the table's images, if they do not lie beside it.
        join: A second table, for columns that the first lacks.
        join_on: The column that links the two tables, or `"FIRST=SECOND"` if its names differ.
        keep_columns: Further columns for the gallery to keep, to show and filter by: `["age", "sex"]` or `"age,sex"`.
        hide_names: Keep file names and group ids out of the report and the web page.
        unseen_classes: Train on the first half of the classes, and test on the second.
        split_from: A run whose split to keep for the images that it had.
        window: The centre and width of the values to show, such as `(40, 400)`, for DICOM and deep grey images.
        method: auto (the default), adsl, dsl, dcml, a-grouping, diva, single or classifier.
        recipe: `"default"` fits the hardware and the time; `"paper"` is the published setting.
        backbone: A timm name, a hub name such as `"facebook/dinov2-small"`, a folder of weights, or your own module
            from (B, 3, H, W) to a feature map. The module itself is left as it is.
        pretrained: Start from published weights (the default), not random ones.
        stage: Cut the backbone after this stage or block; 0 keeps all.
        frozen: How many stages to freeze and cache.
        image_size: What the network sees: `224`, or height and width as `(168, 224)` or `"168x224"`.
        dim: The size of the embedding.
        subspaces: How many subspaces there are at the start.
        splitting: Whether adsl and dsl may add subspaces.
        head: average, gate, query, mask, channel, separate, or your own `"module:Class"`.
        objective: metric, proxy, classifier, diva, or your own `"module:Class"`.
        schedule: fixed, clustered, dynamic, or your own `"module:Class"`.
        loss: supcon, margin, triplet, contrastive, binomial, or any loss of pytorch-metric-learning.
        miner: distance-weighted, semi-hard, random, or any miner of pytorch-metric-learning.
        learning_rate: Adam's rate for the new layers.
        minutes: The time for the whole call; 14 by default.
        epochs: Train for this many passes over the data, in place of a time.
        steps: Train for this many batches, in place of a time.
        refit: Afterwards train again on train plus val, replaying the choices that validation made.
        seed: Seeds the training. The split stays the same.
        device: `"cpu"`, `"cuda"` or `"mps"`; by default the best that is present.
        tensorboard: Also log the history to the run's `tensorboard/` folder.
        config: A TOML file of settings, such as a run's `config.toml`.
        settings: Any keys of `config.toml`, such as `{"optimiser.weight_decay": 0.01}`.
        cache_dir: Where decoded images and features are kept; by default `LOOKALIKE_CACHE`, or the user's cache folder.
        resume: Continue an interrupted run from its last checkpoint.
        overwrite: Replace an existing run.

    Returns:
        The trained model. Fill its gallery with `Model.index` before you search.
    """

    from lookalike.commands import train as training

    if out is None:
        raise TypeError("train() needs `out`, the folder to write the run to")
    backbone = remember(backbone) if isinstance(backbone, nn.Module) else backbone
    parsed = options_from(TrainOptions, locals())
    return load(training.train(data, out, parsed, settings).path, device=parsed.device)


def load(path: AnyPath, *, device: str | None = None, backbone: nn.Module | None = None) -> Model:
    """Open a trained model. This makes no connection.

    Args:
        path: A run, or its `model/` folder alone, which has no gallery to search.
        device: `"cpu"`, `"cuda"` or `"mps"`; by default the best that is present.
        backbone: If the model was trained on a module of your own, one like it. Its weights do not matter.

    Returns:
        The model, on that device.
    """
    if backbone is not None:
        remember(backbone)
    return Model(open_encoder(path, device), RunFolder(Path(path).expanduser().absolute()))


def _paths(paths: Iterable[AnyPath] | AnyPath) -> list[Path]:
    return [Path(path).expanduser() for path in ([paths] if isinstance(paths, str | Path) else paths)]
