"""The `Model` class, and the functions that give a model without training: `load` and `from_backbone`.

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
from lookalike.api.explanation import explain_images, explain_prediction, preview_of_shared_case
from lookalike.api.images import Concepts, Images, as_case_inputs, as_one_case_input, as_queries
from lookalike.api.opening import encoder_of_rank_zero, open_encoder
from lookalike.api.results import DrawnEvidence, DrawnExplanation, Matches, Rows, Scores
from lookalike.api.segmentation import Segmentation
from lookalike.config.options import DEFAULT_LEVEL, AnyPath, DataOptions, IndexOptions, data_settings
from lookalike.data.cases import CaseInput, CaseKind
from lookalike.data.class_names import ClassNames
from lookalike.data.settings import DataSettings
from lookalike.data.views import ViewSettings, round_size
from lookalike.errors import LookalikeError
from lookalike.evaluation.run_predictor import RunPredictor
from lookalike.explain import Explanation
from lookalike.inference.encoder import Encoder
from lookalike.inference.model_folder import model_folder
from lookalike.io.tables import is_frame
from lookalike.networks.opening import compile_meanwhile, device_of, network_of
from lookalike.prediction.answer import Answer, joined_answers
from lookalike.prediction.evidence import Evidence
from lookalike.prediction.priors import Priors
from lookalike.settings import parse_settings, updated
from lookalike.storage.run_folder import RunFolder
from lookalike.storage.shared_cases import is_case_number
from lookalike.storage.versions import read_json

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch import nn

    from lookalike.gallery.search import Searcher


class Model:
    """A model that embeds, searches, predicts and explains.

    Get a model from `lookalike.run`, `lookalike.train`, `lookalike.load` or `lookalike.from_backbone`.

    Its methods take an image as a path, a file's bytes, a PIL image, an array or a tensor. They take several images as
    a list, or as an array or tensor with four axes.

    A case is a set of images that gets one embedding. A volume's file, a slide, and a list within the list each count
    as one case. For a model that was trained on cases, so does a folder.
    """

    def __init__(self, encoder: Encoder, run: RunFolder | None) -> None:
        self._encoder, self._folder = encoder, run

    @property
    def path(self) -> Path:
        """The path of the run or `model/` folder that the model was loaded from."""
        return self._run.path

    @property
    def metrics(self) -> Scores:
        """The metrics in the run's report, in the form that `lookalike.evaluate` returns."""
        if not self._run.metrics.exists():
            raise LookalikeError(f"{self.path} has not been scored. Call `lookalike.evaluate`.")
        return Scores(read_json(self._run.metrics, "metrics"))

    @cached_property
    def module(self) -> "nn.Module":
        """A copy of the network as a PyTorch module, which maps uint8 images (B, H, W, 3) to embeddings (B, D).

        Images of any size other than the module's `image_size` are resampled.
        """
        from lookalike.networks.encoder import EmbeddingModule

        return EmbeddingModule(copy.deepcopy(network_of(self._encoder)))

    @property
    def classes(self) -> list[str]:
        """The classes or findings that the model was trained on. Grades are listed from the lowest to the highest."""
        return list(self._encoder.description.classes)

    @property
    def subspace_sizes(self) -> list[int]:
        """The number of dimensions of each subspace, in the order in which the subspaces make up an embedding."""
        return self._encoder.subspaces.sizes

    @property
    def subspace_names(self) -> list[str]:
        """The name of each subspace, in the order of `subspace_sizes`.

        A default model has `diagnosis`, which tells the classes apart, and `appearance`, which describes how images
        look.
        """
        return self._encoder.subspaces.names

    def embed(self, paths: Images, appearance: float | None = None) -> np.ndarray:
        """Turn images into vectors of unit length, so that the dot product of two vectors is their similarity.

        Args:
            paths: One image or several, as paths or in any other form that the model takes.
            appearance: How much of the similarity, from 0 to 1, comes from appearance rather than diagnosis. By default
                the model's own share is used.

        Returns:
            A float32 array (N, D) with one row for each image or case, in the order given.
        """
        subspaces = self._encoder.subspaces
        scales = np.sqrt(subspaces.scales(subspaces.shares(appearance=appearance)))
        return self._encoder.embed_files(as_case_inputs(paths, self._case_kind)) * scales

    def predict(
        self, images: Images, *, level: float = DEFAULT_LEVEL, per_image: bool = False, priors: Priors = None
    ) -> Answer:
        """Give each class a probability, and list the differential: the classes that cannot be ruled out.

        The probabilities are calibrated on the validation split. A model of single images scores each frame, slice or
        tile of a case, and keeps every class that some of them clearly show. The result's `frames` say which ones do.

        Args:
            images: One image, or several.
            level: The share of each class's cases for which the differential should contain that class. A higher level
                gives longer differentials.
            per_image: Give a row for each frame, slice or tile instead of each case. The result's `case` and `number`
                then identify each row.
            priors: Give the probabilities for another population: `"equal"` if all classes are equally common in it,
                or their shares, such as `{"mel": 0.02}`.

        Returns:
            The probabilities and the differential of each image or case, in the order given, with the evidence behind
                them.
        """
        chunks = self._predictor.answer_each(as_case_inputs(images, self._case_kind), None, level, per_image, priors)
        return joined_answers([answer for answer, _ in chunks])

    def evidence(
        self,
        image: Images,
        *,
        classes: Sequence[str] | str = (),
        number: int | None = None,
        out: AnyPath | None = None,
        overwrite: bool = False,
    ) -> Evidence:
        """Show why an image gets its prediction, with a map of the evidence for each class or finding.

        Args:
            image: One image or case.
            classes: The classes or findings to map. By default all are mapped, with the likeliest first.
            number: Which frame, slice or tile of a case to map, from 0. The default is the one that speaks most for
                the first of `classes`, or else for the case's likeliest class. Without it, a volume also gets 3-D maps.
            out: A `.png`, `.jpg`, `.pdf` or `.svg` file in which to draw the maps of the first few classes, or a
                `.nii.gz` file for a volume's 3-D map of the first class.
            overwrite: Replace the file `out` if it exists.

        Returns:
            What each region adds to the log-odds of each class. A notebook shows it as a picture.
        """
        run, names = self._run, [classes] if isinstance(classes, str) else list(map(str, classes))
        evidence, plot = explain_prediction(
            self._encoder,
            self._predictor,
            self._case_to_explain(image, "image"),
            names,
            number,
            optional_path(out),
            overwrite,
            run.hides_names,
            ClassNames.read(model_folder(run.path)),
        )
        return DrawnEvidence.of(evidence, partial(_as_png, plot))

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
            a: The first image or case.
            b: The image or case to compare it with. In a shared copy, a case number stands for that case's preview.
            out: A `.png`, `.jpg`, `.pdf` or `.svg` file in which to draw the maps, or a `.nii.gz` file for the 3-D
                map of the volume `a`.
            overwrite: Replace the file `out` if it exists.
            appearance: How much of the similarity, from 0 to 1, comes from appearance rather than diagnosis.
            more_like: Images to move the query `a` towards, to explain a match of a search that used them.
            less_like: Images to move the query `a` away from, as in `search`.
            concepts: Visual traits to add to the query `a` or subtract from it, as in `search`.

        Returns:
            The similarity, split into the contributions of each subspace and each region. A notebook shows it as a
                picture.
        """
        first = self._case_to_explain(a, "first image")
        second = self._case_to_explain(b, "second image")
        target, hides_names = optional_path(out), bool(self._folder and self._folder.hides_names)
        predictor = self._predictor if self._folder else None
        refine = None
        if any(given is not None for given in (more_like, less_like, concepts)):
            from lookalike.api.search import refinement_of
            from lookalike.gallery.search import SearchOptions

            refinement = refinement_of(self._encoder, more_like, less_like, concepts)
            refine = self._searcher.refiner(SearchOptions(appearance=appearance, refinement=refinement))
        explanation, plot = explain_images(
            self._encoder, predictor, first, second, target, overwrite, hides_names, appearance, refine
        )
        return DrawnExplanation.of(explanation, partial(_as_png, plot))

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
        """Add new and changed images to the run's gallery. The images need no labels.

        If `data` has the label column, group column or kept columns that the run was trained with, they are used again.

        Args:
            data: A folder of images, a table file or a DataFrame.
            folder_labels: Whether to use folder names as labels. By default a folder's name is used only if it is one
                of the model's classes.
            prune: Also erase the cases that are no longer in `data`, from both the gallery and the cache.
            dry_run: Report what would change, and change nothing.
            cache_dir: Another cache to erase pruned cases from, in addition to the caches that the run has used.
            out: Create a new run in this folder, with a copy of the model and a gallery of only these images. The
                present run does not change. Open the new run with `load`.
            overwrite: Replace the run in `out` if it exists.
            include_held_out: Also add the run's validation and test images and their copies, which are otherwise kept
                out of the gallery.

        Returns:
            A dictionary with the paths that were `added`, `updated` and `removed`, and the number of `unchanged` cases.
        """
        from lookalike.api.gallery import index, index_anew

        if prune and is_frame(data):
            raise LookalikeError(
                "prune needs a folder or a table file, since the gallery cannot tell which DataFrame a case came "
                "from. Save the table as a file, or erase cases with `remove`."
            )
        if out and (prune or dry_run):
            raise LookalikeError(
                "-o creates a new gallery, which has no earlier cases to prune or to compare with. Leave out --prune "
                "and --dry-run."
            )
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
        """Erase patients or images from the run and from the cache, together with any duplicates of those images.

        The run's pages and plots that may show the images are deleted. The model's weights and your own files do not
        change.

        Args:
            groups: The ids of the patients or lesions to erase. Give a patient's original id, even though the run
                stores only its hash.
            cases: The paths of the images to erase. The files do not have to exist any more.
            dry_run: Report what would be erased, and change nothing.
            cache_dir: Another cache to erase the images from, in addition to the caches that the run has used.

        Returns:
            A dictionary with the paths that were `removed`, the `copies` among them, and the run's files that were
                `deleted`. `trained_on` and `validated_on` count the removed images that the model was trained and
                validated on. `shared_as` lists the numbers that they have in shared copies.

        Raises:
            LookalikeError: If the run does not know one of the groups or paths. In that case nothing is removed.
        """
        from lookalike.api.upkeep import remove

        names = groups if isinstance(groups, Iterable) and not isinstance(groups, str) else [groups]
        paths = [as_path(path) for path in ([cases] if isinstance(cases, str | Path) else cases)]
        return asdict(remove(self._run, self._encoder, list(map(str, names)), paths, dry_run, cache_dir))

    def share(
        self, out: AnyPath, *, keep_columns: Sequence[str] | str = (), previews: bool = True, overwrite: bool = False
    ) -> dict[str, Any]:
        """Write a copy of the run that a colleague can search, serve and predict with, and that names nobody.

        The copy has the model, and each case's vector, preview and label. It holds no file name, path, id or file
        digest, and knows each case by a random number, such as `case-123456`.

        Args:
            out: The new folder to write the copy to.
            keep_columns: The gallery's kept columns to include, such as `["age", "sex"]`. By default the copy has none.
            previews: Include a small picture of each case. The pixels can hold burnt-in text, such as a name.
            overwrite: Replace an earlier copy in `out`.

        Returns:
            A dictionary with the copy's `path`, its number of `cases`, its `labels` and `columns`, and whether it has
                `previews`. `key` is the path of the table, in your run, that maps the case numbers back to your files.
        """
        from lookalike.api.sharing import share

        columns = DataSettings(source="", keep_columns=keep_columns).keep_columns
        return asdict(share(self._run, self._encoder, as_path(out), columns, previews, overwrite))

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
        mask: AnyPath | None = None,
        gallery_masks: AnyPath | None = None,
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
            queries: The images to search with: an image, a folder of images, or a list of either.
            k: The number of cases to find for each query.
            where: Filters on the label, the group or a kept column, which every match must pass, such as
                `"sex=female"`, `"label!=nv"` or `"age>=50"`.
            exclude_group: The id of a patient or lesion whose cases are left out of the results.
            one_per_group: Return only the most similar case of each group.
            weights: How much each subspace counts in the similarity, such as `[1, 0, 2]`. The weight of the appearance
                subspace, which comes last, may be left out.
            appearance: How much of the similarity, from 0 to 1, comes from appearance rather than diagnosis. By default
                the model's own share is used.
            box: Search with only this rectangle of the query: left, top, right and bottom, in pixels or as fractions
                from 0 to 1.
            mask: Search with only what lies under the query's mask. It is a mask's file, a folder with a mask for each
                query, or `"auto"` for the mask that was accepted on the page or else the segmenter's.
            gallery_masks: Rank the nearest cases again by what lies under their own masks. It is a folder of masks, or
                `"auto"`. With `exact`, every case is compared in that way.
            finding: Search with only the regions of the query that are evidence of this finding. To return only cases
                that have the finding, add `where="label=NAME"`.
            more_like: Images, or folders of images, that the results should resemble more.
            less_like: Images, or folders of images, that the results should resemble less. These images are left out of
                the results.
            concepts: Visual traits to search for or to avoid. Each name maps to a few example images and a strength
                from -1 (avoid) to 1 (prefer), as in `{"hair": ("hairy/", 0.5)}`.
            exact: Compare the query with every case, instead of using the approximate index of a large gallery.
            exclude_own_group: If a query is itself in the gallery, leave it and the other cases of its group out of the
                results.
            each_class: Return the `k` nearest cases of each class that `predict` cannot rule out for the query, the
                likeliest class first. Each row then has its class's `probability`.
            level: The level of the differential that `each_class` uses, as in `predict`.
            out: A `.png`, `.jpg`, `.pdf` or `.svg` file in which to draw each query beside its matches.
            overwrite: Replace the file `out` if it exists.

        Returns:
            A list with a row for each match, the best first within each query. A row has the `query`, and the match's
                `path`, `similarity`, `label`, `group` and kept `columns`. It also has the commonest label among the
                query's matches as `vote`, that label's `vote_share`, and whether the query is `unfamiliar`, meaning
                unlike the gallery. For a case of several images, `parts` lists its best-matching images, and a tile has
                its `slide` and `box`. The list has `to_frame()`, and a notebook shows it as a picture.
        """
        compile_meanwhile(self._encoder)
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
        add_masks = None
        if mask is not None or gallery_masks is not None:
            from lookalike.api.search_masks import with_masks
            from lookalike.segment.accepted import RunMasks

            masks = RunMasks(self._run, device_of(self._encoder))
            add_masks = partial(with_masks, self._searcher, masks, mask, gallery_masks)
        rows, plot = search(
            self._searcher, as_queries(queries, self._case_kind), options, optional_path(out), overwrite, add_masks
        )
        return Matches(rows, lambda: _as_png(plot) if rows else None)

    def labels(self, *, out: AnyPath | None = None, overwrite: bool = False) -> Rows:
        """List the run's images with their labels, after the edits that were made in `serve --edit`.

        Args:
            out: A `.csv` file to write the rows to. `run` and `train` accept this file as their data.
            overwrite: Replace the file `out` if it exists.

        Returns:
            A row for each file in the gallery and in the validation and test splits. A row has the file's `path` and
                `label`, any `group` and `case`, whether the label was `edited`, and the kept columns.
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
        """Sort images into clusters of similar images. The images need no labels.

        Args:
            data: A folder of images, a table file or a DataFrame.
            k: The number of clusters. By default the number with the best silhouette score is chosen.
            out: A folder in which to write `clusters.csv` and a contact sheet for each cluster.
            overwrite: Replace earlier clusters in `out`.

        Returns:
            A row for each image, with its `path`, its `cluster` and its `similarity` to that cluster's centre. The
                clusters are numbered from 1, the largest first.
        """
        with data_path(data, options) as source:
            settings = data_settings(source, options)
            return Rows(cluster(self._encoder, settings, k, optional_path(out), overwrite))

    @cached_property
    def segment(self) -> Segmentation:
        """The run's segmenter, which learns masks from class labels or from drawn masks.

        Its methods are `train`, `mask`, `probability`, `predict`, `export`, `evaluate` and `compare`.
        """
        return Segmentation(self._run, device_of(self._encoder))

    def _case_to_explain(self, given: Images, name: str) -> CaseInput:
        if self._folder and isinstance(given, str | Path) and is_case_number(given) and not Path(given).exists():
            return preview_of_shared_case(self._searcher.gallery, str(given))
        return as_one_case_input(given, name, self._case_kind)

    @property
    def _case_kind(self) -> CaseKind:
        return self._encoder.description.cases

    @property
    def _run(self) -> RunFolder:
        if self._folder is None:
            raise LookalikeError(
                "This model is only a pretrained backbone, so it has no gallery and no classes. Create a run with "
                "`lookalike.run` to get them."
            )
        return self._folder

    @cached_property
    def _predictor(self) -> RunPredictor:
        return RunPredictor(self._run, self._encoder)

    @cached_property
    def _searcher(self) -> "Searcher":
        # This is imported late, since LanceDB is slow to load and is not safe in a process that forks.
        from lookalike.gallery.search import Searcher

        return Searcher(self._run, self._encoder, self._predictor)

    def __sklearn_clone__(self) -> "Model":
        """Let scikit-learn's clones share this model, since fitting a pipeline never changes it."""
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Pickle only the encoder and the run's path, since an open gallery cannot be sent to another process."""
        return {name: vars(self)[name] for name in ("_encoder", "_folder")}

    def __repr__(self) -> str:
        method, backbone = self._encoder.description.method, self._encoder.description.architecture.name
        return f"<lookalike.Model: {method} on {backbone}, subspaces {self.subspace_sizes}>"


