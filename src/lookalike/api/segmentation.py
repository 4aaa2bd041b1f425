"""The `Segmentation` class behind `model.segment` and the `segment` commands."""

import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack, get_args

import numpy as np

from lookalike.api.arguments import (
    Data,
    as_names,
    as_path,
    data_path,
    optional_path,
    with_options,
)
from lookalike.config.options import (
    AnyPath,
    DataOptions,
    JobOptions,
    MaskComparisonOptions,
    MaskFormat,
    OtherDataOptions,
    SegmentOptions,
    Split,
    data_settings,
    segmenter_settings,
)
from lookalike.console import warn
from lookalike.data.cases import CaseKind, is_dicom_file
from lookalike.data.dataset import Case, Dataset
from lookalike.data.reading import read_image_or_dataset
from lookalike.errors import LookalikeError, counted, some_of
from lookalike.inference.model_folder import read_description
from lookalike.io.files import absolute, is_image, walk
from lookalike.io.frames import warn_if_more_frames
from lookalike.io.masks import at_size
from lookalike.io.pictures import read_picture
from lookalike.storage.run_folder import RunFolder, cache_of

if TYPE_CHECKING:
    from lookalike.segment.accepted import RunMasks
    from lookalike.segment.prediction import MaskPredictor, Outliner


