"""Finding images that show the same picture, within a data set or among a run's held-out images."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.cluster.hierarchy import DisjointSet
from scipy.fft import dct
from scipy.ndimage import gaussian_filter1d
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lookalike.cache.records import COLOUR_SIDE, SIDE, Thumbnails
from lookalike.cache.survey import survey
from lookalike.checks.fine_detail import agreement_margin
from lookalike.console import muted, progress_bar
from lookalike.data.cases import files_of
from lookalike.data.dataset import Case, Dataset, group_codes
from lookalike.errors import some_of
from lookalike.io.raster import Window
from lookalike.storage.cache import Cache

# --- Pairs of images that show the same picture, though resized, recompressed, flipped or turned.
#
# Similar images share their coarse shape, and copies share their detail too. Small thumbnails find
# the candidates, and `fine_detail` confirms each candidate on larger thumbnails.

_FREQUENCY = np.hypot(*np.mgrid[:SIDE, :SIDE]).astype(np.float32)
# A natural image's amplitudes fall with their frequency. This levels them, and fades out what resizing spoils.
_WEIGHTS = (_FREQUENCY / 10) ** 1.5 * np.exp(-((_FREQUENCY / 22) ** 4))
_COSINES = dct(np.eye(SIDE, dtype=np.float32), axis=0, norm="ortho")
_BLUR = gaussian_filter1d(np.eye(SIDE, dtype=np.float32), 1.5, axis=0)
_NOISE = 4
_SIGNS = np.where(np.arange(SIDE) % 2, -1, 1).astype(np.float32)
_PLACES = np.arange(3 * COLOUR_SIDE**2).reshape(COLOUR_SIDE, COLOUR_SIDE, 3)
_POSES = np.array(
    [
        one[::down, ::across].ravel()
        for one in (_PLACES, _PLACES.swapaxes(0, 1))
        for down in (1, -1)
        for across in (1, -1)
    ]
)
"""For each pose, the order in which it has a thumbnail's colours."""
_SEARCHED = 16
_LEAST_LIKENESS, _LEAST_LIKENESS_TO_CHECK = 0.87, 0.85
_MOST_COLOUR_DIFFERENCE, _LEAST_DETAIL = 12, 3
_TREES, _LEAF, _AT_ONCE = 10, 256, 4096
_MOST_REFUTED, _CLEARLY_LARGER = 3, 1.2
_TURNS = {4: Image.Transpose.TRANSPOSE, 2: Image.Transpose.FLIP_TOP_BOTTOM, 1: Image.Transpose.FLIP_LEFT_RIGHT}
"""What each bit of a pose does to an image, in this order."""


@dataclass(frozen=True)
class Pair:
    first: int
    second: int
    likeness: float
    """The correlation of their thumbnails' detail."""
    pose: int = 0
    """The flips that bring the second image into the pose of the first, as in `_TURNS`."""

    @property
    def turned(self) -> bool:
        return self.pose > 0


def near_duplicates(thumbnails: Thumbnails, rows: np.ndarray, groups: np.ndarray) -> list[Pair]:
    """Among `rows`, in time N log N. Of many copies of one picture, only enough pairs to link them are found."""
    if len(rows) < 2:
        return []
    candidates = _candidates(thumbnails, rows)
    alike = [pair for part in _parts(candidates) for pair in _alike(thumbnails, rows[part])]
    return sorted(_confirmed(thumbnails, alike, groups), key=lambda pair: (pair.first, pair.second)) if alike else []


def _parts(rows: np.ndarray) -> Iterator[np.ndarray]:
    return (rows[start : start + _AT_ONCE] for start in range(0, len(rows), _AT_ONCE))


def _detail(grey: np.ndarray) -> np.ndarray:
    """(N, SIDE, SIDE) of unit length, or 0 for a blank image."""
    fine = _COSINES.T @ (_COSINES @ grey.astype(np.float32) @ _COSINES.T * _WEIGHTS) @ _COSINES
    # Each region gets one vote, or a device's frame and lettering would outweigh what lies within.
    fine /= np.sqrt(_BLUR @ fine**2 @ _BLUR.T + _NOISE**2)
    detail = _COSINES @ fine @ _COSINES.T
    lengths = np.linalg.norm(detail, axis=(1, 2), keepdims=True)
    return detail / np.where(lengths < _LEAST_DETAIL, np.inf, lengths).astype(np.float32)


def _key(grey: np.ndarray) -> np.ndarray:
    """A flip only changes signs in a cosine transform, and a quarter turn also transposes it. This ignores both."""
    sizes = np.abs(_detail(grey)[:, :_SEARCHED, :_SEARCHED])
    key = (sizes + sizes.swapaxes(1, 2))[:, *np.triu_indices(_SEARCHED)]
    return key / np.maximum(np.linalg.norm(key, axis=1, keepdims=True), 1e-9)


