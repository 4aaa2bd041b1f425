"""The `explain` command, which shows why two images or cases are alike, or why an image gets its prediction."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from lookalike.console import note, warn
from lookalike.data.cases import CaseInput, files_of
from lookalike.data.class_names import ClassNames
from lookalike.errors import LookalikeError
from lookalike.explain import Explanation, Match, Refiner, explain_match
from lookalike.inference.encoder import Encoder
from lookalike.inference.volume_maps import VolumeMap
from lookalike.io.planes import is_thick
from lookalike.io.reader import HeldImage
from lookalike.io.volume_writing import copies_of_frames, write_on_volume
from lookalike.prediction.answer import Answering
from lookalike.prediction.evidence import Evidence, evidence_in, evidence_of_case
from lookalike.report.picture_file import check_picture_target, write_picture

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from lookalike.gallery.store import Gallery

_NIFTI_SUFFIXES = (".nii.gz", ".nii")


def explain_images(
    encoder: Encoder,
    predictor: Answering | None,
    a: CaseInput,
    b: CaseInput,
    out: Path | None,
    overwrite: bool,
    hide_names: bool,
    appearance: float | None,
    refine: Refiner | None,
) -> tuple[Explanation, Callable[[], "Figure"]]:
    """Return the explanation of why `a` and `b` are alike, and a function that plots it.

    If `out` is given, write the plot there, or the 3-D map if `out` is a NIfTI file.
    """
    if out:
        check_picture_target(out, [*files_of(a), *files_of(b)], overwrite, _NIFTI_SUFFIXES)
    shares, window = encoder.subspaces.shares(appearance=appearance), encoder.views.settings.window
    match = explain_match(encoder, a, b, shares, refine)
    explanation, pair = match.explanation, [side.case.picture.reduced for side in match.sides]
    if not match.has_cases:
        try:
            explanation = replace(explanation, findings=evidence_in(pair, encoder, predictor))
        except LookalikeError as error:
            warn(f"The explanation leaves out the evidence maps of the findings. {error}")

    def plot() -> "Figure":
        from lookalike.report.pictures import explanation_plot
        from lookalike.report.volume_pictures import volume_explanation_plot

        if any(side.is_thick_volume for side in match.sides):
            return volume_explanation_plot(match, match.names(hide_names), window)
        findings = evidence_in(pair, encoder, predictor, fine=True) if explanation.findings else {}
        drawn = replace(match.of_best_images, findings=findings)
        return explanation_plot(drawn, match.best_images(window), match.titles(hide_names))

    if out and out.name.lower().endswith(_NIFTI_SUFFIXES):
        _write_map_of_match(match, out)
    elif out:
        write_picture(plot, out)
    return explanation, plot


def explain_prediction(
    encoder: Encoder,
    predictor: Answering,
    item: CaseInput,
    classes: Sequence[str],
    number: int | None,
    out: Path | None,
    overwrite: bool,
    hide_names: bool,
    class_names: ClassNames,
) -> tuple[Evidence, Callable[[], "Figure"]]:
    """Return the evidence for each class in an image or a case, and a function that plots it.

    If `out` is given, write the plot there, or the first class's 3-D map if `out` is a NIfTI file.
    """
    if out:
        check_picture_target(out, files_of(item), overwrite, _NIFTI_SUFFIXES)
    evidence, case, volume_maps = evidence_of_case(encoder, predictor, item, classes, number)

    def plot() -> "Figure":
        from lookalike.report.pictures import evidence_plot
        from lookalike.report.volume_pictures import volume_evidence_plot

        title = "The image" if hide_names else case.picture.path.name
        if volume_maps and evidence.image and is_thick(volume_maps[0].volume):
            title = "The volume" if hide_names else title
            title += "" if encoder.description.cases.whole else f", with the probabilities of {evidence.image['title']}"
            return volume_evidence_plot(evidence, volume_maps, title, class_names, encoder.views.window)
        image = case.contents.parts[evidence.image["number"] if evidence.image else 0].read(encoder.views.window)
        title += f", {evidence.image['title']}" if evidence.image else ""
        return evidence_plot(evidence, image, title, class_names)

    if out and out.name.lower().endswith(_NIFTI_SUFFIXES):
        if not volume_maps:
            raise LookalikeError(
                f"{out} would hold a 3-D map, which needs one volume, or several on the same grid, and no --number. "
                "Give -o a picture, such as why.png."
            )
        _write_volume_map(volume_maps[0], out)
        note(f"The 3-D map shows the evidence for {evidence.classes[0]}. To choose another class, pass --classes.")
    elif out:
        write_picture(plot, out)
    return evidence, plot


def _write_map_of_match(match: Match, out: Path) -> None:
    """Write the 3-D map of the first case as a NIfTI file, or that of the second if only the second is a volume."""
    first, second = (side.volume_map if match.has_cases else None for side in match.sides)
    if not (volume_map := second if second and len(match.sides[0].shares) == 1 else first):
        raise LookalikeError(
            f"{out} would hold the 3-D map of the first case, but that case is not one volume, nor several on the same "
            "grid. Give -o a picture, such as why.png."
        )
    _write_volume_map(volume_map, out)
    note(f"The 3-D map lies on the {'first' if volume_map is first else 'second'} volume.")


def _write_volume_map(volume_map: VolumeMap, out: Path) -> None:
    # An unevenly spaced series is written on a finer grid, whose planes then share their frame's contribution.
    copies = copies_of_frames(volume_map.volume)
    write_on_volume([lambda frame: volume_map.frame(frame) / copies[frame]], np.float32, volume_map.volume, out)


def preview_of_shared_case(gallery: "Gallery", number: str) -> HeldImage:
    """Return the preview of a case of a shared copy, which is all that the copy has of the case's pixels."""
    from lookalike.gallery.store import case_id, no_preview  # Imported late, since LanceDB is slow to load.

    if (preview := gallery.preview(case_id(number))) is None:
        raise LookalikeError(f"There is no file {number}, and the gallery has no case of that number.")
    if preview == no_preview():
        raise LookalikeError(
            f"{number} was shared without its preview, so it has no regions to show. The page of `lookalike serve` "
            "can still show which regions of your image match it."
        )
    note(f"{number} is explained from its preview, so the similarity differs from that of a search.")
    return HeldImage(number, preview)
