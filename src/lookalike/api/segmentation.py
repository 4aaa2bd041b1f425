"""`model.segment`: the `segment` commands, in Python and behind the command line."""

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
    from lookalike.segment.segmenter import Segmenter


class Segmentation:
    """Masks learned from class labels alone. Get this as `model.segment`, and call `train` first."""

    def __init__(self, run: RunFolder, device: str | None) -> None:
        self._run, self._device = run, device
        self._loaded: tuple[int | None, Segmenter] | None = None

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
        """Turn the model's maps into proxy masks, train a U-Net on those, and store it in the run.

        Args:
            masks: A folder of true masks, if there are any. Only those of the validation split are read.
            device: `"cpu"`, `"cuda"` or `"mps"`; by default the same as the model's. `None` takes the best that is
                present.
            settings: Any of the segmenter's settings, such as `{"width": 32}`.
            resume: Continue an interrupted training from its last checkpoint.

        Returns:
            What the training saw and chose, such as `proxies`, `masks_seen`, `threshold` and `validation_dice`.
        """
        started = time.monotonic()
        from lookalike.api.segmenter_training import train_segmenter

        overrides, job = {**(settings or {}), **segmenter_settings(options)}, self._job(device, options)
        return train_segmenter(self._run, optional_path(masks), overrides, job, resume, started)

    def probability(self, image: AnyPath) -> np.ndarray:
        """How likely each pixel is to belong to the object.

        Args:
            image: An image file.

        Returns:
            float32 (H, W) from 0 to 1, to match `lookalike.read_image`.
        """
        segmenter = self._segmenter()
        warn_if_more_frames(as_path(image))
        return segmenter.probability(read_picture(as_path(image), segmenter.views))

    def mask(self, image: AnyPath) -> np.ndarray:
        """The pixels whose probability is above the segmenter's threshold.

        Args:
            image: An image file.

        Returns:
            bool (H, W), to match `lookalike.read_image`.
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
            data: An image file, a folder of images, a table's file or a DataFrame.
            out: The folder to write to, outside of the data.
            overlays: Also write each image with its mask outlined.
            probabilities: Also write probability maps, as 0 to 255.
            overwrite: Replace earlier masks in `out`.

        Returns:
            Each image's `path`, the path of its `mask`, and the share of it that is `foreground`.
                A multi-frame file has a row for each `frame`.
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
        """Score the segmenter's masks against true ones.

        The arguments from `label` to `same_patients` describe `data`, and are refused without it.

        Args:
            data: A folder, a table's file or a DataFrame; by default the run's own data.
                Images that the run trained on are left out.
            masks: The folder of true masks.
            on: The split to score: `"val"` or `"test"`; by default the run's test split, or all of `data`.
            cache_dir: Where decoded images are kept; by default in the cache that the run was trained with.

        Returns:
            What `lookalike segment evaluate --json` prints, such as `dice`, `iou`, their `intervals`, and `per_class`.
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
        """Compare sources of maps, and the U-Nets that learn from them, as in table VI of the ADSL paper.

        The same call continues an interrupted comparison.
        The arguments from `label` to `same_patients` describe `data`.

        Args:
            masks: The folder of true masks.
            out: The folder to write to; by default `mask-comparison` in the run.
            data: Another data set, which `masks` then belong to. They choose the thresholds and are scored, while the
                sources learn on the run's images. By default a table is read with the run's columns.
            sources: Any of attention, grad-cam, arl, edam, adsl, a-grouping and supervised; by default all.
            classifiers: The classifiers' backbones; by default resnet50. ARL and EDAM take the first.
            on: The split to score: `"val"` or `"test"`.
            device: `"cpu"`, `"cuda"` or `"mps"`; by default the same as the model's. `None` takes the best that is
                present.
            settings: Any of the segmenter's settings, such as `{"width": 32}`.

        Returns:
            What `lookalike segment compare --json` prints: the table's `rows`, and the sources that `failed`, with why.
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

    def _segmenter(self) -> "Segmenter":
        """Loaded again when it has been replaced."""
        from lookalike.segment.segmenter import open_segmenter

        stamp = self._run.segmenter.stat().st_ctime_ns if self._run.segmenter.exists() else None
        if self._loaded is None or self._loaded[0] != stamp:
            self._loaded = stamp, open_segmenter(self._run, self._device)
        return self._loaded[1]
