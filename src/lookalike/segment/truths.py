"""The true masks of a data set's images and volumes: finding them, reading them, and keeping them for a training."""

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path

import numpy as np
from PIL import Image

from lookalike.cache.images import ImageCache
from lookalike.console import progress_bar, warn
from lookalike.data.cases import CaseFiles, files_of, is_dicom_file
from lookalike.data.dataset import Case, Dataset
from lookalike.data.views import Views, read_pictures
from lookalike.errors import LookalikeError, some_of
from lookalike.io.mask_folders import NO_MASK, MaskFile, Masks, names_of_a_scan
from lookalike.io.masks import Regions, UnusableMask
from lookalike.io.pictures import Picture
from lookalike.io.placed_masks import PlacedMask, segmentations_by_series
from lookalike.io.reader import UnreadableImage
from lookalike.io.structures import (
    Structure,
    check_nothing_is_mistaken,
    check_regions,
    key_as_text,
    structures_found,
    structures_listed_beside,
    structures_shown_by,
)
from lookalike.io.volume_files import is_volume_file
from lookalike.metrics.overlap import dice_of, overlap_by_threshold
from lookalike.segment.accepted import AcceptedMask
from lookalike.segment.packed import PackedRegions
from lookalike.segment.slices import Slices, cached_slices

BATCH = 16
# A training keeps about this many slices of all volumes together, but never fewer of one volume than the second number.
_MOST_SLICES, _FEWEST_SLICES_OF_A_CASE = 20_000, 24


@dataclass(frozen=True)
class Outlined:
    """One image with its true mask."""

    row: int
    number: int
    """The image's number in its case."""
    read: Callable[[], Image.Image]
    """Returns the reduced image."""
    regions: Regions


