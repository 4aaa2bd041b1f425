"""Masks from a box or from clicks: on one image, carried through a volume's slices, and to sharpen a rough map."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

import numpy as np
from PIL import Image
from scipy import ndimage
from scipy.special import expit

from lookalike.console import note
from lookalike.data.views import Box, Views, ViewSettings
from lookalike.errors import LookalikeError, Message, counted
from lookalike.io.masks import at_size, mask_at_size
from lookalike.io.pictures import Picture
from lookalike.io.reader import UnreadableImage
from lookalike.segment.prediction import Outliner
from lookalike.segment.sam import SIDE, Embedding, Prompt, Sam, require_sam
from lookalike.segment.slices import Slices, is_blank
from lookalike.settings import updated

_GRID, _MARGIN_OF_A_CARRIED_BOX = (SIDE // 2, SIDE // 2), 0.05
# An object has ended if its mask jumps, grows suddenly, or loses most of the contrast that it had to its surroundings.
_LEAST_SHARE_ON_THE_LAST_MASK, _LEAST_SHARE_OF_CONTRAST, _RING = 0.6, 0.4, 4
_MOST_PIECES, _LEAST_SHARE_OF_A_PIECE, _LEAST_SHARE_OF_A_REMAINDER = 3, 0.1, 0.2


def prompt_on(
    size: Sequence[int],
    box: Sequence[float] | None,
    inside: Sequence[Sequence[float]],
    outside: Sequence[Sequence[float]],
) -> Prompt:
    """Check a box and points on an image of this width and height. They are pixels, or fractions if none exceeds 1."""
    points = [(*point, is_inside) for points, is_inside in ((inside, True), (outside, False)) for point in points]
    if box is not None and not (len(box) == 4 and 0 <= box[0] < box[2] and 0 <= box[1] < box[3]):
        raise LookalikeError(
            "A box is left, top, right, bottom: in pixels from the top left corner, or as fractions up to 1."
        )
    if not all(len(point) == 3 and min(point) >= 0 for point in points):
        raise LookalikeError("A click is x, y: in pixels from the top left corner, or as fractions up to 1.")
    if box is None and not len(inside):
        raise LookalikeError("--click-outside only corrects a mask. Give --box or --click too.")
    width, height = size if max([*(box or ()), *(value for point in points for value in point[:2])]) > 1 else (1, 1)
    if (box and (box[0] >= width or box[1] >= height)) or any(x > width or y > height for x, y, _ in points):
        raise LookalikeError(f"The box or a click lies outside the image, which has {size[0]}×{size[1]} pixels.")
    return Prompt(
        (box[0] / width, box[1] / height, min(1, box[2] / width), min(1, box[3] / height)) if box else None,
        [(x / width, y / height, bool(is_inside)) for x, y, is_inside in points],
    )


class PromptedOutliner(Outliner):
    """Outlines the object that a box or some clicks point at, in one image or in one volume."""

    is_automatic = False

    def __init__(
        self,
        views: ViewSettings,
        device: str | None,
        box: Sequence[float] | None,
        inside: Sequence[Sequence[float]],
        outside: Sequence[Sequence[float]],
        slice_number: int | None,
    ) -> None:
        """`slice_number` counts a volume's slices from 0, as `lookalike.read_case` returns them."""
        require_sam()
        self.views, self.sequence = Views(updated(views, image_size=SIDE)), next(iter(views.sequences or ()), None)
        self._device, self._given, self._start = device, (box, inside, outside), slice_number

    @cached_property
    def _sam(self) -> Sam:
        return Sam(self._device)

    def of_pictures(self, pictures: Sequence[Picture]) -> np.ndarray:
        if self._start:
            raise LookalikeError("--slice is for volumes and clips, and this is a single image. Leave it out.")
        prompts = [prompt_on(picture.size, *self._given) for picture in pictures]
        return np.stack([self._outline(p.reduced, prompt)[None] for p, prompt in zip(pictures, prompts, strict=True)])

    def of_slices(self, slices: Slices) -> Iterator[np.ndarray | None]:
        """Outline the object in the chosen slice, and follow it through the slices on both sides until it ends."""
        start = 0 if self._start is None and len(slices) == 1 else self._start
        if start is None or not 0 <= start < len(slices):
            raise LookalikeError(
                f"Say with --slice which slice the box or the clicks lie on, from 1 to {len(slices)}. "
                "Python counts from 0."
            )
        size = slices.case.parts[start].read(self.views.window).size
        found = {start: self._outline(image := slices.image(start), prompt_on(size, *self._given))}
        length = len(slices) // max(1, len(slices.volumes))
        first, contrast = start // length * length, _contrast(image, found[start] > 0.5)
        for onwards in (range(start + 1, first + length), range(start - 1, first - 1, -1)):
            last = found[start] > 0.5
            for index in onwards:
                if (following := self._following(slices, index, last, contrast)) is None:
                    break
                found[index], last = following, following > 0.5
        if len(slices) > 1:
            ends = f"from {min(found) + 1} to {max(found) + 1}"
            note(f"The object was followed through {counted(len(found), 'slice')}, {ends}.")
        for index, part in enumerate(slices.case.parts):
            slices.case.full_sizes.setdefault(part, size)
            yield found[index][None] if index in found else None

    def _following(self, slices: Slices, index: int, last: np.ndarray, contrast: np.ndarray) -> np.ndarray | None:
        """Return the object's probabilities in the next slice, or None if the object does not go on there."""
        try:
            image = slices.image(index)
        except UnreadableImage:
            return None
        return _followed(partial(self._outline, image), image, last, contrast)

    def _outline(self, image: Image.Image, prompt: Prompt) -> np.ndarray:
        return probabilities_of(self._sam.outline(self._sam.embed(image), prompt), prompt)


