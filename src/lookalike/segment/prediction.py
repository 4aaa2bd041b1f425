"""A segmenter's description, and predicting masks with a run's segmenter, which needs no PyTorch on a CPU."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from lookalike.config.segmenter import SegmentSettings
from lookalike.data.views import Views, ViewSettings
from lookalike.errors import LookalikeError
from lookalike.inference.description import Architecture
from lookalike.inference.graph import SavedNetwork, StoredGraph
from lookalike.inference.runtime import Graph
from lookalike.io.masks import at_size
from lookalike.io.pictures import Picture
from lookalike.networks.opening import device_name, graph_in
from lookalike.segment.simple import SimpleRules
from lookalike.settings import Settings, parse_settings
from lookalike.storage.run_folder import RunFolder
from lookalike.storage.versions import read_json

DESCRIPTION_FILE = "segmenter.json"


class Record(Settings):
    """A record of how much data the segmenter's training used, and which thresholds it chose."""

    masks_seen: int
    """The number of validation images whose masks were read."""
    proxies: int
    """The number of training images that got a proxy mask."""
    steps: int
    threshold: float
    """The threshold that turned the attention maps into proxy masks."""
    chosen_by: Literal["masks", "setting", "halfway", "otsu"]
    output_threshold: float = 0.5
    """The probability above which the U-Net's output counts as foreground."""
    curve: list[float] | None = None
    """The mean Dice of the thresholded maps against the true validation masks, at each of `THRESHOLDS`."""
    validation_dice: float | None = None


class Description(Settings):
    settings: SegmentSettings
    encoder: Architecture | None
    views: ViewSettings
    record: Record
    simple_rules: SimpleRules


class MaskPredictor:
    """Turns images into masks. A subclass runs the U-Net."""

    def __init__(self, description: Description) -> None:
        self.description = description
        self.views, self.threshold = Views(description.views), description.record.output_threshold

    def probabilities(self, images: Sequence[Image.Image]) -> np.ndarray:
        """Return each pixel's probability of being foreground, as (B, h, w) at the U-Net's image size."""
        return self._run(whole_frames(images, (self.views.height, self.views.width)))

    def probability(self, picture: Picture) -> np.ndarray:
        """Return each pixel's probability of being foreground, as (H, W) at the picture's original size."""
        return at_size(self.probabilities([picture.reduced])[0], picture.size[::-1]).clip(0, 1)

    def _run(self, pixels: np.ndarray) -> np.ndarray:
        raise NotImplementedError


class _GraphSegmenter(MaskPredictor):
    def __init__(self, description: Description, graph: Graph) -> None:
        super().__init__(description)
        self._graph = graph

    def _run(self, pixels: np.ndarray) -> np.ndarray:
        return self._graph.run(pixels, outputs=1)[0]


def whole_frames(images: Sequence[Image.Image], size: tuple[int, int]) -> np.ndarray:
    """Resize the images and stack them as pixels (B, H, W, 3). A mask covers its whole image, so nothing is cropped."""
    return np.array([image.resize(size[::-1], Image.Resampling.BICUBIC) for image in images])


def open_mask_predictor(run: RunFolder, device: str | None) -> MaskPredictor:
    """Open the run's segmenter as a graph on a CPU, and otherwise in PyTorch."""
    description = read_segmenter_description(segmenter_folder(run))
    if device_name(device) == "cpu" and (stored := ensure_segmenter_graph(run)):
        return _GraphSegmenter(description, stored.graph)
    from lookalike.segment.segmenter import open_segmenter

    return open_segmenter(run, device)


def ensure_segmenter_graph(run: RunFolder) -> StoredGraph | None:
    """Return the graph of the run's segmenter, and store it first if it is missing."""
    return graph_in(run.segmenter, DESCRIPTION_FILE, partial(_trace, run))


def segmenter_folder(run: RunFolder) -> Path:
    run.require_model()
    if not run.segmenter.exists():
        raise LookalikeError(f"{run.path} has no segmenter yet. Make one with `lookalike segment train`.")
    return run.segmenter


def read_segmenter_description(folder: Path) -> Description:
    content = read_json(folder / DESCRIPTION_FILE, "segmenter")
    try:
        return parse_settings(Description, content)
    except LookalikeError as error:
        raise damaged(folder) from error


def damaged(folder: Path) -> LookalikeError:
    return LookalikeError(
        f"{folder} is damaged. Restore the folder from a backup, or run `lookalike segment train` with --overwrite."
    )


def _trace(run: RunFolder, saved: SavedNetwork) -> StoredGraph:
    from lookalike.networks.tracing import Calling, trace
    from lookalike.segment.segmenter import open_segmenter

    segmenter = open_segmenter(run, "cpu")
    module = Calling(segmenter.unet, lambda pixels: (segmenter.over_flips(pixels),))
    return StoredGraph(saved, trace(module, segmenter.views, ["probability"], saved.tensors()), {})
