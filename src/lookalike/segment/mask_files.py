"""Write predicted masks as PNG or NIfTI files, and refuse any output folder that lies among the user's images."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import minimum_filter

from lookalike.console import note, progress_bar
from lookalike.data.cases import CaseFiles, CaseImages, Part, as_case_files, open_case
from lookalike.data.dataset import Dataset
from lookalike.data.views import batch_size_for, read_pictures
from lookalike.errors import LookalikeError, some_of
from lookalike.io.files import MASK_ENDING, is_image, without_suffix
from lookalike.io.masks import at_size
from lookalike.io.raster import Window
from lookalike.io.reader import UnreadableImage, read_whole
from lookalike.io.video import time_of
from lookalike.io.volume_files import is_volume_file
from lookalike.io.volume_writing import needs_resampling, write_on_volume
from lookalike.io.volumes import Volume
from lookalike.segment.prediction import MaskPredictor
from lookalike.storage.atomic import atomic_path, private_folder

_COLOUR, _TINT, _PIXELS_PER_LINE_WIDTH = (0, 230, 118), 30, 200

_MASK, _OVERLAY, _PROBABILITY = ".png", "_overlay.png", "_probability.png"
_VOLUME, _VOLUME_PROBABILITY = ".nii.gz", "_probability.nii.gz"

Row = dict[str, str | float]


def _write_volume_mask(segmenter: MaskPredictor, stack: CaseFiles, target: Path, probability: Path | None) -> float:
    """Segment a volume slice by slice, write the mask as NIfTI, and return the share of voxels in the foreground.

    Several time points on the same grid are stored along a fourth axis.
    """
    contents = open_case(stack)
    volumes = [volume for _, volume in contents.volumes]
    if sum(map(len, volumes)) != len(contents.parts) or not all(map(volumes[0].has_grid_of, volumes)):
        raise UnreadableImage(stack.path, "it is not one grey volume. Pass --case series to make each series a case")
    outputs = np.zeros((1 + bool(probability), len(volumes), *volumes[0].shape[::-1]), np.uint8).transpose(
        0, 1, 4, 3, 2
    )
    slices = [pair for turn, volume in enumerate(volumes) for pair in _slices_to_segment(volume, outputs[:, turn])]
    contents.parts = [Part(stack.path, number, read) for number, (read, _) in enumerate(slices)]
    contents.volumes = [(0, volume) for volume in volumes]
    images = ((number, image) for number, image in enumerate(contents.reduced(segmenter.views)) if image is not None)
    while batch := list(islice(images, batch_size_for(segmenter.views))):
        for (number, _), small in zip(batch, segmenter.probabilities([image for _, image in batch]), strict=True):
            values = at_size(small, (planes := slices[number][1])[0].shape)
            for plane, content in zip(planes, (values > segmenter.threshold, np.rint(255 * values)), strict=False):
                plane[:] = content
    contents.warn_of_faults()
    if needs_resampling(volumes[0]):
        note("This series is tilted or unevenly spaced, so its mask is resampled to a regular grid at the same place.")
    for output, file in zip(outputs, filter(None, (target, probability)), strict=True):
        write_on_volume([np.moveaxis(values, 2, 0).__getitem__ for values in output], np.uint8, volumes[0], file)
    return float(outputs[0].mean())


def _slices_to_segment(
    volume: Volume, outputs: np.ndarray
) -> Iterator[tuple[Callable[[Window | None], Image.Image], list[np.ndarray]]]:
    """Yield a function that reads each slice, with the views into `outputs` (N, I, J, K) that lie like its pixels.

    The segmenter learned from single files, so a DICOM series is segmented in its stored frames, as those files are.
    """
    if volume.as_files is not None:
        for frame in range(volume.shape[2]):
            yield partial(volume.stored_image, frame), [output[:, :, frame].T for output in outputs]
        return
    for index in range(len(volume)):
        planes = (np.moveaxis(output, volume.axis, 0)[volume.stored_index(index)] for output in outputs)
        yield partial(volume.image, index), list(map(volume.as_shown, planes))


def with_outline(image: Image.Image, mask: np.ndarray) -> Image.Image:
    """Return the image with a line just inside the mask's edge, and a faint tint over the masked area."""
    line = max(1, round(max(image.size) / _PIXELS_PER_LINE_WIDTH))
    inner = minimum_filter(mask, 2 * line + 1, mode="constant", cval=False)
    opacity = np.where(inner, np.uint8(_TINT), mask * np.uint8(255))
    return Image.composite(Image.new("RGB", image.size, _COLOUR), image, Image.fromarray(opacity))


