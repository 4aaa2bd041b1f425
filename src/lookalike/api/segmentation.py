"""The `Segmentation` class behind `model.segment` and the `segment` commands."""

import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from lookalike.api.arguments import (
    Data,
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
    OtherDataOptions,
    SegmentOptions,
    Split,
    data_settings,
    segmenter_settings,
)
from lookalike.data.cases import CaseKind
from lookalike.data.reading import read_image_or_dataset
from lookalike.io.files import absolute
from lookalike.io.frames import warn_if_more_frames
from lookalike.io.pictures import read_picture
from lookalike.storage.run_folder import RunFolder, cache_of

if TYPE_CHECKING:
    from lookalike.segment.prediction import MaskPredictor


class Segmentation:
    """Learns segmentation masks from class labels alone. Get this object as `model.segment`, and call `train` first."""

    def __init__(self, run: RunFolder, device: str | None) -> None:
        self._run, self._device = run, device
        self._loaded: tuple[int | None, MaskPredictor] | None = None

    @with_options
    def train(
        self,
        masks: AnyPath | None = None,
        *,
        device: str | None = "same",
        settings: Mapping[str, Any] | None = None,
        resume: bool = False,
        **options: Unpack[SegmentOptions],
    ) -> dict[str, Any]:
        """Turn the model's attention maps into proxy masks, train a U-Net on those masks, and store it in the run.

        Args:
            masks: A folder of true masks, if you have any. Only the masks of the validation split are read, to choose
                the thresholds and the checkpoint.
            device: Where to compute: `"cpu"`, `"cuda"` or `"mps"`. The default is the model's device, and `None`
                chooses the fastest available device.
            settings: Values for any of the segmenter's settings, such as `{"width": 32}`.
            resume: Continue an interrupted training from its last checkpoint.

        Returns:
            A record of the training, such as the number of proxy masks (`proxies`) and of true masks (`masks_seen`),
                the chosen `threshold`, and `validation_dice`.
        """
        started = time.monotonic()
        from lookalike.api.segmenter_training import train_segmenter

        overrides, job = {**(settings or {}), **segmenter_settings(options)}, self._job(device, options)
        return train_segmenter(self._run, optional_path(masks), overrides, job, resume, started)

    def probability(self, image: AnyPath) -> np.ndarray:
        """Return the probability that each pixel of an image belongs to the segmented object.

        Args:
            image: The path of an image file.

        Returns:
            A float32 array (H, W) of values from 0 to 1, aligned with the image that `lookalike.read_image` returns.
        """
        segmenter = self._segmenter()
        warn_if_more_frames(as_path(image))
        return segmenter.probability(read_picture(as_path(image), segmenter.views))

    def mask(self, image: AnyPath) -> np.ndarray:
        """Return the mask of an image: the pixels whose probability is above the segmenter's threshold.

        Args:
            image: The path of an image file.

        Returns:
            A boolean array (H, W), aligned with the image that `lookalike.read_image` returns.
        """
        return self.probability(image) > self._segmenter().threshold

    @with_options
    def predict(
        self,
        data: Data,
        out: AnyPath,
        *,
        overlays: bool = False,
        probabilities: bool = False,
        overwrite: bool = False,
        **options: Unpack[DataOptions],
    ) -> list[dict[str, Any]]:
        """Write a mask for each image, as a PNG file of the image's own size.

        Args:
            data: An image file, a folder of images, a table file or a DataFrame.
            out: The folder to write the masks to. It must lie outside the data's folder.
            overlays: Also write each image with its mask outlined.
            probabilities: Also write each image's probability map, scaled to grey levels from 0 to 255.
            overwrite: Replace earlier masks in `out`.

        Returns:
            A row for each image, with its `path`, the path of its `mask`, and the fraction of its pixels that are
                `foreground`. A multi-frame file has a row for each `frame`.
        """
        from lookalike.segment.mask_files import write_masks

        segmenter = self._segmenter()
        with data_path(data, options) as path:
            source = absolute(path)
            dataset = read_image_or_dataset(data_settings(source, options), CaseKind())
        return write_masks(segmenter, dataset, source, absolute(out), overlays, probabilities, overwrite)

    @with_options
    def evaluate(
        self,
        data: Data = None,
        *,
        masks: AnyPath,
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
            on: The split to score, `"val"` or `"test"`. The default is the test split for the run's own data, and every
                image for `data`.
            cache_dir: The folder for cached images. The default is the cache that the run was trained with.

        Returns:
            The metrics that `lookalike segment evaluate --json` prints, such as `dice`, `iou`, their `intervals`, and
                `per_class`.
        """
        from lookalike.api.segmenter_training import evaluate_masks

        cache = cache_of(self._run, cache_dir)
        with data_path(data, options) as source:
            return evaluate_masks(self._run, as_path(masks), optional_path(source), options, on, cache, self._device)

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
        names = [[given] if isinstance(given, str) else given for given in (sources, classifiers)]
        with data_path(data, options) as source:
            folder, other = optional_path(out), optional_path(source)
            return compare_masks(
                self._run, as_path(masks), folder, names[0], names[1], overrides, job, on, other, options
            )

    def _job(self, device: str | None, options: SegmentOptions) -> JobOptions:
        return JobOptions(
            device=self._device if device == "same" else device,
            cache_dir=options.get("cache_dir"),
            overwrite=options.get("overwrite", False),
        )

    def _segmenter(self) -> "MaskPredictor":
        """Return the run's segmenter, and load it again if its file has been replaced since the last call."""
        from lookalike.segment.prediction import open_mask_predictor

        stamp = self._run.segmenter.stat().st_ctime_ns if self._run.segmenter.exists() else None
        if self._loaded is None or self._loaded[0] != stamp:
            self._loaded = stamp, open_mask_predictor(self._run, self._device)
        return self._loaded[1]
