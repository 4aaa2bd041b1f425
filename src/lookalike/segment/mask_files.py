"""Writing predicted masks as files, never among the images."""

import os
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from lookalike.console import note, progress_bar
from lookalike.data.batches import read_pictures
from lookalike.data.cases.contents import CaseImages, open_case
from lookalike.data.cases.stack import CaseFiles, as_case_files
from lookalike.data.dataset import Dataset
from lookalike.data.images.files import MASK_ENDING, is_image, without_suffix
from lookalike.data.images.reader import UnreadableImage, read_whole
from lookalike.errors import LookalikeError, some_of
from lookalike.segment.frames import at_size
from lookalike.segment.overlay import with_outline
from lookalike.segment.segmenter import Segmenter
from lookalike.segment.volume_masks import write_volume_mask
from lookalike.storage.atomic import atomic_path, private_folder

_MASK, _OVERLAY, _PROBABILITY = ".png", "_overlay.png", "_probability.png"
_VOLUME, _VOLUME_PROBABILITY = ".nii.gz", "_probability.nii.gz"

Row = dict[str, str | float]


def write_masks(
    segmenter: Segmenter,
    dataset: Dataset,
    data: Path,
    out: Path,
    overlays: bool,
    probabilities: bool,
    overwrite: bool,
) -> list[Row]:
    """Write each image's mask, and return its `path`, its `mask` and the share of it that is `foreground`.

    A multi-frame file gets a mask and a row for each `frame`.
    """
    paths = [case.path for case in dataset.cases]
    root = data if data.is_dir() else Path(os.path.commonpath([path.parent for path in paths]))

    def target(path: Path, ending: str) -> Path:
        return out / (path if path == root else path.parent).relative_to(root) / f"{without_suffix(path.name)}{ending}"

    stacks = [as_case_files(case.input) for case in dataset.cases if case.images]
    if not all(stack.is_clip for stack in stacks):
        return _write_volumes(segmenter, dataset, data, out, target, overlays, probabilities, overwrite)
    clips, window = _contents_of_each(stacks, dataset.skipped), segmenter.views.settings.window
    stills = [case.path for case in dataset.cases if not case.images]
    frames = [(part.path, _frame_name(part.place)) for clip in clips for part in clip.parts]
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
            for picture, small in zip(batch, segmenter.probabilities([one.reduced for one in batch]), strict=True):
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
                    rows.append(write(part.path, _frame_name(number), probability, image.copy) | {"frame": number})
                advance(1)
            if len(clip.skipped) == len(clip.parts):
                dataset.skipped[str(clip.stack)] = next(iter(clip.skipped.values()))
            else:
                clip.warn_of_faults()
    dataset.drop_skipped()
    return rows


def _contents_of_each(stacks: list[CaseFiles], skipped: dict[str, str]) -> list[CaseImages]:
    found = []
    for stack in stacks:
        try:
            found.append(open_case(stack))
        except UnreadableImage as error:
            skipped[str(stack)] = error.reason
    return found


def _frame_name(number: int | None) -> str:
    """The masks of a multi-frame file lie in a folder with the file's name."""
    return f"/frame_{number:05d}"


def _write_volumes(
    segmenter: Segmenter,
    dataset: Dataset,
    data: Path,
    out: Path,
    target: Callable[[Path, str], Path],
    overlays: bool,
    probabilities: bool,
    overwrite: bool,
) -> list[Row]:
    if overlays:
        raise LookalikeError("A volume's mask is a NIfTI file, which a viewer lays over it. Leave out --overlays.")
    if not segmenter.views.settings.window:
        note("The run has no --window, so the tones of a volume may differ from those that the segmenter learned.")
    stacks, endings = list(map(as_case_files, dataset.inputs())), [_VOLUME, *[_VOLUME_PROBABILITY] * probabilities]
    _check_targets(
        [(Path(str(one.members[0])), target(one.path, end)) for one in stacks for end in endings], data, out, overwrite
    )
    private_folder(out)
    rows: list[Row] = []
    with progress_bar("Segmenting", len(stacks)) as advance:
        for stack in stacks:
            mask, probability = target(stack.path, _VOLUME), target(stack.path, _VOLUME_PROBABILITY)
            try:
                share = write_volume_mask(segmenter, stack, mask, probability if probabilities else None)
                rows.append({"path": str(stack), "mask": str(mask), "foreground": share})
            except UnreadableImage as error:
                dataset.skipped[str(stack)] = error.reason
            advance(1)
    dataset.drop_skipped()
    return rows


def _check_targets(targets: list[tuple[Path, Path]], data: Path, out: Path, overwrite: bool) -> None:
    if out.is_file():
        raise LookalikeError(f"{out} is a file. Give -o a folder.")
    # Named as their images, masks among those would replace them, or be read as images from then on.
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
            raise LookalikeError(f"{out} holds true masks, such as {file.name}. Give -o a folder of its own.")
    owners = defaultdict(list)
    for path, target in targets:
        owners[str(target).casefold()].append(path)
    if clash := next((paths for paths in owners.values() if len(paths) > 1), None):
        raise LookalikeError(f"{clash[0]} and {clash[1]} would both be written to one file. Rename one of them.")
    if not overwrite and (existing := [target.name for _, target in targets if target.exists()]):
        raise LookalikeError(f"{out} already holds {some_of(existing, 3)}. Choose another -o, or pass --overwrite.")


def _save(image: Image.Image, target: Path) -> None:
    with atomic_path(target) as temporary:
        image.save(temporary, "PNG")