def write_masks(
    segmenter: MaskPredictor,
    dataset: Dataset,
    data: Path,
    out: Path,
    overlays: bool,
    probabilities: bool,
    overwrite: bool,
) -> list[Row]:
    """Write the predicted mask of each image, and return one row for each mask.

    A row holds the image's `path`, the `mask` file, and the share of the image that is `foreground`. A multi-frame file
    gets a mask and a row for each `frame`, and the rows of a video have their `seconds`.
    """
    paths = [case.path for case in dataset.cases]
    root = data if data.is_dir() else Path(os.path.commonpath([path.parent for path in paths]))

    def target(path: Path, ending: str) -> Path:
        return out / (path if path == root else path.parent).relative_to(root) / f"{without_suffix(path.name)}{ending}"

    stacks = [as_case_files(case.input) for case in dataset.cases if case.images]
    if not all(stack.is_clip for stack in stacks):
        return _write_volumes(segmenter, dataset, data, out, target, overlays, probabilities, overwrite)
    clips, window = _open_cases(stacks, dataset.skipped), segmenter.views.settings.window
    stills = [case.path for case in dataset.cases if not case.images]
    frames = [(clip.stack.path, _frame_name(number)) for clip in clips for number in range(len(clip.parts))]
    endings = [_MASK, *[_OVERLAY] * overlays, *[_PROBABILITY] * probabilities]
    sources = [*((path, "") for path in stills), *frames]
    _check_targets(
        [(path, target(path, name + end)) for path, name in sources for end in endings], data, out, overwrite
    )

    def write(path: Path, name: str, probability: np.ndarray, whole: Callable[[], Image.Image]) -> Row:
        mask, file = probability > segmenter.threshold, target(path, name + _MASK)
        _save(Image.fromarray(mask * np.uint8(255)), file)
        if overlays:
            _save(with_outline(whole(), mask), target(path, name + _OVERLAY))
        if probabilities:
            _save(Image.fromarray(np.rint(255 * probability).astype(np.uint8)), target(path, name + _PROBABILITY))
        return {"path": str(path), "mask": str(file), "foreground": float(mask.mean())}

    rows: list[Row] = []
    with progress_bar("Segmenting", len(sources)) as advance:
        for batch in read_pictures(segmenter.views, stills, dataset.skipped):
            for picture, small in zip(
                batch, segmenter.probabilities([picture.reduced for picture in batch]), strict=True
            ):
                probability = at_size(small, picture.size[::-1])
                rows.append(write(picture.path, "", probability, partial(read_whole, picture.path, window)))
            advance(len(batch))
        for clip in clips:
            for number, part in enumerate(clip.parts):
                try:
                    image = part.read(window)
                except UnreadableImage as error:
                    clip.skipped[part.name] = error.reason
                else:
                    probability = at_size(segmenter.probabilities([segmenter.views.reduce(image)])[0], image.size[::-1])
                    row = write(clip.stack.path, _frame_name(number), probability, image.copy)
                    rows.append(row | {"frame": number} | time_of(part.path))
                advance(1)
            if len(clip.skipped) == len(clip.parts):
                dataset.skipped[str(clip.stack)] = next(iter(clip.skipped.values()))
            else:
                clip.warn_of_faults()
    dataset.drop_skipped()
    return rows


