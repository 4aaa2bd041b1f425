"""A case as a model sees it: its volumes along all three axes, and each sequence in a tint of its own.

The slices that a volume was read in are all kept, so no small finding is lost. The other two planes add a few sections
each, which are means over slabs. The tint lets any backbone tell the sequences apart, with no change to the network.
"""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

from PIL import Image

from lookalike.data.cases import CaseFiles, CaseImages, Part, open_case
from lookalike.data.stacks import Stacks
from lookalike.data.views import Views, ViewSettings
from lookalike.io.planes import displayed_voxels, is_thick, section_counts, sections
from lookalike.io.raster import Window
from lookalike.io.reader import reading
from lookalike.io.volumes import Volume

_SECTIONS = 16
# The factors for red, green and blue of each sequence. The first sequence stays grey, and provides the thumbnails.
_TINTS = (
    *((1, 1, 1), (1, 0.6, 0.2), (0.2, 0.6, 1), (0.3, 1, 0.3)),
    *((1, 0.3, 1), (1, 1, 0.2), (0.2, 1, 1), (1, 0.2, 0.4)),
)
# A model learns a sequence that at least this share of the cases has.
_LEAST_SHARE_OF_CASES = 0.1

VolumeFacts = Sequence[Sequence[Any]]
"""For each volume of a case, the name of its sequence and whether it is thick enough for three planes."""


@dataclass(frozen=True)
class PlaneOfVolume:
    """The images of a case that cut one of its volumes in one plane, in equal steps from side to side."""

    volume: Volume
    plane: str
    numbers: range
    """The numbers of those images in the case."""


@dataclass
class SeenCase(CaseImages):
    """An opened case whose `parts` end with the sections that a model sees."""

    stacks: Stacks = field(default_factory=Stacks)
    planes: list[PlaneOfVolume] = field(default_factory=list)
    """All planes of all volumes, including the planes that the volumes were read in."""

    def reduced(self, views: Views) -> Iterator[Image.Image | None]:
        for number, image in enumerate(super().reduced(views)):
            yield image and self._tinted(image, number, views)

    def reduced_image(self, number: int, views: Views) -> Image.Image:
        """Return one image as `reduced` yields it."""
        with reading((part := self.parts[number]).path):
            return self._tinted(views.reduce(part.read(views.settings.window)), number, views)

    def thin_out(self, step: int) -> None:
        """Keep only every `step`-th image, as a sample to read with `reduced`."""
        self.stacks = Stacks.of(map(self.stacks.name, range(0, len(self.parts), step)))
        self.parts, self.planes, self.volumes = self.parts[::step], [], []

    def _tinted(self, image: Image.Image, number: int, views: Views) -> Image.Image:
        if not (sequence := self.stacks.name(number)[0]):
            return image
        tint = _TINTS[(views.settings.sequences or ()).index(sequence)]
        return image.point([round(level * factor) for factor in tint for level in range(256)])


def open_as_seen(files: CaseFiles, settings: ViewSettings) -> SeenCase:
    """Open a case, and add the sections that a model with these settings sees of its volumes."""
    case, known = SeenCase(**vars(open_case(files))), settings.sequences or ()
    names, lock = [("", "")] * len(case.parts), threading.Lock()

    # Threads read the end of one volume and the start of the next at the same time, so two volumes are kept.
    @lru_cache(2)
    def sections_of(volume: Volume, window: Window | None) -> dict[str, list[Image.Image]]:
        voxels, counts = displayed_voxels(volume, window), section_counts(volume, settings.sections or 0)
        return {plane: sections(volume, voxels, plane, count) for plane, count in counts.items()}

    def read(volume: Volume, plane: str, index: int, window: Window | None) -> Image.Image:
        with lock:
            return sections_of(volume, window)[plane][index].copy()

    for start, volume in case.volumes:
        sequence = volume.sequence if volume.sequence in known else ""
        names[start : start + len(volume)] = [(sequence, "")] * len(volume)
        case.planes.append(PlaneOfVolume(volume, volume.plane, range(start, start + len(volume))))
        if settings.sections and is_thick(volume):
            for plane, count in section_counts(volume, settings.sections).items():
                case.planes.append(PlaneOfVolume(volume, plane, range(len(case.parts), len(case.parts) + count)))
                case.parts += [Part(files.path, None, partial(read, volume, plane, index)) for index in range(count)]
                names += [(sequence, plane)] * count
    case.stacks = Stacks.of(names)
    case.faults += _differences_from_training(case, settings)
    return case


def _differences_from_training(case: CaseImages, settings: ViewSettings) -> list[str]:
    """Describe the ways in which a case lacks what the model was trained on, with one phrase for each."""
    faults, known = [], settings.sequences or ()
    present = {volume.sequence for _, volume in case.volumes if len(volume) > 1}
    if present and settings.sections and not any(is_thick(volume) for _, volume in case.volumes):
        faults.append("the volume is too thin to be seen in three planes, as the model's training cases were")
    if present and (missing := [name for name in known if name not in present]):
        faults.append(f"some of the model's sequences are missing ({', '.join(missing)})")
    if known and present - set(known):
        faults.append(f"a sequence is none of the model's ({', '.join(known)}), and is seen as if it were {known[0]}")
    return faults


def facts_of_volumes(case: CaseImages) -> VolumeFacts:
    return [[volume.sequence, is_thick(volume)] for _, volume in case.volumes]


def choose_planes_and_sequences(cases: Sequence[VolumeFacts], asked: ViewSettings) -> dict[str, Any]:
    """Return the view settings `sections` and `sequences` for a data set, or the user's values if there are any.

    A model sees three planes if most cases have a thick volume. It tells sequences apart if its cases have several.
    """
    has_three_planes = 2 * sum(any(thick for _, thick in volumes) for volumes in cases) > len(cases)
    names = [{name for name, _ in volumes if name} for volumes in cases]
    counts = Counter(name for of_case in names if len(of_case) > 1 for name in sorted(of_case))
    common = sorted(
        name for name, count in counts.most_common(len(_TINTS)) if count >= _LEAST_SHARE_OF_CASES * len(cases)
    )
    return {
        "sections": _SECTIONS * has_three_planes if asked.sections is None else asked.sections,
        "sequences": (tuple(common) if common[1:] else ()) if asked.sequences is None else asked.sequences,
    }


def most_sections(volumes: VolumeFacts, sections_in_a_plane: int) -> int:
    """Return how many sections a case gets if none of them is blank."""
    return 2 * sections_in_a_plane * sum(thick for _, thick in volumes)
