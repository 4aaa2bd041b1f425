"""Finding images that show the same picture, even if it was resized, recompressed, flipped or turned.

Similar images share their coarse shape, and copies share their detail too. Small thumbnails find the candidate pairs,
and `fine_detail` confirms each pair on larger thumbnails. A pose is one of the eight ways to flip or turn an image.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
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
from lookalike.io.video import seconds_of
from lookalike.storage.cache import Cache

_FREQUENCY = np.hypot(*np.mgrid[:SIDE, :SIDE]).astype(np.float32)
# A natural image's amplitudes fall with frequency. These weights level them, and fade out the highest frequencies,
# which resizing distorts.
_WEIGHTS = (_FREQUENCY / 10) ** 1.5 * np.exp(-((_FREQUENCY / 22) ** 4))
_COSINES = dct(np.eye(SIDE, dtype=np.float32), axis=0, norm="ortho")
_BLUR = gaussian_filter1d(np.eye(SIDE, dtype=np.float32), 1.5, axis=0)
_NOISE_FLOOR = 4
_SIGNS = np.where(np.arange(SIDE) % 2, -1, 1).astype(np.float32)
_COLOUR_INDICES = np.arange(3 * COLOUR_SIDE**2).reshape(COLOUR_SIDE, COLOUR_SIDE, 3)
_POSES = np.array(
    [
        indices[::down, ::across].ravel()
        for indices in (_COLOUR_INDICES, _COLOUR_INDICES.swapaxes(0, 1))
        for down in (1, -1)
        for across in (1, -1)
    ]
)
"""For each of the eight poses, the indices that rearrange a flattened colour thumbnail into that pose."""
_KEY_FREQUENCIES = 16
_LEAST_LIKENESS, _LEAST_LIKENESS_TO_CHECK = 0.87, 0.85
_MOST_COLOUR_DIFFERENCE, _LEAST_DETAIL = 12, 3
_TREES, _LEAF_SIZE, _ROWS_AT_ONCE = 10, 256, 4096
_MOST_REJECTED_CANDIDATES, _CLEARLY_LARGER_RATIO = 3, 1.2
_TURNS = {4: Image.Transpose.TRANSPOSE, 2: Image.Transpose.FLIP_TOP_BOTTOM, 1: Image.Transpose.FLIP_LEFT_RIGHT}
"""The flip or transposition that each bit of a pose's number stands for, in the order in which they are applied."""

_MOST_COPIES_OF_A_CLASS = 4


@dataclass(frozen=True)
class Pair:
    """The rows of two images that seem to show the same picture."""

    first: int
    second: int
    likeness: float
    """The correlation between the fine detail of the two images' small thumbnails."""
    pose: int = 0
    """The flips and transposition that align the second image with the first, as the bits of `_TURNS`. 0 means none."""

    @property
    def turned(self) -> bool:
        return self.pose > 0


def mark_duplicates(dataset: Dataset, thumbnails: Thumbnails) -> list[Pair]:
    """Find the identical files and near duplicates, and give all cases of each set the same `duplicate_of`.

    Return the pairs of rows that link the sets.
    """
    digests = np.array([case.digest for case in dataset.cases], bytes)  # NumPy's text takes four times the memory.
    # Many videos start with black frames, which must not join them into one group.
    frames = np.flatnonzero([seconds_of(case.path) is not None for case in dataset.cases])
    blank = frames[np.ptp(thumbnails.grey[frames], axis=(1, 2)) == 0]
    digests[blank] = [b"row %d" % row for row in blank]
    firsts, files = np.unique(digests, return_index=True, return_inverse=True)[1:]

    def is_one_video(first: int, second: int) -> bool:
        a, b = dataset.cases[first].path, dataset.cases[second].path
        return seconds_of(a) is not None and a.parent == b.parent

    groups = group_codes(case.group for case in dataset.cases)
    near = near_duplicates(thumbnails, firsts, groups, is_one_video)
    sets = _set_numbers(near, files)
    if crowded := _crowded_classes(dataset, sets, files):
        dataset.warn(
            "Most images of these classes are too alike to tell copies among them, so only identical files count as "
            f"duplicates there ({some_of(sorted(set(crowded.values())))})."
        )
        near = [pair for pair in near if sets[pair.first] not in crowded]
        sets = _set_numbers(near, files)

    _, leaders, sizes = np.unique(sets, return_index=True, return_counts=True)
    dataset.cases = [
        replace(case, duplicate_of=digests[leaders[set_number]].decode()) if sizes[set_number] > 1 else case
        for case, set_number in zip(dataset.cases, sets.tolist(), strict=True)
    ]
    exact = [Pair(first, row, 1.0) for row, first in enumerate(firsts[files].tolist()) if first != row]
    return exact + near