class GroundTruth:
    """Reads the true masks of a data set's cases, and records in `unusable` why a case has no usable mask."""

    def __init__(
        self,
        dataset: Dataset,
        folder: Path | None,
        views: Views,
        structures: Sequence[Structure] | None = (),
        *,
        sequence: str | None = None,
        flag: str = "--masks",
        among: Iterable[Case] | None = None,
        accepted: Mapping[str, Mapping[int, AcceptedMask]] | None = None,
        chosen: bool = True,
    ) -> None:
        """Match the files in `folder` to the data set's cases, or only to the cases `among`.

        If `structures` is None, they are still to be found, and `read_masks` does that. `accepted` holds masks as
        `RunMasks.all_accepted` returns them. Such a mask comes before the same image's mask in the folder.
        `chosen` says whether the user chose the structures. Only then is the rest of a mask surely background.
        """
        self.dataset, self.views, self.structures, self.sequence = dataset, views, structures, sequence
        self.unusable: dict[str, str] = {}
        self.unassigned: set[str] = set()
        """The names and values that the masks read so far mark, and that belong to no structure."""
        self.accepted, self._rows = accepted or {}, {case.path: row for row, case in enumerate(dataset.cases)}
        cases = list(dataset.cases if among is None else among)
        self._cases_in = Counter(case.path.parent for case in cases)
        self._chosen = chosen or bool(folder and structures_listed_beside(folder))
        self.masks = None
        if folder:
            members = [file for case in cases if case.images for file in files_of(case.input)]
            self.masks = Masks(folder, [name for case in cases for name in self._names(case)], members, flag)
            names = [name for s in structures or () for name in (s.name, s.file_name) if not name.isdecimal()]
            if names or structures is None:
                # A file of another name may hold a structure that would otherwise count as absent without a word.
                found = self.masks.structures_in_names()
                known = {name.casefold() for name in found}
                has_all = structures and all(known & {s.name.casefold(), s.file_name.casefold()} for s in structures)
                self.masks.expect(names if self._chosen and has_all else [*found, *names])

    def again(self, views: Views | None = None) -> "GroundTruth":
        """Return a copy that knows of no unusable mask yet, and that reduces images for `views` if those are given."""
        fresh = copy.copy(self)
        fresh.views, fresh.unusable, fresh.unassigned = views or self.views, {}, set()
        return fresh

    def listed(self, rows: np.ndarray) -> list[int]:
        """Return the rows whose case has a mask, without reading any mask."""
        with_files = []
        for row in rows.tolist():
            try:
                if (case := self.dataset.cases[row]).digest not in self.accepted:
                    self._files_of(case)
                with_files.append(row)
            except UnusableMask as error:
                self.unusable[str(case.path)] = str(error)
        return with_files

    def each(self, rows: Sequence[int], as_files: bool = False) -> Iterator[Outlined]:
        """Yield every image of these cases that has a true mask, case by case.

        A case may prove unusable after some of its images, so pass the results through `usable` afterwards.
        """
        for has_many, run in groupby(rows, lambda row: bool(self.dataset.cases[row].images)):
            if has_many:
                for row in run:
                    try:
                        yield from self._of_case(row, as_files)
                    except (UnreadableImage, UnusableMask) as error:
                        self.refuse(row, error)
                continue
            for batch in read_pictures(self.views, [self.dataset.cases[row].path for row in run], self.unusable):
                for picture in batch:
                    try:
                        yield Outlined(self._rows[picture.path], 0, picture.reduced.copy, self._of_picture(picture))
                    except UnusableMask as error:
                        self.refuse(self._rows[picture.path], error)

    def refuse(self, row: int, error: UnreadableImage | UnusableMask) -> None:
        reason = error.reason if isinstance(error, UnreadableImage) else str(error)
        self.unusable[str(self.dataset.cases[row].path)] = reason

    def usable(self, rows: Iterable[int]) -> list[int]:
        return [row for row in rows if str(self.dataset.cases[row].path) not in self.unusable]

    def tell_unusable(self, usable: int, what: str, expects_all: bool = True) -> None:
        """Warn about the cases that have no usable mask, or raise an error if no case has one.

        Without `expects_all`, a case that simply has no mask is not worth a warning.
        """
        faults = {path: reason for path, reason in self.unusable.items() if expects_all or reason != NO_MASK}
        listing = some_of((f"{path} ({reason})" for path, reason in (faults or self.unusable).items()), limit=5)
        if not usable and self.masks:
            raise LookalikeError(
                f"{self.masks.folder} holds no usable mask of the {what}: {listing}. Check {self.masks.flag}. A mask "
                "must have the size of its image and the same file name, to which _mask or _segmentation may be added."
            )
        if self.unassigned:
            warn(
                f"The masks also mark {some_of(sorted(self.unassigned))}, which is none of the structures and counts "
                "as background. If that is not meant, check --structures."
            )
        if faults:
            warn(f"{len(faults):,} {what} have no usable mask, and are left out: {listing}.")

    def _names(self, case: Case) -> list[Path]:
        """Return the paths that a case's masks may be named after: its own, and those of its single images."""
        if not case.images:
            return [case.path]
        files = files_of(case.input)
        if not (is_volume_file(files[0]) or is_dicom_file(files[0])):
            return files
        own = [] if case.path in files else [case.path]
        fills_folder = not own and self._cases_in[case.path.parent] == 1
        of_files = (name for file in files if is_volume_file(file) for name in names_of_a_scan(file, fills_folder))
        return list(dict.fromkeys([*own, *of_files] or names_of_a_scan(case.path, fills_folder)))

    def _files_of(self, case: Case) -> list[MaskFile]:
        """Return the masks under the first of a case's names that has any, or else its DICOM segmentations."""
        failure = UnusableMask(NO_MASK)
        for name in self._names(case) if self.masks else ():
            try:
                assert self.masks
                return self.masks.files_of(name)
            except UnusableMask as error:
                failure = failure if str(error) == NO_MASK else error
        if case.images and self._segmentations and (found := self._segmentations_of(files_of(case.input))):
            return found
        raise failure

    @cached_property
    def _segmentations(self) -> dict[str, list[Path]]:
        return segmentations_by_series(self.masks.other_files) if self.masks else {}

    def _segmentations_of(self, files: Sequence[Path]) -> list[MaskFile]:
        from lookalike.io.series import series_id

        one_in_each_folder = {file.parent: file for file in files}.values()
        series = {series_id(file) for file in (*files[:: len(files) // 8 + 1], *one_in_each_folder)}
        return [("", file) for uid in sorted(series) for file in self._segmentations.get(uid, ())]

    def _of_picture(self, picture: Picture) -> Regions:
        if picture.digest in self.accepted:
            return self.accepted[picture.digest][0].regions(self.structures or (), picture.size[::-1])
        if not self.masks:
            raise UnusableMask(NO_MASK)
        return self._assigned(self.masks.read(picture.path, picture.size))

    def _of_case(self, row: int, as_files: bool) -> Iterator[Outlined]:
        case = self.dataset.cases[row]
        assert isinstance(case.input, CaseFiles)
        accepted, files = self.accepted.get(case.digest, {}), []
        try:
            files = self._files_of(case)
        except UnusableMask:
            if not accepted:
                raise
        slices = Slices(case.input, self.views, self.sequence, as_files)
        if files:
            yield from (one for one in self._from_files(row, slices, files, as_files) if one.number not in accepted)
        for index, number in enumerate(slices.numbers):
            if number in accepted:
                regions = accepted[number].regions(self.structures or ())
                yield Outlined(row, number, partial(slices.image, index), regions)

    def _from_files(self, row: int, slices: Slices, files: list[MaskFile], as_files: bool) -> Iterator[Outlined]:
        assert self.masks
        if not slices.volumes:
            yield from self._of_single_files(row, slices)
            return
        if slices.volumes[1:]:
            raise UnusableMask("it has several time points or channels, and a mask can belong to only one")
        placed = PlacedMask(slices.volumes[0])
        if not is_volume_file(files[0][1]):  # In a study, only the segmentations of the chosen sequence count.
            files = self._segmentations_of([file for file, _ in slices.volumes[0].dicom_frames]) or files
        for name, file in files:
            if is_volume_file(file):
                placed.add_file(file, name)
            elif file in self.masks.other_files:
                placed.add_segmentation(file)
            else:
                raise UnusableMask(f"{file.name} is a single picture, but the case is a volume")
        wanted = self._wanted(placed.keys)
        for index in range(len(slices)):
            marked: dict[str | int, np.ndarray] = {}
            for labels, keys in placed.layers:
                plane = slices.plane(labels, index)
                for label in np.unique(plane[plane > 0]).tolist():
                    if keys[label] in wanted:
                        marked[keys[label]] = marked.get(keys[label], False) | (plane == label)
            number = index if as_files else slices.numbers[index]
            yield Outlined(row, number, partial(slices.image, index), Regions(slices.mask_size(index), marked))

    def _of_single_files(self, row: int, slices: Slices) -> Iterator[Outlined]:
        """Yield the images of a case that have mask files of their own. The other images are unknown, not empty."""
        assert self.masks
        parts, count = slices.case.parts, 0
        for index, image in enumerate(slices.images()):
            if image is not None and parts[index].place is None:
                try:
                    regions = self.masks.read(parts[index].path, slices.case.full_sizes[parts[index]])
                except UnusableMask as error:
                    if str(error) != NO_MASK:
                        raise
                else:
                    count += 1
                    yield Outlined(row, slices.numbers[index], image.copy, self._assigned(regions))
        if not count:
            raise UnusableMask("it is neither one volume, nor made of images that each have a mask file")

    def _assigned(self, regions: Regions) -> Regions:
        return Regions(regions.shape, {key: regions.marked[key] for key in self._wanted([*regions.marked])})

    def _wanted(self, keys: list[str | int]) -> list[str | int]:
        """Check the regions of a whole mask, and return those that show a structure."""
        if self.structures is None:
            return keys
        check_regions(keys, self.structures)
        if not self._chosen:
            check_nothing_is_mistaken(keys, self.structures)
        wanted = [key for key in keys if structures_shown_by(key, keys, self.structures)]
        self.unassigned |= {key_as_text(key) for key in keys if key not in wanted}
        return wanted


@dataclass(frozen=True)
class TrueMasks:
    """The true masks of some images at the U-Net's image size. The images of one case follow each other."""

    rows: list[int] = field(default_factory=list)
    """Each image's row in the data set."""
    numbers: list[int] = field(default_factory=list)
    """Each image's number in the image cache."""
    regions: list[PackedRegions] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)
    """How many slices of its volume each image stands for. Only some slices of a large volume are kept."""
    structures: Sequence[Structure] = ()

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def cases(self) -> list[int]:
        return list(dict.fromkeys(self.rows))

    @cached_property
    def present(self) -> np.ndarray:
        """Whether each image shows each structure, as booleans (N, K)."""
        present = [regions.present(self.structures) for regions in self.regions]
        return np.array(present, bool).reshape(len(self), len(self.structures) or 1)

    def truth(self, place: int) -> np.ndarray:
        """Return one image's masks, as booleans (K, H, W)."""
        return self.regions[place].masks(self.structures)

    def stacked(self) -> np.ndarray:
        """Return all masks as booleans (N, K, H, W), which takes much memory unless the images are few."""
        return np.stack([self.truth(place) for place in range(len(self))])

    def bits(self) -> Iterator[bytes]:
        """Yield the bits of `stacked` in parts, for a hash. Eight images always fill whole bytes."""
        for start in range(0, len(self), 8):
            yield np.packbits(self.at(range(len(self))[start : start + 8]).stacked()).tobytes()

    def with_object(self) -> "TrueMasks":
        return self.at(np.flatnonzero(self.present.any(axis=1)))

    def at(self, places: Iterable[int]) -> "TrueMasks":
        places = list(places)
        return TrueMasks(
            [self.rows[place] for place in places],
            [self.numbers[place] for place in places],
            [self.regions[place] for place in places],
            [self.weights[place] for place in places],
            self.structures,
        )

    def of_cases(self, rows: Iterable[int]) -> "TrueMasks":
        return self.at(np.flatnonzero(np.isin(self.rows, list(rows))))

    def thinned(self, most: int) -> "TrueMasks":
        """Return at most `most` images of each case. Two thirds of them show an object, if so many do."""
        places, weights = [], []
        for _, of_case in groupby(range(len(self)), self.rows.__getitem__):
            for place, factor in _spread([*of_case], lambda place: self.regions[place].keys, most):
                places.append(place)
                weights.append(factor * self.weights[place])
        return replace(self.at(places), weights=weights)

    def batches(self, cache: ImageCache) -> Iterator[tuple[list[int], list[Image.Image]]]:
        """Yield batches of rows and their images. A batch is one case if the cases have many images."""
        for _, places in groupby(range(len(self)), lambda p: self.rows[p] if cache.has_cases else p // BATCH):
            batch = self.at(places)
            yield batch.rows, cache.read_several(batch.numbers)

    def dice_curves(self, maps: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Score one map (K, H, W) for each image at each of `THRESHOLDS`.

        Return the Dice of each case and structure (N, K, T), and whether the case has that structure (N, K).
        """
        counts: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(1))
        for place, (row, weight, values) in enumerate(zip(self.rows, self.weights, maps, strict=True)):
            truths = self.truth(place)
            counts[row] = counts[row] + weight * np.stack(list(map(overlap_by_threshold, values, truths)))
        stacked = np.stack(list(counts.values()))
        return dice_of(stacked), stacked[:, :, 0, 2] > 0


def _spread(places: list[int], shows_object: Callable[[int], object], most: int) -> list[tuple[int, float]]:
    """Choose up to `most` places evenly among those with an object and those without, with what each stands for."""
    shown = [place for place in places if shows_object(place)]
    empty = [place for place in places if not shows_object(place)]
    count = min(len(shown), max(most - len(empty), most - max(1, most // 3), 1))
    return sorted(
        (kind[int((step + 0.5) * len(kind) / kept)], len(kind) / kept)
        for kind, kept in ((shown, count), (empty, min(len(empty), most - count)))
        for step in range(kept)
    )


def read_masks(truths: GroundTruth, rows: Sequence[int], images: ImageCache, size: Sequence[int]) -> TrueMasks:
    """Read the true masks of these rows and resize them to `size`. If the structures are still open, settle them."""
    most = max(_FEWEST_SLICES_OF_A_CASE, _MOST_SLICES // max(1, len(rows)))
    kept: dict[int, list[tuple[int, PackedRegions, float]]] = {}
    keys: dict[int, set[str | int]] = {}
    with progress_bar("Reading masks", len(rows)) as advance:
        for row, of_case in groupby(truths.each(rows), lambda outlined: outlined.row):
            numbers = cached_slices(images, row, truths.sequence)
            small = {
                numbers[one.number]: PackedRegions.at_size(one.regions, size)
                for one in of_case
                if one.number in numbers
            }
            keys[row] = {key for regions in small.values() for key in regions.keys}
            shown = {number for number, regions in small.items() if regions.keys}
            kept[row] = [
                (number, small[number], weight) for number, weight in _spread([*small], shown.__contains__, most)
            ]
            advance(1)
    if truths.structures is None:
        in_files = [row for row in truths.usable(keys) if truths.dataset.cases[row].digest not in truths.accepted]
        truths.structures = structures_found([keys[row] for row in in_files])
        for row in keys:
            try:
                check_regions(keys[row], truths.structures)
            except UnusableMask as error:
                truths.refuse(row, error)
    entries = [(row, *entry) for row in truths.usable(kept) for entry in kept[row]]
    return replace(TrueMasks(*map(list, zip(*entries, strict=True))), structures=tuple(truths.structures))


def sample_of_masks(
    truths: GroundTruth, rows: np.ndarray, images: ImageCache, size: Sequence[int], split: str, most: int | None = None
) -> TrueMasks:
    """Read the true masks of a split's rows, or of a random sample of `most`, and warn of any that are missing."""
    masks = read_masks(truths, sorted(truths.listed(np.random.default_rng(0).permutation(rows))[:most]), images, size)
    truths.tell_unusable(len(masks), f"{split} images")
    return masks
