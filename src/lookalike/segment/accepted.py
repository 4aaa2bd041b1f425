"""The masks that users have accepted on the web page, and a run's best mask for any image."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from PIL import Image
from pydantic import Field, NonNegativeInt, model_validator

from lookalike.data.views import Views, ViewSettings
from lookalike.errors import LookalikeError, Message
from lookalike.io.masks import Regions, UnusableMask, mask_at_size
from lookalike.io.pictures import Picture
from lookalike.io.structures import Structure
from lookalike.segment.prediction import MaskPredictor, Outliner, open_mask_predictor
from lookalike.segment.slices import Slices
from lookalike.settings import Settings
from lookalike.storage.label_log import Edit
from lookalike.storage.mask_log import MaskLog, mask_key, split_mask_key
from lookalike.storage.run_folder import RunFolder

LONGEST_SIDE = 1024
"""The mask of a larger image is drawn and kept at a reduced size."""
_Side = Annotated[int, Field(ge=1, le=LONGEST_SIDE)]
_WHITE = 255
Origin = Literal["accepted", "predicted", "none"]


class RunLengths(Settings):
    """The masks of one image, one for each structure."""

    width: _Side
    height: _Side
    runs: list[list[NonNegativeInt]] = Field(min_length=1, max_length=255)
    """For each structure, the lengths of the runs of pixels, row by row. They alternate, beginning outside the mask."""

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if any(sum(runs) != self.width * self.height for runs in self.runs):
            raise ValueError("the runs of each structure must add up to width × height")
        return self

    def decoded(self) -> np.ndarray:
        """Return the masks as booleans (K, H, W)."""
        masks = [np.repeat(np.arange(len(runs)) % 2 == 1, runs) for runs in self.runs]
        return np.reshape(masks, (-1, self.height, self.width))


def run_lengths(masks: np.ndarray) -> RunLengths:
    """Encode boolean masks (K, H, W)."""
    changes = (np.flatnonzero(np.diff(mask.ravel(), prepend=False)) for mask in masks)
    runs = [np.diff(places, prepend=0, append=masks[0].size).tolist() for places in changes]
    return RunLengths(width=masks.shape[2], height=masks.shape[1], runs=runs)


class AcceptedMask(RunLengths):
    structures: tuple[Structure, ...] = ()
    """The structures that the user was asked to outline. Nothing is known about any others."""

    def outlines(self, structures: Sequence[Structure]) -> bool:
        """Return whether this mask says where each of the structures is. Any mask outlines one unnamed foreground."""
        if not self.structures:
            return len(structures) < 2
        return {s.name.casefold() for s in structures} <= {s.name.casefold() for s in self.structures}

    def masks(self, structures: Sequence[Structure], size: Sequence[int]) -> np.ndarray:
        """Return the masks (K, H, W) of structures that this mask `outlines`, at this height and width."""
        masks, names = self.decoded(), [structure.name.casefold() for structure in self.structures]
        if structures and names:
            masks = masks[[names.index(structure.name.casefold()) for structure in structures]]
        else:
            masks = np.asarray(masks.any(axis=0, keepdims=True))
        return masks if masks.shape[1:] == tuple(size) else np.stack([mask_at_size(mask, size) for mask in masks])

    def regions(self, structures: Sequence[Structure], size: Sequence[int] | None = None) -> Regions:
        """Return the mask as a true mask, by default at the size at which it was drawn."""
        if not self.outlines(structures):
            raise UnusableMask("its mask was accepted on the page for other structures")
        keys: list[str | int] = [structure.name for structure in structures]
        masks = self.masks(structures, size or (self.height, self.width))
        return Regions(masks.shape[1:], dict(zip(keys or [_WHITE], masks, strict=True)))


class RunMasks:
    """A run's segmenter and its accepted masks. Both may change while this object is in use."""

    def __init__(self, run: RunFolder, device: str | None) -> None:
        self.log, self.device, self._run = MaskLog(run.path), device, run
        self._loaded: tuple[int | None, MaskPredictor] | None = None

    @property
    def has_segmenter(self) -> bool:
        return self._run.segmenter.exists()

    @property
    def has_any(self) -> bool:
        return self.has_segmenter or bool(self.log.labels())

    def segmenter(self) -> MaskPredictor:
        """Return the run's segmenter, and load it again if it has been replaced since the last call."""
        if not self.has_segmenter and self._run.model.exists():
            raise LookalikeError(Message("The run has no segmenter yet. Make one with `lookalike segment train`."))
        stamp = self._run.segmenter.stat().st_ctime_ns if self.has_segmenter else None
        if self._loaded is None or self._loaded[0] != stamp:
            self._loaded = stamp, open_mask_predictor(self._run, self.device)
        return self._loaded[1]

    def state(self) -> Hashable:
        """Return a cache key that changes with the segmenter and with every edit."""
        return self.has_segmenter and self.segmenter(), self.log.state()

    def structures(self) -> Sequence[Structure]:
        """Return the structures to outline: the segmenter's, or without one those of the latest accepted mask."""
        return self.segmenter().structures if self.has_segmenter else self.latest_structures()

    def latest_structures(self) -> tuple[Structure, ...]:
        edits = self.log.edits()
        return _parsed(edits[-1].labels[0]).structures if edits else ()

    def accept(self, digest: str, number: int, drawn: RunLengths, structures: Sequence[Structure]) -> Edit:
        text = AcceptedMask(**drawn.model_dump(include=set(RunLengths.model_fields)), structures=tuple(structures))
        return self.log.add(lambda: {mask_key(digest, number): text.model_dump_json()})

    def accepted(self, digest: str, number: int = 0) -> AcceptedMask | None:
        return _parsed(text) if (text := self.log.labels().get(mask_key(digest, number))) else None

    def all_accepted(self) -> dict[str, dict[int, AcceptedMask]]:
        """Return the accepted masks by their case's digest, and then by their image's number in that case."""
        found = defaultdict[str, dict[int, AcceptedMask]](dict)
        for key, text in self.log.labels().items():
            digest, number = split_mask_key(key)
            found[digest][number] = _parsed(text)
        return dict(found)

    def best(
        self, digest: str, number: int, reduce: Callable[[Views], Image.Image], size: Sequence[int]
    ) -> tuple[np.ndarray, Origin]:
        """Return an image's accepted or else its predicted masks (K, H, W) at this height and width, and their origin.

        `reduce` reads the image for the segmenter's views.
        """
        structures = self.structures()
        if (accepted := self.accepted(digest, number)) and accepted.outlines(structures):
            return accepted.masks(structures, size), "accepted"
        if not self.has_segmenter:
            return np.zeros((len(structures) or 1, *size), bool), "none"
        segmenter = self.segmenter()
        return segmenter.masks(segmenter.per_structure([reduce(segmenter.views)])[0], size), "predicted"

    def require_any(self) -> None:
        if not self.has_any:
            raise LookalikeError(
                Message("The run has no segmenter and no accepted masks. Make one with `lookalike segment train`.")
            )