def held_out_among(cases: Sequence[Case], run_cases: Sequence[Case], window: Window | None, cache: Cache) -> set[Path]:
    """Return the paths of the `cases` that are validation or test images of a run, or copies of such images.

    `run_cases` are the cases of the run's split. The run's training images are never in the result.
    """
    held_out = list(filter(is_held_out, run_cases))
    if not held_out:
        return set()
    files = {file for case in held_out for file in (case.path, *files_of(case.input))}
    same_files = {case.path for case in cases if case.path in files or not files.isdisjoint(files_of(case.input))}
    known = same_files | {case.path for case in run_cases}
    if not (new := [replace(case, label="") for case in cases if case.path not in known]):
        return same_files
    # The stored digests identify an identical file even if the run's own files have moved.
    digests = {case.digest for case in held_out}
    are_cases = all(case.images for case in new)
    comparable = [replace(case, label="", duplicate_of="") for case in held_out if not case.images or are_cases]
    both = Dataset([*new, *(case for case in comparable if case.path.exists() or case.path.parent.is_file())])
    with muted():
        thumbnails = survey(both, window, cache).thumbnails
        if both.cases:
            mark_duplicates(both, thumbnails)
    pictures = {case.duplicate_of for case in both.cases if case.digest in digests} - {""}
    copies = {case.path for case in both.cases if case.digest in digests or case.duplicate_of in pictures}
    return same_files | (copies & {case.path for case in new})


def is_held_out(case: Case) -> bool:
    """Return whether the case is a labelled validation or test case. An unlabelled case is never scored."""
    return case.split in ("val", "test") and bool(case.label)


def near_duplicates(
    thumbnails: Thumbnails,
    rows: np.ndarray,
    groups: np.ndarray,
    is_exempt: Callable[[int, int], bool] = lambda *_: False,
) -> list[Pair]:
    """Return the pairs of near duplicates among `rows`, in time proportional to N log N.

    If a picture has many copies, only enough pairs to link all of them are returned. Two rows for which `is_exempt`
    is true, such as neighbouring frames of a video, are alike by nature and are never a pair.
    """
    if len(rows) < 2:
        return []
    candidates = _candidates(thumbnails, rows)
    alike = [pair for part in _chunks(candidates) for pair in _similar_pairs(thumbnails, rows[part])]
    alike = [pair for pair in alike if not is_exempt(pair.first, pair.second)]
    return sorted(_confirmed(thumbnails, alike, groups), key=lambda pair: (pair.first, pair.second)) if alike else []


def _chunks(rows: np.ndarray) -> Iterator[np.ndarray]:
    return (rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE))


