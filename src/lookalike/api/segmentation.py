"""`model.segment`: the `segment` commands in Python."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lookalike.data.images.pictures import read_picture
from lookalike.planning.options import ColumnOptions, SegmentOptions, Split
from lookalike.segment.segmenter import Segmenter, open_segmenter
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder

AnyPath = str | Path


class Segmentation:
    """Each method takes its command's options, with underscores, and returns what `--json` prints."""

    def __init__(self, run: RunFolder, device: str) -> None:
        self._run, self._device = run, device
        self._loaded: tuple[int | None, Segmenter] | None = None

    def train(
        self, masks: AnyPath | None = None, *, settings: Mapping[str, Any] | None = None, **options: Any
    ) -> dict[str, Any]:
        """Learn masks from the class labels. Of `masks`, only those of the validation split are read."""
        from lookalike.commands.segment.train import train_segmenter

        return train_segmenter(self._run, _path(masks) if masks else None, self._options(options), settings)

    def probability(self, image: AnyPath) -> np.ndarray:
        """float32 (H, W) from 0 to 1, to match `lookalike.read_image`."""
        segmenter = self._segmenter()
        return segmenter.probability(read_picture(_path(image), segmenter.views))

    def mask(self, image: AnyPath) -> np.ndarray:
        """bool (H, W), to match `lookalike.read_image`."""
        return self.probability(image) > self._segmenter().threshold

    def predict(
        self,
        data: AnyPath,
        out: AnyPath,
        *,
        overlays: bool = False,
        probabilities: bool = False,
        overwrite: bool = False,
        **columns: Any,
    ) -> list[dict[str, Any]]:
        """Write a mask for each image to the folder `out`."""
        from lookalike.commands.segment.predict import predict_masks

        where = _path(data), _path(out), ColumnOptions(**columns)
        return predict_masks(self._segmenter(), *where, overlays, probabilities, overwrite)

    def evaluate(
        self,
        data: AnyPath | None = None,
        *,
        masks: AnyPath,
        on: Split | None = None,
        cache_dir: AnyPath | None = None,
        **columns: Any,
    ) -> dict[str, Any]:
        """Dice and IoU on the run's test split, or on other data."""
        from lookalike.commands.segment.evaluate import evaluate_masks

        where = _path(masks), _path(data) if data else None, ColumnOptions(**columns)
        return evaluate_masks(self._run, *where, on, Cache(cache_dir), self._device)

    def compare(
        self,
        masks: AnyPath,
        out: AnyPath | None = None,
        *,
        sources: Sequence[str] = (),
        classifiers: Sequence[str] = (),
        on: Split = "test",
        settings: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """ADSL's table VI."""
        from lookalike.commands.segment.compare import compare_masks

        names = [[given] if isinstance(given, str) else given for given in (sources, classifiers)]
        folder = _path(out) if out else None
        return compare_masks(self._run, _path(masks), folder, names[0], names[1], self._options(options), settings, on)

    def _options(self, options: dict[str, Any]) -> SegmentOptions:
        return SegmentOptions(device=options.pop("device", self._device), **options)

    def _segmenter(self) -> Segmenter:
        """Loaded again when it has been replaced."""
        stamp = self._run.segmenter.stat().st_ctime_ns if self._run.segmenter.exists() else None
        if self._loaded is None or self._loaded[0] != stamp:
            self._loaded = stamp, open_segmenter(self._run, self._device)
        return self._loaded[1]


def _path(path: AnyPath) -> Path:
    return Path(path).expanduser()
