"""A segmenter's description, and predicting masks with a run's segmenter, which needs no PyTorch on a CPU."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from lookalike.config.segmenter import SegmentSettings
from lookalike.data.cases import CaseKind
from lookalike.data.views import Views, ViewSettings, batch_size_for
from lookalike.errors import LookalikeError
from lookalike.inference.description import Architecture
from lookalike.inference.graph import SavedNetwork, StoredGraph
from lookalike.inference.runtime import Graph
from lookalike.io.masks import at_size
from lookalike.io.pictures import Picture
from lookalike.io.structures import Structure, label_values
from lookalike.networks.opening import device_name, graph_in
from lookalike.segment.simple import SimpleRules
from lookalike.segment.slices import Slices
from lookalike.settings import Settings, parse_settings
from lookalike.storage.run_folder import RunFolder
from lookalike.storage.versions import read_json

DESCRIPTION_FILE = "segmenter.json"
_SHARE_OF_A_SPECK = 0.002


class CrossValidation(Settings):
    """The Dice of the proxy masks on the drawn masks, each of which was predicted without learning from it."""

    dice: float
    interval: tuple[float, float]
    masks: int
    """The number of drawn masks with an object that were scored."""
    folds: int


class ProbeRecord(Settings):
    """How the maps are made from the probe, as decided by the masks that it learned from."""

    maps: Literal["probe", "product", "attention"]
    """Whether the maps are the probe's, the model's attention, or the product of both."""
    full_peaks: tuple[float, ...]
    """For each structure, the height from which a map's peak counts in full. A lower peak makes the map fainter."""


class Record(Settings):
    """A record of how much data the segmenter's training used, and which thresholds it chose."""

    masks_seen: int
    """The number of validation images whose masks were read."""
    masks_learned_from: int = 0
    """The number of images or volumes whose true masks the U-Net was trained on."""
    proxies: int
    """The number of training images that got a proxy mask."""
    steps: int
    threshold: float
    """The threshold that turned the maps into proxy masks."""
    chosen_by: Literal["masks", "drawings", "attention", "setting", "halfway", "otsu"]
    sharpened: int = 0
    """The number of proxy masks that SAM sharpened."""
    probe: ProbeRecord | None = None
    cross_validation: CrossValidation | None = None
    output_threshold: float = 0.5
    """The probability above which the U-Net's output counts as foreground."""
    least_peak: float = 0
    """A map whose highest probability is no more than this is scaled down, so that it gives an empty mask."""
    curve: list[float] | None = None
    """The mean Dice of the thresholded maps against the true validation masks, at each of `THRESHOLDS`."""
    validation_dice: float | None = None


class Description(Settings):
    settings: SegmentSettings
    encoder: Architecture | None
    views: ViewSettings
    record: Record
    simple_rules: SimpleRules
    structures: tuple[Structure, ...] = ()
    """The structures that the U-Net outlines. If there are none, it has one foreground without a name."""
    cases: CaseKind = CaseKind()
    """How the run joined images into cases, if the segmenter was trained on volumes or other cases of many images."""


class Outliner:
    """Anything that outlines images and volumes: the run's segmenter, or SAM with a box."""

    views: Views
    threshold = 0.5
    structures: Sequence[Structure] = ()
    sequence: str | None = None
    learned_from_files = False
    """Whether the slices of a series must be shown as single files would be."""
    is_automatic = True

    def of_pictures(self, pictures: Sequence[Picture]) -> Iterable[np.ndarray]:
        """Return each structure's probabilities (K, h, w) in each picture."""
        raise NotImplementedError

    def of_slices(self, slices: Slices) -> Iterator[np.ndarray | None]:
        """Yield the probabilities (K, h, w) in each image of a case, or None for an image that has no mask."""
        raise NotImplementedError

    def masks(self, probabilities: np.ndarray, size: Sequence[int]) -> np.ndarray:
        """Turn one image's probabilities (K, h, w) into a boolean mask of each structure, with this height and width.

        Structures that were learned from one map of labels never overlap.
        """
        if not (present := np.flatnonzero(probabilities.max(axis=(1, 2)) > self.threshold)).size:
            return np.zeros((len(probabilities), *size), bool)
        masks, values = (
            np.zeros((len(probabilities), *size), bool),
            np.stack([at_size(probabilities[k], size) for k in present]),
        )
        masks[present] = values > self.threshold
        if label_values(self.structures) and present[1:].size:
            masks[present] &= values.argmax(axis=0) == np.arange(len(present))[:, None, None]
        return masks


class MaskPredictor(Outliner):
    """Turns images into masks. A subclass runs the U-Net."""

    def __init__(self, description: Description) -> None:
        self.description = description
        self.views, self.threshold = Views(description.views), description.record.output_threshold
        self.structures, self.sequence = description.structures, description.settings.sequence
        self.learned_from_files = not description.cases.whole

    def per_structure(self, images: Sequence[Image.Image]) -> np.ndarray:
        """Return each pixel's probability of belonging to each structure, as (B, K, h, w) at the U-Net's image size."""
        size = self.views.height, self.views.width
        return self._run(whole_frames(images, size)).reshape(len(images), -1, *size)

    def probabilities(self, images: Sequence[Image.Image]) -> np.ndarray:
        """Return each pixel's highest probability among the structures, as (B, h, w) at the U-Net's image size."""
        return self.per_structure(images).max(axis=1)

    def of_pictures(self, pictures: Sequence[Picture]) -> np.ndarray:
        return self.per_structure([picture.reduced for picture in pictures])

    def of_slices(self, slices: Slices) -> Iterator[np.ndarray | None]:
        images = slices.images()
        while batch := list(islice(images, batch_size_for(self.views))):
            found = iter(self.per_structure(shown) if (shown := list(filter(None, batch))) else ())
            yield from (None if image is None else next(found) for image in batch)

    def doubt(self, probabilities: np.ndarray, label: str) -> float:
        """Return how doubtful the mask with these probabilities (K, h, w) is, from 0 to 1, in an image of this class.

        The doubt is 1 minus the Dice between the masks at a lenient and at a strict threshold, for the worst structure.
        It is 1 if a single image's class and its mask disagree about whether there is an object.
        """
        background = self.description.settings.background_class
        is_known = background and label and self.learned_from_files
        if is_known and (probabilities.max() > self.threshold) == (label == background):
            return 1.0
        lenient, strict = (
            (probabilities > t).mean(axis=(1, 2)) for t in (self.threshold / 3, (2 + self.threshold) / 3)
        )
        return float(((lenient - strict) / (lenient + strict + _SHARE_OF_A_SPECK)).max())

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