def _as_png(plot: Callable[[], "Figure"]) -> bytes:
    from lookalike.report.drawing import as_png

    return as_png(plot)


def load(path: AnyPath, *, device: str | None = None, backbone: "nn.Module | None" = None) -> Model:
    """Open a trained model. This needs no network connection.

    Args:
        path: The path of a run, or of its `model/` folder. A `model/` folder by itself has no gallery to search.
        device: Where to compute: `"cpu"`, `"cuda"` or `"mps"`. By default the fastest available device is used.
        backbone: If the model was trained on your own PyTorch module, a module of the same architecture. Its weights do
            not matter, since the saved weights are loaded.

    Returns:
        The model, on the chosen device.
    """
    if backbone is not None:
        from lookalike.networks.backbones.own_module import remember

        remember(backbone, for_its_class=True)
    return Model(open_encoder(path, device), RunFolder(Path(path).expanduser().absolute()))


def from_backbone(
    backbone: "AnyPath | nn.Module | None" = None,
    *,
    image_size: int | Sequence[int] | str = 224,
    window: Sequence[float] | str | None = None,
    device: str | None = None,
) -> Model:
    """Make a model from a pretrained backbone, with no training and no run. It can embed, explain and cluster.

    The embedding is the backbone's class token if it has one, and otherwise the mean of its last feature map. To search
    without training, call `run` on images without labels.

    Args:
        backbone: The backbone's name or path, or a PyTorch module, as `train` takes it. The default is DINOv2-S.
        image_size: The size in pixels to which images are resized for the network: `224` for a square, or height and
            width as `(168, 224)` or `"168x224"`.
        window: The centre and width of the range of values that is mapped to grey levels, such as `(40, 400)`. It
            applies to DICOM files and grey images of more than 8 bits.
        device: Where to compute: `"cpu"`, `"cuda"` or `"mps"`. By default the fastest available device is used.

    Returns:
        The model, on the chosen device.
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
    network.description = updated(network.description, cases=CaseKind(scan_rules="stated window"))
    return Model(TorchEncoder(network.to(runtime.device)), None)


@contextmanager
def model_of_rank_zero(path: Path, device: str | None) -> Iterator[Model | None]:
    """Load a model whose embedding work is shared among all ranks of `torchrun`.

    Rank 0 gets the model. The other ranks embed for it until it is done, and then get None.
    """
    with encoder_of_rank_zero(path, device) as encoder:
        yield Model(encoder, RunFolder(as_path(path).absolute())) if encoder else None


def open_searcher(model: Model) -> "Searcher":
    """Return the searcher that `Model.search` uses, so that the server can share its open gallery."""
    return model._searcher


def run_folder_of(run: Model | AnyPath) -> RunFolder:
    return RunFolder(run.path if isinstance(run, Model) else as_path(run))