def _detail(grey: np.ndarray) -> np.ndarray:
    """Return the cosine transform (N, SIDE, SIDE) of each thumbnail's fine detail, scaled to unit length.

    The result is all zeros for a blank image.
    """
    fine = _COSINES.T @ (_COSINES @ grey.astype(np.float32) @ _COSINES.T * _WEIGHTS) @ _COSINES
    # Normalise the local contrast, or a device's frame and lettering would outweigh the picture inside the frame.
    fine /= np.sqrt(_BLUR @ fine**2 @ _BLUR.T + _NOISE_FLOOR**2)
    detail = _COSINES @ fine @ _COSINES.T
    lengths = np.linalg.norm(detail, axis=(1, 2), keepdims=True)
    return detail / np.where(lengths < _LEAST_DETAIL, np.inf, lengths).astype(np.float32)


def _search_key(grey: np.ndarray) -> np.ndarray:
    """Return a unit vector for each thumbnail that stays the same when the image is flipped or turned.

    A flip only changes signs in a cosine transform, and a quarter turn also transposes it. So the key takes the
    absolute values, and adds their transpose.
    """
    sizes = np.abs(_detail(grey)[:, :_KEY_FREQUENCIES, :_KEY_FREQUENCIES])
    key = (sizes + sizes.swapaxes(1, 2))[:, *np.triu_indices(_KEY_FREQUENCIES)]
    return key / np.maximum(np.linalg.norm(key, axis=1, keepdims=True), 1e-9)


