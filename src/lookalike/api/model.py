"""The model object, and the ways to get one without training.

PyTorch and LanceDB are imported only by the functions that need them.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from lookalike.api.arguments import (
    Data,
    as_path,
    data_path,
    optional_path,
    with_options,
)
from lookalike.api.embedding import cluster
from lookalike.api.explanation import explain_images
from lookalike.api.images import Concepts, Images, as_case_inputs, as_one_case_input, as_queries
from lookalike.api.results import DrawnExplanation, Matches, Rows, Scores
from lookalike.api.segmentation import Segmentation
from lookalike.config.options import DEFAULT_LEVEL, AnyPath, DataOptions, IndexOptions, data_settings
from lookalike.data.cases import CaseKind
from lookalike.data.views import ViewSettings, round_size
from lookalike.errors import LookalikeError
from lookalike.evaluation.run_predictor import RunPredictor
from lookalike.explain import Explanation
from lookalike.io.tables import is_frame
from lookalike.prediction.answer import Answer, joined_answers
from lookalike.settings import parse_settings, updated
from lookalike.storage.run_folder import RunFolder
from lookalike.storage.versions import read_json

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch import nn

    from lookalike.gallery.search import Searcher
    from lookalike.networks.encoder import TorchEncoder


class Model:
    """Get one from `lookalike.run`, `train`, `load` or `from_backbone`.

    An image is a path, a file's bytes, a PIL image, an array or a tensor. Several are a list, or a batch of four axes.
    A volume's file, a slide, and a list within the list are each one case. For a model of cases, so is a folder.
    """

    def __init__(self, encoder: "TorchEncoder", run: RunFolder | None) -> None:
        self._encoder, self._folder = encoder, run

    @property
    def path(self) -> Path:
        """The run or the `model/` folder that it was loaded from."""
        return self._run.path

    @property
    def metrics(self) -> Scores:
        """Those of the run's report, as `evaluate` returns them."""
        if not self._run.metrics.exists():
            raise LookalikeError(f"{self.path} has not been scored. Call `lookalike.evaluate`.")
        return Scores(read_json(self._run.metrics, "metrics"))

    @cached_property
    def module(self) -> "nn.Module":
        """A copy of the network, from uint8 (B, H, W, 3) to embeddings (B, D). Its `image_size` needs no resampling."""
        from lookalike.networks.encoder import EmbeddingModule

        return EmbeddingModule(copy.deepcopy(self._encoder.network))

    @property
    def classes(self) -> list[str]:
        """The classes or findings that it was trained on. Grades are in their order."""
        return list(self._encoder.description.classes)

    @property
    def subspace_sizes(self) -> list[int]:
        """The subspaces lie side by side in an embedding, in this order."""
        return self._encoder.subspaces.sizes

    @property
    def subspace_names(self) -> list[str]:
        """In the same order. By default `diagnosis`, which tells the classes apart, and `appearance`."""
        return self._encoder.subspaces.names

    def embed(self, paths: Images, appearance: float | None = None) -> np.ndarray:
        """Turn images into vectors of unit length, so that a dot product is a similarity.

        Args:
            paths: One image, or several.
            appearance: The share of the similarity, 0 to 1, that is looks and not diagnosis; by default the model's.

        Returns:
            float32 (N, D), one row for each image, in their order.
        """
        subspaces = self._encoder.subspaces
        scales = np.sqrt(subspaces.scales(subspaces.shares(appearance=appearance)))
        return self._encoder.embed_files(as_case_inputs(paths, self._cases)) * scales

    def predict(self, images: Images, *, level: float = DEFAULT_LEVEL, per_image: bool = False) -> Answer:
        """Give each class a probability that is calibrated on validation, and name those that cannot be ruled out.

        A model of single images scores each frame, slice or tile of a case, and rules out no class that some of them
        clearly show. The answer's `frames` name them.

        Args:
            images: One image, or several.
            level: How often the differential holds the true class, for each class.
            per_image: Give a row for each frame, slice or tile, with its `case` and its `number`.

        Returns:
            The probabilities and the differential of each image, in their order, and what they rest on.
        """
        chunks = self._predictor.answer_each(as_case_inputs(images, self._cases), None, level, per_image)
        return joined_answers([answer for answer, _ in chunks])

    def explain(
        self,
        a: Images,
        b: Images,
        *,
        out: AnyPath | None = None,
        overwrite: bool = False,
        appearance: float | None = None,
        more_like: Images | None = None,
        less_like: Images | None = None,
        concepts: Concepts | None = None,
    ) -> Explanation:
        """Show why two images are alike.

        Args:
            a: An image.
            b: The one to compare it with.
            out: Also draw the maps, to this `.png`, `.jpg`, `.pdf` or `.svg` file.
            overwrite: Replace an existing `out`.
            appearance: The share of the similarity that is looks, as in `search`.
            more_like: As in `search`, with `a` as the query.
            less_like: As in `search`.
            concepts: As in `search`.

        Returns:
            The similarity, and the shares of it that each subspace and each region has. A notebook draws it.
        """
        first, second = (
            as_one_case_input(a, "first image", self._cases),
            as_one_case_input(b, "second image", self._cases),
        )
        target, hides_names = optional_path(out), bool(self._folder and self._folder.hides_names)
        predictor = self._predictor if self._folder else None
        refine = None
        if any(given is not None for given in (more_like, less_like, concepts)):
            from lookalike.api.search import refinement_of
            from lookalike.gallery.search import SearchOptions

            refinement = refinement_of(self._encoder, more_like, less_like, concepts)
            refine = self._searcher.refiner(SearchOptions(appearance=appearance, refinement=refinement))
        why, plot = explain_images(
            self._encoder, predictor, first, second, target, overwrite, hides_names, appearance, refine
        )
        return DrawnExplanation.of(why, partial(_as_png, plot))

    @with_options
    def index(
        self,
        data: Data,
        *,
        folder_labels: bool | None = None,
        prune: bool = False,
        dry_run: bool = False,
        cache_dir: AnyPath | None = None,
        out: AnyPath | None = None,
        overwrite: bool = False,
        include_held_out: bool = False,
        **options: Unpack[IndexOptions],
    ) -> dict[str, Any]:
        """Add new and changed images to the run's gallery. They need no labels.

        The run's own label, group and kept columns apply wherever `data` has them too.

        Args:
            data: A folder of images, a table's file or a DataFrame.
            folder_labels: Whether the folders' names are labels; by default only those that are known classes.
            prune: Also erase the cases that have vanished from `data`, from the cache too.
            dry_run: Only say what would change.
            cache_dir: A further cache to erase pruned cases from, beside those that the run has on record.
            out: Make a new run there instead, from a copy of this model and these images alone. `load` opens it.
            overwrite: Replace an existing `out`.
            include_held_out: Also add the images of the run's validation and test splits, and their copies, which are
                otherwise kept out.

        Returns:
            The paths that were `added`, `updated` and `removed`, and how many are `unchanged`.
        """
        from lookalike.api.gallery import index, index_anew

        if prune and is_frame(data):
            raise LookalikeError("One DataFrame cannot be told from another, so prune needs a file. Or use `remove`.")
        if out and (prune or dry_run):
            raise LookalikeError("A new run has nothing to prune or to compare with. Leave out --prune and --dry-run.")
        with data_path(data, options) as source:
            settings = data_settings(source, options)
            if out:
                new = RunFolder(out)
                return asdict(index_anew(self._folder, self._encoder, settings, new, overwrite, folder_labels))
            return asdict(
                index(self._run, self._encoder, settings, prune, dry_run, folder_labels, cache_dir, include_held_out)
            )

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
            cache_dir: A further cache to erase them from, beside those that the run has on record.

        Returns:
            The paths that were `removed`, the `copies` among them, the run's files that were `deleted`, and how many
            of the images the weights were `trained_on` and `validated_on`.

        Raises:
            LookalikeError: If the run does not know one of the names. Nothing is removed then.
        """
        from lookalike.api.upkeep import remove

        names = groups if isinstance(groups, Iterable) and not isinstance(groups, str) else [groups]
        paths = [as_path(path) for path in ([cases] if isinstance(cases, str | Path) else cases)]
        return asdict(remove(self._run, self._encoder, list(map(str, names)), paths, dry_run, cache_dir))

    def search(
        self,
        queries: Images,
        k: int = 10,
        *,
        where: Sequence[str] | str = (),
        exclude_group: str | int | None = None,
        one_per_group: bool = False,
        weights: Iterable[float] | None = None,
        appearance: float | None = None,
        box: Iterable[float] | None = None,
        finding: str | None = None,
        more_like: Images | None = None,
        less_like: Images | None = None,
        concepts: Concepts | None = None,
        exact: bool = False,
        exclude_own_group: bool = False,
        each_class: bool = False,
        level: float = DEFAULT_LEVEL,
        out: AnyPath | None = None,
        overwrite: bool = False,
    ) -> Matches:
        """Find the most similar cases in the run's gallery.

        Args:
            queries: One image or folder of images, or several.
            k: How many cases to find for each image.
            where: Filters on the label, the group or a kept column, such as `"sex=female"`, `"label!=nv"` or
                `"age>=50"`.
            exclude_group: Leave out this patient or lesion.
            one_per_group: Give only the nearest image of each group.
            weights: How much each subspace counts, such as `[1, 0, 2]`. Appearance's weight may be left out.
            appearance: The share of the similarity, 0 to 1, that is looks and not diagnosis; by default the model's.
            box: Search by this part of the query: left, top, right and bottom, in pixels or as fractions up to 1.
            finding: Search by the regions of the query that speak for this finding. To allow only cases that have it,
                add `where="label=NAME"`.
            more_like: Images, or folders of them, to move the search towards.
            less_like: Those to move it away from. They are not found again.
            concepts: By name, a few examples of a trait and a strength from -1 to 1: `{"hair": ("hairy/", 0.5)}`.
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
                is `unfamiliar`. A case of many images has its best `parts`, and a tile its `slide` and `box`.
                The list has `to_frame()`, and a notebook draws it.
        """
        from lookalike.api.search import refinement_of, search
        from lookalike.gallery.search import SearchOptions

        options = SearchOptions(
            k=k,
            where=[where] if isinstance(where, str) else where,
            exclude_group=None if exclude_group is None else str(exclude_group),
            one_per_group=one_per_group,
            weights=None if weights is None else list(weights),
            appearance=appearance,
            box=None if box is None else list(box),
            finding=finding,
            exact=exact,
            exclude_own_group=exclude_own_group,
            each_class=each_class,
            level=level,
            refinement=refinement_of(self._encoder, more_like, less_like, concepts),
        )
        rows, plot = search(self._searcher, as_queries(queries, self._cases), options, optional_path(out), overwrite)
        return Matches(rows, lambda: _as_png(plot) if rows else None)

    def labels(self, *, out: AnyPath | None = None, overwrite: bool = False) -> Rows:
        """List the run's images with their labels, after the edits that were made in `serve --edit`.

        Args:
            out: Also write them to this `.csv` file, which `run` and `train` take.
            overwrite: Replace an existing `out`.

        Returns:
            A row for each file of the gallery and of the held-out splits: its `path` and `label`, any `group` and
                `case`, whether it was `edited`, and the kept columns.
        """
        from lookalike.api.gallery import labels

        return Rows(labels(self._run, self._encoder, optional_path(out), overwrite))

    @with_options
    def cluster(
        self,
        data: Data,
        k: int | None = None,
        *,
        out: AnyPath | None = None,
        overwrite: bool = False,
        **options: Unpack[DataOptions],
    ) -> Rows:
        """Sort images into clusters of similar ones. They need no labels.

        Args:
            data: A folder of images, a table's file or a DataFrame.
            k: How many clusters; by default the number with the best silhouette.
            out: Also write `clusters.csv` and a contact sheet for each cluster to this folder.
            overwrite: Replace the clusters in `out`.

        Returns:
            Each image's `path`, its `cluster`, from 1 for the largest, and its `similarity` to that cluster's centre.
        """
        with data_path(data, options) as source:
            settings = data_settings(source, options)
            return Rows(cluster(self._encoder, settings, k, optional_path(out), overwrite))

    @cached_property
    def segment(self) -> Segmentation:
        """Masks from class labels: `.train`, `.mask`, `.probability`, `.predict`, `.evaluate` and `.compare`."""
        return Segmentation(self._run, str(self._encoder.network.device))

    @property
    def _cases(self) -> CaseKind:
        return self._encoder.description.cases

    @property
    def _run(self) -> RunFolder:
        if self._folder is None:
            raise LookalikeError(
                "A backbone alone has no run, and so no gallery and no classes. Make one with `lookalike.run`."
            )
        return self._folder

    @cached_property
    def _predictor(self) -> RunPredictor:
        return RunPredictor(self._run, self._encoder)

    @cached_property
    def _searcher(self) -> "Searcher":
        # Imported late, since LanceDB is slow to load and is not safe in a process that forks.
        from lookalike.gallery.search import Searcher

        return Searcher(self._run, self._encoder, self._predictor)

    def __sklearn_clone__(self) -> "Model":
        """No fitting changes it, so that clones can share it."""
        return self

    def __getstate__(self) -> dict[str, Any]:
        """An open gallery cannot go to another process."""
        return {name: vars(self)[name] for name in ("_encoder", "_folder")}

    def __repr__(self) -> str:
        method, backbone = self._encoder.description.method, self._encoder.description.architecture.name
        return f"<lookalike.Model: {method} on {backbone}, subspaces {self.subspace_sizes}>"


def _as_png(plot: Callable[[], "Figure"]) -> bytes:
    from lookalike.report.drawing import as_png

    return as_png(plot)


def load(path: AnyPath, *, device: str | None = None, backbone: "nn.Module | None" = None) -> Model:
    """Open a trained model. This makes no connection.

    Args:
        path: A run, or its `model/` folder alone, which has no gallery to search.
        device: `"cpu"`, `"cuda"` or `"mps"`; by default the best that is present.
        backbone: If the model was trained on a module of your own, one like it. Its weights do not matter.

    Returns:
        The model, on that device.
    """
    from lookalike.networks.backbones.own_module import remember
    from lookalike.networks.saving import open_encoder

    if backbone is not None:
        remember(backbone, for_its_class=True)
    return Model(open_encoder(path, device), RunFolder(Path(path).expanduser().absolute()))


def from_backbone(
    backbone: "AnyPath | nn.Module | None" = None,
    *,
    image_size: int | Sequence[int] | str = 224,
    window: Sequence[float] | str | None = None,
    device: str | None = None,
) -> Model:
    """A pretrained backbone as it is, with no training and no run. It embeds, explains and clusters.

    The embedding is its class token, or else the mean of its last features. To search, use `run` without labels.

    Args:
        backbone: As in `train`; by default DINOv2-S.
        image_size: What the network sees: `224`, or height and width as `(168, 224)` or `"168x224"`.
        window: The centre and width of the values to show, such as `(40, 400)`, for DICOM and deep grey images.
        device: `"cpu"`, `"cuda"` or `"mps"`; by default the best that is present.

    Returns:
        The model, on that device.
    """
    from torch import nn

    from lookalike.inference.description import BackboneSettings
    from lookalike.networks.backbones.own_module import remember
    from lookalike.networks.backbones.sources import DEFAULT_BACKBONE, locate
    from lookalike.networks.building import build_fallback
    from lookalike.networks.devices import choose_runtime
    from lookalike.networks.encoder import TorchEncoder

    name = remember(backbone) if isinstance(backbone, nn.Module) else str(backbone or DEFAULT_BACKBONE)
    views, runtime = parse_settings(ViewSettings, {"image_size": image_size, "window": window}), choose_runtime(device)
    source = locate(name, pretrained=True)
    if views.image_size and source.architecture.cuts_patches:
        views = updated(views, image_size=round_size(views.image_size, source.architecture.multiple))
    network = build_fallback(source, BackboneSettings(name=name), views, [])
    return Model(TorchEncoder(network.to(runtime.device)), None)


@contextmanager
def model_of_rank_zero(path: Path, device: str | None) -> Iterator[Model | None]:
    """Load a model whose embedding work all ranks of `torchrun` share. The other ranks get None once it is done."""
    from lookalike.networks.shared_encoder import encoder_of_rank_zero

    with encoder_of_rank_zero(path, device) as encoder:
        yield Model(encoder, RunFolder(as_path(path).absolute())) if encoder else None


def open_searcher(model: Model) -> "Searcher":
    """The open gallery that `Model.search` uses, for the server."""
    return model._searcher


def run_folder_of(run: Model | AnyPath) -> RunFolder:
    return RunFolder(run.path if isinstance(run, Model) else as_path(run))