class AcceptedOutliner(Outliner):
    """Gives the masks that were accepted, so that they can be written like predicted masks."""

    is_automatic = False

    def __init__(self, masks: RunMasks, views: ViewSettings, digests: dict[Path, str]) -> None:
        """`digests` has the digest of each case, by its path."""
        self.views, self.structures, self._digests = Views(views), masks.latest_structures(), digests
        self.sequence = masks.segmenter().sequence if masks.has_segmenter else next(iter(views.sequences or ()), None)
        self._accepted = masks.all_accepted()

    def of_pictures(self, pictures: Sequence[Picture]) -> list[np.ndarray]:
        return [self._values(self._accepted[self._digests[picture.path]][0]) for picture in pictures]

    def of_slices(self, slices: Slices) -> Iterator[np.ndarray | None]:
        accepted = self._accepted[self._digests[slices.files.path]]
        # Reading the images records their sizes, which their masks then get.
        for number, _ in zip(slices.numbers, slices.images(), strict=True):
            yield self._values(accepted[number]) if number in accepted else None

    def _values(self, mask: AcceptedMask) -> np.ndarray:
        return mask.masks(self.structures, (mask.height, mask.width)).astype(np.float32)


def _parsed(text: str) -> AcceptedMask:
    try:
        return AcceptedMask.model_validate_json(text)
    except ValueError as error:
        raise LookalikeError(Message("The log of masks is damaged. Restore mask-edits.jsonl in the run.")) from error