def _followed(
    outline: Callable[[Prompt], np.ndarray], image: Image.Image, last: np.ndarray, contrast: np.ndarray
) -> np.ndarray | None:
    """Return the probabilities in `image` of the object whose mask was `last` a slice before, or None if it has ended.

    `outline` gives a prompt's probabilities in this image, and `contrast` is the object's contrast in its first slice.
    """
    if not last.any() or is_blank(image):
        return None
    mask = (probabilities := outline(Prompt(box_around(last, _MARGIN_OF_A_CARRIED_BOX)))) > 0.5
    on_the_last = (mask & ndimage.binary_dilation(last, iterations=2)).sum()
    if not mask.any() or on_the_last < _LEAST_SHARE_ON_THE_LAST_MASK * mask.sum():
        return None
    stands_out = _contrast(image, mask) @ contrast >= _LEAST_SHARE_OF_CONTRAST * contrast @ contrast
    return probabilities if stands_out else None


def carried(
    sam: Sam,
    embedding: Embedding,
    image: Image.Image,
    mask: np.ndarray,
    last: np.ndarray,
    start: tuple[Image.Image, np.ndarray],
) -> np.ndarray | None:
    """Carry an object into one more slice, whose boolean mask (H, W) is `mask` so far.

    `last` is the object's mask in the slice before, and `start` the image and the object's mask where it was outlined.
    The result (2, H, W) is the slice's mask with the object in place of the pieces that it touches, and the object
    alone. It is None if the object has ended.
    """

    def outline(prompt: Prompt) -> np.ndarray:
        return probabilities_of(sam.outline(embedding, prompt), prompt)

    contrast = _contrast(start[0], mask_at_size(start[1], _GRID))
    if (probabilities := _followed(outline, image, mask_at_size(last, _GRID), contrast)) is None:
        return None
    if not (found := at_size(probabilities, mask.shape) > 0.5).any():
        return None
    pieces = ndimage.label(mask)[0]
    return np.stack([found | (mask & ~np.isin(pieces, pieces[found])), found])


def main_piece(mask: np.ndarray, box: Box | None) -> np.ndarray:
    """Return the piece of a boolean mask that has the most pixels in the box, or else in the whole image."""
    pieces, (height, width) = ndimage.label(mask)[0], mask.shape
    left, top, right, bottom = (np.array(box or (0, 0, 1, 1)) * (width, height, width, height)).astype(int)
    areas = np.bincount(pieces[top : bottom + 1, left : right + 1].ravel())[1:]
    if not areas.any():
        raise LookalikeError(Message("There is nothing to carry. Outline the object on this slice first."))
    return np.asarray(pieces == areas.argmax() + 1)


