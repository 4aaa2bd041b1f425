"""`model.segment`: the `segment` commands in Python."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from lookalike.api.arguments import AnyPath, as_path, optional_path, options_from
from lookalike.data.images.frames import warn_if_more_frames
from lookalike.data.images.pictures import read_picture
from lookalike.planning.options import ColumnOptions, SegmentOptions, Split
from lookalike.segment.segmenter import Segmenter, open_segmenter
from lookalike.storage.run_caches import cache_of
from lookalike.storage.run_folder import RunFolder


class Segmentation:
    """Masks learned from class labels alone. Get this as `model.segment`, and call `train` first."""

    def __init__(self, run: RunFolder, device: str) -> None:
        self._run, self._device = run, device
        self._loaded: tuple[int | None, Segmenter] | None = None

    def train(
        self,
        masks: AnyPath | None = None,
        *,
        background_class: str | None = None,
        finding: str | None = None,
        recipe: Literal["default", "paper"] | None = None,
        encoder: AnyPath | None = None,
        image_size: int | Sequence[int] | str | None = None,
        threshold: float | None = None,
        minutes: float | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        seed: int | None = None,
        device: str | None = "same",
        settings: Mapping[str, Any] | None = None,
        cache_dir: AnyPath | None = None,
        overwrite: bool = False,
        resume: bool = False,
    ) -> dict[str, Any]:
        """Turn the model's maps into proxy masks, train a U-Net on those, and store it in the run.

        Args:
            masks: A folder of true masks, if there are any. Only those of the validation split are read.
            background_class: A class with nothing to segment, such as `"normal"`.
            finding: The one to segment, if the images have several.
            recipe: `"default"` fits the hardware and the time; `"paper"` is the published pipeline.
            encoder: The U-Net's pretrained encoder: a timm name, a folder of weights, or `"none"`.
            image_size: What the U-Net sees: `224`, or height and width as `(168, 224)` or `"168x224"`.
            threshold: Where to cut the maps, between 0 and 1; by default it is chosen.
            minutes: The time to take; 6 by default.
            epochs: Train for this many passes over the data, in place of a time.
            steps: Train for this many batches, in place of a time.
            seed: Seeds the training.
            device: `"cpu"`, `"cuda"` or `"mps"`; by default the same as the model's. `None` takes the best that is
                present.
            settings: Any of the segmenter's settings, such as `{"width": 32}`.
            cache_dir: Where decoded images are kept; by default in the cache that the run was trained with.
            overwrite: Replace the run's segmenter.
            resume: Continue an interrupted training from its last checkpoint.

        Returns:
            What the training saw and chose, such as `proxies`, `masks_seen`, `threshold` and `validation_dice`.
        """
        from lookalike.commands.segment.train import train_segmenter

        options = self._options(locals())
        return train_segmenter(self._run, optional_path(masks), options, settings, resume=resume)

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

    def predict(
        self,
        data: AnyPath,
        out: AnyPath,
        *,
        overlays: bool = False,
        probabilities: bool = False,
        label: str | None = None,
        label_separator: str | None = None,
        uncertain: Literal["unknown", "absent", "present"] | None = None,
        blank: Literal["unknown", "absent"] | None = None,
        grades: Sequence[str | int] | str | None = None,
        case: str | None = None,
        tile_size: int | None = None,
        microns_per_pixel: float | None = None,
        group: str | None = None,
        group_pattern: str | None = None,
        split: str | None = None,
        image_column: str | None = None,
        images: AnyPath | None = None,
        join: AnyPath | None = None,
        join_on: str | None = None,
        overwrite: bool = False,
    ) -> list[dict[str, Any]]:
        """Write a mask for each image, as a PNG file of the image's own size.

        Args:
            data: An image file, a folder of images, or a table.
            out: The folder to write to, outside of the data.
            overlays: Also write each image with its mask outlined.
            probabilities: Also write probability maps, as 0 to 255.
            label: The table's column of classes or findings, or its 0/1 columns with commas between them.
            label_separator: As in `train`.
            uncertain: As in `train`.
            blank: As in `train`.
            grades: As in `train`.
            case: As in `train`.
            tile_size: As in `train`.
            microns_per_pixel: As in `train`.
            group: The column or DICOM tag of patients, lesions or studies. By default the groups are found, and
                `"none"` switches that off. Patient ids are stored as keyed hashes.
            group_pattern: A regular expression whose first brackets find the group in a file's path.
            split: The column that says train, val or test. `"none"` ignores any given split.
            image_column: The column of paths or ids, if several could be meant.
            images: The folder of the table's images, if they do not lie beside it.
            join: A second table, for columns that the first lacks.
            join_on: The column that links the two tables, or `"FIRST=SECOND"` if its names differ.
            overwrite: Replace earlier masks in `out`.

        Returns:
            Each image's `path`, the path of its `mask`, and the share of it that is `foreground`.
                A multi-frame file has a row for each `frame`.
        """
        from lookalike.commands.segment.predict import predict_masks

        where = as_path(data), as_path(out), options_from(ColumnOptions, locals())
        return predict_masks(self._segmenter(), *where, overlays, probabilities, overwrite)

    def evaluate(
        self,
        data: AnyPath | None = None,
        *,
        masks: AnyPath,
        on: Split | None = None,
        label: str | None = None,
        label_separator: str | None = None,
        uncertain: Literal["unknown", "absent", "present"] | None = None,
        blank: Literal["unknown", "absent"] | None = None,
        grades: Sequence[str | int] | str | None = None,
        case: str | None = None,
        tile_size: int | None = None,
        microns_per_pixel: float | None = None,
        group: str | None = None,
        group_pattern: str | None = None,
        split: str | None = None,
        image_column: str | None = None,
        images: AnyPath | None = None,
        join: AnyPath | None = None,
        join_on: str | None = None,
        cache_dir: AnyPath | None = None,
    ) -> dict[str, Any]:
        """Score the segmenter's masks against true ones.

        The arguments from `label` to `join_on` describe `data`, and are refused without it.

        Args:
            data: A folder or a table; by default the run's own data. Images that the run trained on are left out.
            masks: The folder of true masks.
            on: The split to score: `"val"` or `"test"`; by default the run's test split, or all of `data`.
            label: The table's column of classes or findings, or its 0/1 columns with commas between them.
            label_separator: As in `train`.
            uncertain: As in `train`.
            blank: As in `train`.
            grades: As in `train`.
            case: As in `train`.
            tile_size: As in `train`.
            microns_per_pixel: As in `train`.
            group: The column or DICOM tag of patients, lesions or studies. By default the groups are found, and
                `"none"` switches that off. Patient ids are stored as keyed hashes.
            group_pattern: A regular expression whose first brackets find the group in a file's path.
            split: The column that says train, val or test. `"none"` ignores any given split.
            image_column: The column of paths or ids, if several could be meant.
            images: The folder of the table's images, if they do not lie beside it.
            join: A second table, for columns that the first lacks.
            join_on: The column that links the two tables, or `"FIRST=SECOND"` if its names differ.
            cache_dir: Where decoded images are kept; by default in the cache that the run was trained with.

        Returns:
            What `lookalike segment evaluate --json` prints, such as `dice`, `iou`, their `intervals`, and `per_class`.
        """
        from lookalike.commands.segment.evaluate import evaluate_masks

        where = as_path(masks), optional_path(data), options_from(ColumnOptions, locals())
        return evaluate_masks(self._run, *where, on, cache_of(self._run, cache_dir), self._device)

    def compare(
        self,
        masks: AnyPath,
        out: AnyPath | None = None,
        *,
        data: AnyPath | None = None,
        sources: Sequence[str] | str = (),
        classifiers: Sequence[str] | str = (),
        on: Split = "test",
        background_class: str | None = None,
        finding: str | None = None,
        recipe: Literal["default", "paper"] | None = None,
        encoder: AnyPath | None = None,
        image_size: int | Sequence[int] | str | None = None,
        threshold: float | None = None,
        minutes: float | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        seed: int | None = None,
        device: str | None = "same",
        settings: Mapping[str, Any] | None = None,
        cache_dir: AnyPath | None = None,
        overwrite: bool = False,
    ) -> dict[str, Any]:
        """Compare sources of maps, and the U-Nets that learn from them, as in table VI of the ADSL paper.

        The same call continues an interrupted comparison.

        Args:
            masks: The folder of true masks.
            out: The folder to write to; by default `mask-comparison` in the run.
            data: Another data set, which `masks` then belong to. They choose the thresholds and are scored, while the
                sources learn on the run's images. A table is read with the run's columns.
            sources: Any of attention, grad-cam, arl, edam, adsl, a-grouping and supervised; by default all.
            classifiers: The classifiers' backbones; by default resnet50. ARL and EDAM take the first.
            on: The split to score: `"val"` or `"test"`.
            background_class: A class with nothing to segment, such as `"normal"`.
            finding: The one to segment, if the images have several.
            recipe: `"default"` fits the hardware and the time; `"paper"` is the published pipeline.
            encoder: The U-Net's pretrained encoder: a timm name, a folder of weights, or `"none"`.
            image_size: What the U-Net sees: `224`, or height and width as `(168, 224)` or `"168x224"`.
            threshold: Where to cut the maps, between 0 and 1; by default it is chosen.
            minutes: The time for each source and each U-Net; 3 by default.
            epochs: Train for this many passes over the data, in place of a time.
            steps: Train for this many batches, in place of a time.
            seed: Seeds the training.
            device: `"cpu"`, `"cuda"` or `"mps"`; by default the same as the model's. `None` takes the best that is
                present.
            settings: Any of the segmenter's settings, such as `{"width": 32}`.
            cache_dir: Where decoded images are kept; by default in the cache that the run was trained with.
            overwrite: Start anew, and drop the rows that `out` holds.

        Returns:
            What `lookalike segment compare --json` prints: the table's `rows`, and the sources that `failed`, with why.
        """
        from lookalike.commands.segment.compare import compare_masks

        names = [[given] if isinstance(given, str) else given for given in (sources, classifiers)]
        folder, other = (optional_path(given) for given in (out, data))
        options = self._options(locals())
        return compare_masks(self._run, as_path(masks), folder, names[0], names[1], options, settings, on, other)

    def _options(self, arguments: dict[str, Any]) -> SegmentOptions:
        device = self._device if arguments["device"] == "same" else arguments["device"]
        return options_from(SegmentOptions, arguments | {"device": device})

    def _segmenter(self) -> Segmenter:
        """Loaded again when it has been replaced."""
        stamp = self._run.segmenter.stat().st_ctime_ns if self._run.segmenter.exists() else None
        if self._loaded is None or self._loaded[0] != stamp:
            self._loaded = stamp, open_segmenter(self._run, self._device)
        return self._loaded[1]