def _candidates(thumbnails: Thumbnails, rows: np.ndarray) -> np.ndarray:
    """Return candidate pairs (M, 2) as indices into `rows`.

    Each of several random projection trees sorts the images into small leaves, and each image is paired with its
    nearest neighbour in its leaf.
    """
    keys = np.empty((len(rows), _KEY_FREQUENCIES * (_KEY_FREQUENCIES + 1) // 2), np.float32)
    for chunk_keys, part in zip(_chunks(keys), _chunks(rows), strict=True):
        chunk_keys[:] = _search_key(thumbnails.grey[part])
    rng, pair_codes = np.random.default_rng(0), []
    for _ in range(_TREES):
        for leaf in _leaves(keys, np.arange(len(keys)), rng):
            pairs = _nearest_in(leaf, keys)
            # With more images, more keys are close by chance. Comparing colours rejects most such pairs, and is far
            # cheaper than comparing detail.
            pair_codes.append(pairs[_colours_agree(thumbnails.colours, rows[pairs]).any(axis=1)] @ [len(rows), 1])
    return np.stack(np.divmod(np.unique(np.concatenate(pair_codes)), len(rows)), axis=1)


def _nearest_in(leaf: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return the pairs (M, 2) of each image in the leaf and its nearest neighbour, if their keys are close enough."""
    likeness = keys[leaf] @ keys[leaf].T
    # Each image looks only at later images, which chains all copies together. Mutual nearest neighbours would split
    # them into separate pairs.
    likeness[np.tri(len(leaf), dtype=bool)] = 0
    nearest = likeness.argmax(axis=1)
    close = likeness[np.arange(len(leaf)), nearest] >= _LEAST_LIKENESS_TO_CHECK
    return np.sort(np.stack([leaf[close], leaf[nearest[close]]], axis=1))


def _leaves(keys: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    if len(rows) <= _LEAF_SIZE:
        yield rng.permutation(rows)
        return
    direction = np.subtract(*keys[rng.choice(rows, 2, replace=False)])
    along = np.concatenate([keys[part] @ direction for part in _chunks(rows)])
    for half in np.array_split(rows[np.argsort(along, kind="stable")], 2):
        yield from _leaves(keys, half, rng)


def _likeness(grey: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return the correlation of each pair's detail in each of the eight poses (M, 8), numbered as in `_TURNS`."""
    first, second = (_detail(grey[rows]) for rows in pairs.T)
    signs = np.stack([np.ones_like(_SIGNS), _SIGNS])
    likeness = np.stack([signs @ (first * posed) @ signs.T for posed in (second, second.swapaxes(1, 2))], axis=1)
    return likeness.reshape(len(pairs), -1)


def _colours_agree(colours: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return whether each pair's colour thumbnails agree in each of the eight poses (M, 8), numbered as in `_TURNS`."""
    first, second = (colours[rows].reshape(len(pairs), _POSES.shape[1]).astype(np.int16) for rows in pairs.T)
    return np.abs(second[:, _POSES] - first[:, None]).mean(axis=2) <= _MOST_COLOUR_DIFFERENCE


def _similar_pairs(thumbnails: Thumbnails, pairs: np.ndarray) -> Iterator[Pair]:
    """Yield the candidate pairs whose small thumbnails agree in both detail and colour."""
    likeness = np.min([_likeness(grey, pairs) for grey in (thumbnails.grey, *thumbnails.further)], axis=0)
    best, poses = likeness.max(axis=1), likeness.argmax(axis=1)
    agree = _colours_agree(thumbnails.colours, pairs)[np.arange(len(pairs)), poses]
    for index in np.flatnonzero((best >= _LEAST_LIKENESS) & agree):
        first, second = pairs[index].tolist()
        yield Pair(first, second, min(1.0, float(best[index])), int(poses[index]))


def _confirmed(thumbnails: Thumbnails, pairs: list[Pair], groups: np.ndarray) -> list[Pair]:
    """Return the pairs whose fine texture agrees too. A pair that closer pairs have already linked is skipped."""
    rows = sorted({row for pair in pairs for row in (pair.first, pair.second)})
    fine, linked, refuted, confirmed = thumbnails.read_fine(rows), DisjointSet(rows), Counter[int](), []
    # The side of the largest image in each set of `linked`, keyed by the row that represents the set.
    largest_side: dict[int, int] = {}
    with progress_bar("Confirming duplicates", len(pairs)) as advance:
        for pair in sorted(pairs, key=lambda pair: -pair.likeness):
            advance(1)
            ends = pair.first, pair.second
            # A copy is among an image's closest candidates, so give up after a few rejections. This limits the work
            # when all images look alike.
            if linked.connected(*ends) or min(refuted[row] for row in ends) >= _MOST_REJECTED_CANDIDATES:
                continue
            first, second = fine(pair.first), fine(pair.second)
            sides = [min(images[0].size) for images in (first, second)]
            largest = [largest_side.get(linked[row], side) for row, side in zip(ends, sides, strict=True)]
            # A reduced copy has only one original, so it must not join two sets whose larger images differ from each
            # other.
            if min(largest) > _CLEARLY_LARGER_RATIO * min(sides):
                continue
            same_group, images = groups[pair.first] == groups[pair.second], zip(first, second, strict=True)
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


def _set_numbers(pairs: list[Pair], files: np.ndarray) -> np.ndarray:
    """Return a number for each row (N,) that is shared by rows which the pairs link, and by identical files.

    `files` (N,) gives identical files the same number.
    """
    ends = files[np.array([(pair.first, pair.second) for pair in pairs], int).reshape(-1, 2)]
    links = coo_array((np.ones(len(ends)), ends.T), shape=(files.max() + 1,) * 2)
    return connected_components(links, directed=False)[1][files]


def _crowded_classes(dataset: Dataset, sets: np.ndarray, files: np.ndarray) -> dict[int, str]:
    """Return the sets of near duplicates that hold most of a class, each with the name of that class.

    Images made from one template form such sets. If they counted as duplicates, the class could not be split.
    """
    distinct = set(zip(sets.tolist(), dataset.labels().tolist(), files.tolist(), strict=True))
    in_class = Counter(label for _, label, _ in distinct)
    crowded = {
        (set_number, label): count
        for (set_number, label), count in Counter((set_number, label) for set_number, label, _ in distinct).items()
        if label and count > max(_MOST_COPIES_OF_A_CLASS, in_class[label] / 2)
    }
    # A single rare class may really consist of copies, so the sets must also hold over a quarter of all images.
    return dict(crowded.keys()) if sum(crowded.values()) > len(distinct) / 4 else {}