def probabilities_of(logits: np.ndarray, prompt: Prompt) -> np.ndarray:
    """Turn SAM's logits into probabilities on a finer grid, without any specks that lie wholly outside the box."""
    values = expit(at_size(logits, _GRID))
    if prompt.box and not prompt.clicks:
        left, top, right, bottom = (round(edge * len(values)) for edge in prompt.box)
        pieces = ndimage.label(values > 0.5)[0]
        values[(pieces > 0) & ~np.isin(pieces, pieces[top : bottom + 1, left : right + 1])] = 0
    return np.asarray(values)


def corrected(sam: Sam, embedding: Embedding, mask: np.ndarray, prompt: Prompt) -> np.ndarray:
    """Return a boolean mask (H, W) after a user's box and clicks.

    The prompt's object is added, and replaces the pieces that reach into its box. A click outside also cuts the object
    at that point from what remains of the old mask.
    """

    def outlined(prompt: Prompt) -> np.ndarray:
        return at_size(probabilities_of(sam.outline(embedding, prompt), prompt), mask.shape) > 0.5

    (height, width), kept = mask.shape, mask.copy()
    if prompt.box:
        left, top, right, bottom = (np.array(prompt.box) * (width, height, width, height)).astype(int)
        pieces = ndimage.label(kept)[0]
        kept &= ~np.isin(pieces, pieces[top : bottom + 1, left : right + 1])
    for x, y, is_inside in prompt.clicks:
        if not is_inside and kept[place := (min(int(y * height), height - 1), min(int(x * width), width - 1))]:
            piece = (pieces := ndimage.label(kept)[0]) == pieces[place]
            remains = ndimage.label(piece & ~outlined(Prompt(None, [(x, y, True)])))[0]
            are_large = np.bincount(remains.ravel()) >= _LEAST_SHARE_OF_A_REMAINDER * piece.sum()
            kept[piece] = (are_large[remains] & (remains > 0))[piece]
    return kept | outlined(prompt) if prompt.box or any(click[2] for click in prompt.clicks) else kept


def box_around(mask: np.ndarray, margin: float = 0) -> Box:
    """Return the box around a mask as fractions of the image, widened on each side by a share of its size."""
    rows, columns = np.nonzero(mask)
    low, high = np.array([columns.min(), rows.min()]), np.array([columns.max(), rows.max()]) + 1
    edges = np.array([low - margin * (high - low), high + margin * (high - low)]) / mask.shape[::-1]
    left, top, right, bottom = edges.clip(0, 1).ravel().tolist()
    return left, top, right, bottom


def sharpened(sam: Sam, image: Image.Image, maps: np.ndarray, threshold: float) -> np.ndarray:
    """Return an image's maps (K, h, w), each averaged with SAM's masks for the boxes around its largest pieces.

    The result is cut at the same threshold. The average is better than SAM's mask alone, which errs where a box does.
    """
    if not (maps > threshold).any():
        return maps
    embedding, result, levels = sam.embed(image), maps.copy(), (0, threshold, min(1, 2 * threshold))
    for values, sharp in zip(maps, result, strict=True):
        pieces, count = ndimage.label(values > threshold)
        areas, outlined = np.bincount(pieces.ravel())[1:], np.zeros(values.shape)
        for piece in np.argsort(-areas)[:_MOST_PIECES]:
            if areas[piece] >= _LEAST_SHARE_OF_A_PIECE * areas.max():
                logits = sam.outline(embedding, Prompt(box_around(pieces == piece + 1)))
                outlined = np.maximum(outlined, expit(at_size(logits, values.shape)))
        if count:
            sharp[:] = np.interp((np.interp(values, levels, (0, 0.5, 1)) + outlined) / 2, (0, 0.5, 1), levels)
    return result


def _contrast(image: Image.Image, mask: np.ndarray) -> np.ndarray:
    """Return by how much the mean colour inside a mask exceeds that of a ring around it."""
    ring, pixels = (
        ndimage.binary_dilation(mask, iterations=_RING) & ~mask,
        np.asarray(image.resize(mask.shape[::-1]), float),
    )
    return np.asarray(pixels[mask].mean(axis=0) - pixels[ring].mean(axis=0)) if ring.any() else np.zeros(3)