class Segmentation:
    """Learns segmentation masks from class labels, from a few drawn masks or from both. Get it as `model.segment`."""

    def __init__(self, run: RunFolder, device: str | None) -> None:
        self._run, self._device = run, device

    @with_options
    def train(
        self,
        masks: AnyPath | None = None,
        *,
        learn_from: AnyPath | None = None,
        structures: Sequence[str] | str = (),
        accepted: bool = True,
        sharpen: bool = False,
        device: str | None = "same",
        settings: Mapping[str, Any] | None = None,
        resume: bool = False,
        **options: Unpack[SegmentOptions],
    ) -> dict[str, Any]:
        """Make proxy masks from the model's attention or from drawn masks, train a U-Net, and store it in the run.

        Args:
            masks: A folder of true masks, if you have any. Only the masks of the validation split are read, to choose
                the thresholds and the checkpoint.
            learn_from: A folder of true masks to learn from, however few. Masks of test images are never learned from.
            structures: The structures to learn, each as a name or with its value in the masks, such as
                `["liver=1", "tumour=2"]`. By default they are found in the masks.
            accepted: Also learn from the masks that were accepted on the page of `serve --edit`.
            sharpen: Let SAM sharpen the proxy masks. This needs the extra `sam`.
            device: Where to compute: `"cpu"`, `"cuda"` or `"mps"`. The default is the model's device, and `None`
                chooses the fastest available device.
            settings: Values for any of the segmenter's settings, such as `{"width": 32}`.
            resume: Continue an interrupted training from its last checkpoint.

        Returns:
            A record of the training, such as the number of proxy masks (`proxies`), of true masks that were
                learned from (`masks_learned_from`) and validated on (`masks_seen`), and `cross_validation`.
        """
        started = time.monotonic()
        from lookalike.api.segmenter_training import train_segmenter

        overrides, job = {**(settings or {}), **segmenter_settings(options)}, self._job(device, options)
        overrides |= {
            key: value for key, value in (("structures", as_names(structures)), ("sharpen", sharpen)) if value
        }
        overrides |= {} if accepted else {"accepted": False}
        return train_segmenter(
            self._run, optional_path(masks), overrides, job, resume, started, optional_path(learn_from)
        )

    @property
    def structures(self) -> list[str]:
        """The names of the structures that the segmenter outlines. It is empty for one foreground without a name."""
        return [structure.name for structure in self._segmenter().structures]

    def probability(self, image: AnyPath, structure: str | None = None) -> np.ndarray:
        """Return the probability that each pixel of an image belongs to the segmented object.

        Args:
            image: The path of an image file.
            structure: One of `structures`. By default each pixel gets its highest probability among them.

        Returns:
            A float32 array (H, W) of values from 0 to 1, aligned with the image that `lookalike.read_image` returns.
        """
        probabilities, size = self._of_image(image)
        return np.max([at_size(values, size) for values in probabilities[self._chosen(structure)]], axis=0).clip(0, 1)

    def mask(self, image: AnyPath, structure: str | None = None) -> np.ndarray:
        """Return the mask of an image: the pixels whose probability is above the segmenter's threshold.

        Args:
            image: The path of an image file.
            structure: One of `structures`. By default the mask covers them all.

        Returns:
            A boolean array (H, W), aligned with the image that `lookalike.read_image` returns.
        """
        return np.asarray(self._segmenter().masks(*self._of_image(image))[self._chosen(structure)].any(axis=0))

    @with_options
    def predict(
        self,
        data: Data,
        out: AnyPath,
        *,
        format: MaskFormat | None = None,
        box: Sequence[float] | None = None,
        click: Sequence[Sequence[float]] = (),
        click_outside: Sequence[Sequence[float]] = (),
        slice: int | None = None,
        overlays: bool = False,
        probabilities: bool = False,
        overwrite: bool = False,
        **options: Unpack[DataOptions],
    ) -> list[dict[str, Any]]:
        """Write a mask for each image, volume or slide, and a table of the masks' sizes.

        Args:
            data: An image or a volume, a folder of them, a table file or a DataFrame.
            out: The folder to write the masks to. It must lie outside the data's folder.
            format: `"png"`, `"nifti"`, `"dicom-seg"` or `"geojson"`. The default is PNG for images, NIfTI for volumes
                and GeoJSON for a whole slide.
            box: Outline the object in this box with SAM, which needs no segmenter: left, top, right and bottom, in
                pixels or as fractions up to 1. `data` must then be one image or volume.
            click: Points (x, y) inside the object, for SAM to outline it.
            click_outside: Points (x, y) that SAM must leave out of the object.
            slice: The slice of a volume on which the box or the clicks lie, as an index into `lookalike.read_case`.
                It counts from 0, whereas `--slice` counts from 1.
            overlays: Also write each image with its mask outlined.
            probabilities: Also write each image's probability map, scaled to grey levels from 0 to 255.
            overwrite: Replace earlier masks in `out`.

        Returns:
            A row for each mask and `structure`, with the image's `path`, the path of its `mask`, the fraction that is
                `foreground`, and `area_mm2` or `volume_mm3` if the file states a spacing. A multi-frame file has a row
                for each `frame`.
        """
        from lookalike.segment.mask_files import MaskWriter
        from lookalike.segment.mask_folder import MaskFolder

        _check_format(format)
        outliner: Outliner
        if is_prompted := box is not None or len(click) or len(click_outside):
            from lookalike.segment.prompts import PromptedOutliner

            self._run.require_model()
            model, corners = read_description(self._run.model)[0], None if box is None else list(box)
            outliner = PromptedOutliner(model.views, self._device, corners, click, click_outside, slice)
            cases = CaseKind()
        elif slice is not None:
            raise LookalikeError("--slice says where --box or --click lies. Give one of them, or leave it out.")
        else:
            outliner, cases = self._segmenter(), self._segmenter().description.cases
        with data_path(data, options) as path:
            settings = data_settings(source := absolute(path), options)
            # These requests make sense only for whole series, so they imply --case series.
            wants_series = format in ("nifti", "dicom-seg") or slice is not None
            if (
                wants_series
                and not settings.case
                and is_dicom_file(next(filter(is_image, walk(source)), source) if source.is_dir() else source)
            ):
                settings = data_settings(source, options | {"case": "series"})
            dataset = read_image_or_dataset(settings, cases)
        if is_prompted and len(dataset) > 1:
            raise LookalikeError(
                f"A box or a click belongs to one image or volume, but the data hold {len(dataset):,}. For a "
                "series, pass --slice."
            )
        folder = MaskFolder(absolute(out), source, [case.path for case in dataset.cases], overwrite)
        return MaskWriter(outliner, folder, format, overlays, probabilities).write(dataset)

    def export(
        self, out: AnyPath, *, format: MaskFormat | None = None, overwrite: bool = False
    ) -> list[dict[str, Any]]:
        """Write the masks that were accepted on the page of `serve --edit` as files, with a table of their sizes.

        Args:
            out: The folder to write the masks to. It must lie outside the images' folders.
            format: The masks' format, as for `predict`.
            overwrite: Replace earlier masks in `out`.

        Returns:
            The same rows as `predict` returns.
        """
        from lookalike.api.opening import open_encoder
        from lookalike.gallery.store import Gallery
        from lookalike.segment.accepted import AcceptedOutliner
        from lookalike.segment.mask_files import MaskWriter
        from lookalike.segment.mask_folder import MaskFolder

        _check_format(format)
        self._run.require_model()
        accepted, structures = self._masks.all_accepted(), self._masks.latest_structures()
        usable = [key for key, masks in accepted.items() if all(one.outlines(structures) for one in masks.values())]
        encoder = open_encoder(self._run.model, self._device)
        found = Gallery(self._run.gallery, encoder.identity).cases_with("digest", usable)
        if not (cases := [Case(Path(one.path), digest=one.digest, images=one.images) for one in found]):
            raise LookalikeError("No case of the gallery has an accepted mask. Accept some with `serve --edit`.")
        if count := len(accepted) - len({case.digest for case in cases}):
            warn(f"Leaving out {counted(count, 'case')} whose mask has other structures, or that left the gallery.")
        if any(case.images for case in cases):
            warn("In a case of many images, the images without an accepted mask are written as empty.")
        outliner = AcceptedOutliner(self._masks, encoder.views.settings, {case.path: case.digest for case in cases})
        folder = MaskFolder(absolute(out), self._run.split, [case.path for case in cases], overwrite)
        return MaskWriter(outliner, folder, format, overlays=False, probabilities=False).write(Dataset(cases))

    @with_options
    def evaluate(
        self,
        data: Data = None,
        *,
        masks: AnyPath,
        structures: Sequence[str] | str = (),
        on: Split | None = None,
        cache_dir: AnyPath | None = None,
        **options: Unpack[OtherDataOptions],
    ) -> dict[str, Any]:
        """Score the segmenter's masks against true masks.

        The arguments from `label` to `same_patients` say how to read `data`, and are refused without it.

        Args:
            data: Another data set to score in place of the run's own: a folder, a table file or a DataFrame. Images
                that the run was trained on are left out.
            masks: The folder of true masks.
            structures: The values of the segmenter's structures in these masks, such as `["tumour=2"]`, if they differ
                from those in training.
            on: The split to score, `"val"` or `"test"`. The default is the test split for the run's own data, and every
                image for `data`.
            cache_dir: The folder for cached images. The default is the cache that the run was trained with.

        Returns:
            The metrics that `lookalike segment evaluate --json` prints, such as `dice`, `iou`, their `intervals`,
                `per_class` and `per_structure`.
        """
        from lookalike.api.segmenter_training import evaluate_masks

        cache = cache_of(self._run, cache_dir)
        with data_path(data, options) as source:
            return evaluate_masks(
                self._run, as_path(masks), optional_path(source), options, on, cache, self._device, as_names(structures)
            )

    @with_options
    def compare(
        self,
        masks: AnyPath,
        out: AnyPath | None = None,
        *,
        data: Data = None,
        sources: Sequence[str] | str = (),
        classifiers: Sequence[str] | str = (),
        on: Split = "test",
        device: str | None = "same",
        settings: Mapping[str, Any] | None = None,
        **options: Unpack[MaskComparisonOptions],
    ) -> dict[str, Any]:
        """Compare ways of making proxy masks, and the U-Nets trained on each, as in table VI of the ADSL paper.

        To continue an interrupted comparison, repeat the same call. The arguments from `label` to `same_patients` say
        how to read `data`.

        Args:
            masks: The folder of true masks.
            out: The folder to write the comparison to. The default is `mask-comparison` in the run.
            data: Another data set, to which `masks` then belong. Its masks are used to choose the thresholds and to
                score, while all training uses the run's images. By default a table is read with the run's column names.
            sources: The sources of maps to compare: any of attention, grad-cam, arl, edam, adsl, a-grouping and
                supervised. By default all are compared.
            classifiers: The backbones of the classifiers whose maps are compared. The default is resnet50. ARL and EDAM
                use only the first backbone.
            on: The split to score: `"val"` or `"test"`.
            device: Where to compute: `"cpu"`, `"cuda"` or `"mps"`. The default is the model's device, and `None`
                chooses the fastest available device.
            settings: Values for any of the segmenter's settings, such as `{"width": 32}`.

        Returns:
            The results that `lookalike segment compare --json` prints: the table's `rows`, and the sources that
                `failed`, each with its reason.
        """
        from lookalike.api.segmenter_training import compare_masks

        overrides, job = {**(settings or {}), **segmenter_settings(options)}, self._job(device, options)
        sources, classifiers = as_names(sources), as_names(classifiers)
        with data_path(data, options) as source:
            folder, other = optional_path(out), optional_path(source)
            return compare_masks(
                self._run, as_path(masks), folder, sources, classifiers, overrides, job, on, other, options
            )

    def _of_image(self, image: AnyPath) -> tuple[np.ndarray, tuple[int, int]]:
        """Return an image's probabilities (K, h, w), and its original height and width."""
        segmenter = self._segmenter()
        warn_if_more_frames(as_path(image))
        picture = read_picture(as_path(image), segmenter.views)
        return segmenter.of_pictures([picture])[0], picture.size[::-1]

    def _chosen(self, structure: str | None) -> list[int]:
        names = self.structures
        if structure is not None and structure not in names:
            raise LookalikeError(
                f"The segmenter has no structure {structure!r}. It knows: {some_of(names, 30) or 'none'}."
            )
        return list(range(len(names) or 1)) if structure is None else [names.index(structure)]

    def _job(self, device: str | None, options: SegmentOptions) -> JobOptions:
        return JobOptions(
            device=self._device if device == "same" else device,
            cache_dir=options.get("cache_dir"),
            overwrite=options.get("overwrite", False),
        )

    @cached_property
    def _masks(self) -> "RunMasks":
        from lookalike.segment.accepted import RunMasks

        return RunMasks(self._run, self._device)

    def _segmenter(self) -> "MaskPredictor":
        return self._masks.segmenter()


def _check_format(format: str | None) -> None:
    if format not in (None, *get_args(MaskFormat)):
        raise LookalikeError(f"There is no format {format!r}. Choose from: {some_of(get_args(MaskFormat))}.")