def _open_cases(stacks: list[CaseFiles], skipped: dict[str, str]) -> list[CaseImages]:
    """Open each case, and record the reason in `skipped` for every case that cannot be read."""
    opened = []
    for stack in stacks:
        try:
            opened.append(open_case(stack))
        except UnreadableImage as error:
            skipped[str(stack)] = error.reason
    return opened


def _frame_name(number: int | None) -> str:
    """Return the path ending for one frame's mask, which goes into a folder named after the multi-frame file."""
    return f"/frame_{number:05d}"


def _write_volumes(
    segmenter: MaskPredictor,
    dataset: Dataset,
    data: Path,
    out: Path,
    target: Callable[[Path, str], Path],
    overlays: bool,
    probabilities: bool,
    overwrite: bool,
) -> list[Row]:
    if overlays:
        raise LookalikeError(
            "Overlay pictures are not made for volumes. Leave out --overlays, and open the NIfTI mask together "
            "with the volume in a viewer."
        )
    if not segmenter.views.settings.window and any(is_volume_file(case.path) for case in dataset.cases):
        note(
            "The run was trained without --window, so a volume's grey levels may differ from those of the images "
            "that the segmenter was trained on."
        )
    stacks, endings = list(map(as_case_files, dataset.inputs())), [_VOLUME, *[_VOLUME_PROBABILITY] * probabilities]
    _check_targets(
        [(Path(str(stack.members[0])), target(stack.path, end)) for stack in stacks for end in endings],
        data,
        out,
        overwrite,
    )
    private_folder(out)
    rows: list[Row] = []
    with progress_bar("Segmenting", len(stacks)) as advance:
        for stack in stacks:
            mask, probability = target(stack.path, _VOLUME), target(stack.path, _VOLUME_PROBABILITY)
            try:
                share = _write_volume_mask(segmenter, stack, mask, probability if probabilities else None)
                rows.append({"path": str(stack), "mask": str(mask), "foreground": share})
            except UnreadableImage as error:
                dataset.skipped[str(stack)] = error.reason
            advance(1)
    dataset.drop_skipped()
    return rows


def _check_targets(targets: list[tuple[Path, Path]], data: Path, out: Path, overwrite: bool) -> None:
    """Raise an error if writing the masks could overwrite images, true masks, each other or earlier results.

    Each of `targets` pairs an image with a file that would be written for it.
    """
    if out.is_file():
        raise LookalikeError(f"{out} is a file. Give -o a folder.")
    # A mask has the name of its image. Among the images it would replace that image, or be read as an image later.
    folders = {folder.resolve() for folder in {path.parent for path, _ in targets}}
    trees = {data.resolve()} if is_image(data) else {data.resolve(), *folders}
    originals, homes = {path.resolve() for path, _ in targets}, {target.parent for _, target in targets}
    if (
        trees & {out.resolve(), *out.resolve().parents}
        or folders & {home.resolve() for home in homes}
        or any(target.resolve() in originals for _, target in targets)
    ):
        raise LookalikeError(f"Masks in {out} would lie among the images. Give -o a folder outside of the data.")
    stems = {(target.parent, without_suffix(path.name)) for path, target in targets}
    for file in (file for home in homes if home.is_dir() for file in home.iterdir()):
        if (file.parent, file.stem) not in stems and (file.parent, MASK_ENDING.sub("", file.stem)) in stems:
            raise LookalikeError(
                f"{out} holds true masks, such as {file.name}. Give -o a separate folder for the predicted masks."
            )
    owners = defaultdict(list)
    for path, target in targets:
        owners[str(target).casefold()].append(path)
    if clash := next((paths for paths in owners.values() if len(paths) > 1), None):
        raise LookalikeError(f"{clash[0]} and {clash[1]} would get the same mask file. Rename one of the two images.")
    if not overwrite and (existing := [target.name for _, target in targets if target.exists()]):
        raise LookalikeError(f"{out} already holds {some_of(existing, 3)}. Choose another -o, or pass --overwrite.")


def _save(image: Image.Image, target: Path) -> None:
    with atomic_path(target) as temporary:
        image.save(temporary, "PNG")