def _candidates(thumbnails: Thumbnails, rows: np.ndarray) -> np.ndarray:
    """(M, 2) places in `rows`: each with its nearest in its leaf of each of several random trees."""
    keys = np.empty((len(rows), _SEARCHED * (_SEARCHED + 1) // 2), np.float32)
    for own, part in zip(_parts(keys), _parts(rows), strict=True):
        own[:] = _key(thumbnails.grey[part])
    rng, found = np.random.default_rng(0), []
    for _ in range(_TREES):
        for leaf in _leaves(keys, np.arange(len(keys)), rng):
            pairs = _nearest_in(leaf, keys)
            # The more images, the more keys are close by chance. Colours rule most out for far less than detail does.
            found.append(pairs[_colours_agree(thumbnails.colours, rows[pairs]).any(axis=1)] @ [len(rows), 1])
    return np.stack(np.divmod(np.unique(np.concatenate(found)), len(rows)), axis=1)


def _nearest_in(leaf: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """(M, 2), of those that are close enough to check."""
    likeness = keys[leaf] @ keys[leaf].T
    # Looking only at later rows links a whole set, where mutual nearest pairs would fall apart.
    likeness[np.tri(len(leaf), dtype=bool)] = 0
    nearest = likeness.argmax(axis=1)
    close = likeness[np.arange(len(leaf)), nearest] >= _LEAST_LIKENESS_TO_CHECK
    return np.sort(np.stack([leaf[close], leaf[nearest[close]]], axis=1))


def _leaves(keys: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    if len(rows) <= _LEAF:
        yield rng.permutation(rows)
        return
    direction = np.subtract(*keys[rng.choice(rows, 2, replace=False)])
    along = np.concatenate([keys[part] @ direction for part in _parts(rows)])
    for half in np.array_split(rows[np.argsort(along, kind="stable")], 2):
        yield from _leaves(keys, half, rng)


def _likeness(grey: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """(M, 8): for each pose, by whether it is transposed, flipped down and flipped across."""
    ours, theirs = (_detail(grey[rows]) for rows in pairs.T)
    signs = np.stack([np.ones_like(_SIGNS), _SIGNS])
    likeness = np.stack([signs @ (ours * one) @ signs.T for one in (theirs, theirs.swapaxes(1, 2))], axis=1)
    return likeness.reshape(len(pairs), -1)


def _colours_agree(colours: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """(M, 8): for each pose, as in `_likeness`."""
    ours, theirs = (colours[rows].reshape(len(pairs), _POSES.shape[1]).astype(np.int16) for rows in pairs.T)
    return np.abs(theirs[:, _POSES] - ours[:, None]).mean(axis=2) <= _MOST_COLOUR_DIFFERENCE


def _alike(thumbnails: Thumbnails, pairs: np.ndarray) -> Iterator[Pair]:
    """The pairs whose small thumbnails agree in detail and in colour."""
    likeness = np.min([_likeness(grey, pairs) for grey in (thumbnails.grey, *thumbnails.further)], axis=0)
    best, poses = likeness.max(axis=1), likeness.argmax(axis=1)
    agree = _colours_agree(thumbnails.colours, pairs)[np.arange(len(pairs)), poses]
    for index in np.flatnonzero((best >= _LEAST_LIKENESS) & agree):
        first, second = pairs[index].tolist()
        yield Pair(first, second, min(1.0, float(best[index])), int(poses[index]))


def _confirmed(thumbnails: Thumbnails, pairs: list[Pair], groups: np.ndarray) -> list[Pair]:
    """The pairs whose fine detail agrees too, without those that closer pairs have linked already."""
    rows = sorted({row for pair in pairs for row in (pair.first, pair.second)})
    fine, linked, refuted, confirmed = thumbnails.read_fine(rows), DisjointSet(rows), Counter[int](), []
    largest_side: dict[int, int] = {}  # By the row that stands for a set in `linked`.
    with progress_bar("Confirming duplicates", len(pairs)) as advance:
        for pair in sorted(pairs, key=lambda pair: -pair.likeness):
            advance(1)
            ends = pair.first, pair.second
            # A copy is among an image's closest candidates. This bounds the work where all images look alike.
            if linked.connected(*ends) or min(refuted[row] for row in ends) >= _MOST_REFUTED:
                continue
            ours, theirs = fine(pair.first), fine(pair.second)
            sides = [min(images[0].size) for images in (ours, theirs)]
            largest = [largest_side.get(linked[row], side) for row, side in zip(ends, sides, strict=True)]
            # A reduced copy has one original. It must not join two sets that their larger images can tell apart.
            if min(largest) > _CLEARLY_LARGER * min(sides):
                continue
            same_group, images = groups[pair.first] == groups[pair.second], zip(ours, theirs, strict=True)
            if sum(agreement_margin(a, _posed(b, pair.pose), same_group) for a, b in images) >= 0:
                linked.merge(*ends)
                largest_side[linked[pair.first]] = max(largest)
                confirmed.append(pair)
            else:
                refuted.update(ends)
    return confirmed


def _posed(image: Image.Image, pose: int) -> Image.Image:
    for bit, turn in _TURNS.items():
        if pose & bit:
            image = image.transpose(turn)
    return image


# --- Sets of images that show one picture.

_MOST_COPIES_OF_A_CLASS = 4


def mark_duplicates(dataset: Dataset, thumbnails: Thumbnails) -> list[Pair]:
    """Set each case's `duplicate_of`, and return the pairs that link the sets."""
    digests = np.array([one.digest for one in dataset.cases], bytes)  # NumPy's text takes four times the memory.
    firsts, files = np.unique(digests, return_index=True, return_inverse=True)[1:]
    near = near_duplicates(thumbnails, firsts, group_codes(case.group for case in dataset.cases))
    sets = _linked(near, files)
    if crowded := _crowded_classes(dataset, sets, files):
        dataset.warn(
            "Most images of these classes are too alike to tell copies among them, so only identical files count as "
            f"duplicates there ({some_of(sorted(set(crowded.values())))})."
        )
        near = [pair for pair in near if sets[pair.first] not in crowded]
        sets = _linked(near, files)

    _, leaders, sizes = np.unique(sets, return_index=True, return_counts=True)
    dataset.cases = [
        replace(case, duplicate_of=digests[leaders[own]].decode()) if sizes[own] > 1 else case
        for case, own in zip(dataset.cases, sets.tolist(), strict=True)
    ]
    exact = [Pair(first, row, 1.0) for row, first in enumerate(firsts[files].tolist()) if first != row]
    return exact + near


def _linked(pairs: list[Pair], files: np.ndarray) -> np.ndarray:
    """(N,) a number for each set of rows. `files` numbers the distinct files."""
    ends = files[np.array([(pair.first, pair.second) for pair in pairs], int).reshape(-1, 2)]
    links = coo_array((np.ones(len(ends)), ends.T), shape=(files.max() + 1,) * 2)
    return connected_components(links, directed=False)[1][files]


def _crowded_classes(dataset: Dataset, sets: np.ndarray, files: np.ndarray) -> dict[int, str]:
    """Sets that swallow most of a class, as images from one template do. Kept whole, they would allow no split."""
    distinct = set(zip(sets.tolist(), dataset.labels().tolist(), files.tolist(), strict=True))
    in_class = Counter(label for _, label, _ in distinct)
    crowded = {
        (own, label): count
        for (own, label), count in Counter((own, label) for own, label, _ in distinct).items()
        if label and count > max(_MOST_COPIES_OF_A_CLASS, in_class[label] / 2)
    }
    # One rare class may really be copies of a single image.
    return dict(crowded.keys()) if sum(crowded.values()) > len(distinct) / 4 else {}


# --- Telling a run's validation and test images, and their copies, among other data.


def is_held_out(case: Case) -> bool:
    """Without labels nothing is scored, whatever split the data give."""
    return case.split in ("val", "test") and bool(case.label)


def held_out_among(cases: Sequence[Case], own: Sequence[Case], window: Window | None, cache: Cache) -> set[Path]:
    """The paths of those `cases` that the run held out, or that show the same picture as a held-out image.

    `own` are the cases of the run's split. Its training images are never among the result.
    """
    held_out = list(filter(is_held_out, own))
    if not held_out:
        return set()
    files = {file for case in held_out for file in (case.path, *files_of(case.input))}
    found = {one.path for one in cases if one.path in files or not files.isdisjoint(files_of(one.input))}
    known = found | {case.path for case in own}
    if not (new := [replace(case, label="") for case in cases if case.path not in known]):
        return found
    # The hashes still tell an identical file if the run's own files have moved.
    digests = {case.digest for case in held_out}
    are_cases = all(case.images for case in new)
    comparable = [replace(one, label="", duplicate_of="") for one in held_out if not one.images or are_cases]
    both = Dataset([*new, *(one for one in comparable if one.path.exists() or one.path.parent.is_file())])
    with muted():
        thumbnails = survey(both, window, cache).thumbnails
        if both.cases:
            mark_duplicates(both, thumbnails)
    pictures = {one.duplicate_of for one in both.cases if one.digest in digests} - {""}
    copies = {one.path for one in both.cases if one.digest in digests or one.duplicate_of in pictures}
    return found | (copies & {case.path for case in new})
