"""The pictures that explain a match or a prediction for volumes: three planes through the peak of each map."""

from collections.abc import Callable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from PIL import Image

from lookalike.explain import Match, Side, peak_in_words
from lookalike.inference.volume_maps import VolumeMap
from lookalike.io.planes import as_images, displayed_voxels, in_patient_order, with_square_pixels
from lookalike.io.raster import Window
from lookalike.io.volumes import PLANES, UP_AND_LEFT, Volume
from lookalike.prediction.evidence import Evidence
from lookalike.report.drawing import OUTLINE, QUIET, SIGNED, PlotLabels
from lookalike.report.pictures import draw_contributions

_MOST_OPACITY, _MOST_CLASSES = 0.6, 3
# The letters for the negative and the positive end of each of the patient's axes.
_ENDS = "LR", "PA", "IS"
# Each arm of the cross that marks the peak spans these fractions of the image's longer side. The finding stays visible.
_ARM = 0.06, 0.13


def volume_explanation_plot(match: Match, names: list[str], window: Window | None) -> Figure:
    """Draw a row for each of the two cases, with its map in three planes and the contribution of each slice."""
    figure, explanation, labels = Figure(figsize=(13, 8.2)), match.explanation, PlotLabels(names, "case")
    subspaces = zip(explanation.subspace_names, explanation.subspaces, strict=True)
    sources = ", ".join(f"{share:.4f} from {name}" for name, share in subspaces)
    title = f"Similarity {explanation.similarity:.4f}" + f": {sources}" * (len(explanation.subspaces) > 1)
    figure.suptitle(title, fontsize=14, fontweight="bold")
    for row, side, name in zip(figure.subfigures(2, squeeze=False)[:, 0], match.sides, names, strict=True):
        if side.volume_map and side.is_thick_volume and (peak := side.described_peak()):
            row.suptitle(f"{labels(name, 60)}. {peak_in_words(peak)}", fontsize=11)
            _draw_volume(row, side.volume_map, window)
        else:
            row.suptitle(labels(name, 60), fontsize=11)
            _draw_best_image(row, side, window)
    figure.supxlabel(
        "Red raises the similarity, and blue lowers it. Each case has its own colour scale. A research tool, not a "
        "medical device.",
        color=QUIET,
        fontsize=9,
    )
    return figure


def volume_evidence_plot(
    evidence: Evidence, maps: list[VolumeMap], title: str, class_names: Callable[[str], str], window: Window | None
) -> Figure:
    """Draw a row for each of the first few classes, with its map in three planes and the contribution of each slice."""
    names = list(map(class_names, evidence.classes[:_MOST_CLASSES]))
    figure, labels = Figure(figsize=(13, 3.8 * len(names) + 0.6)), PlotLabels(names)
    figure.suptitle(PlotLabels([title], "case")(title, 90), fontsize=14, fontweight="bold")
    rows = figure.subfigures(len(names), squeeze=False)[:, 0]
    for row, name, share, peak, volume_map in zip(
        rows, names, evidence.probabilities, evidence.peaks, maps, strict=False
    ):
        answer = "no prediction" if evidence.unfamiliar else f"{share:.1%}"
        row.suptitle(f"{labels(name, 40)}: {answer}. {peak_in_words(peak, 'evidence')}", fontsize=11)
        _draw_volume(row, volume_map, window)
    remark = "Red speaks for the class, and blue against it. Each class has its own colour scale."
    if evidence.unfamiliar:
        remark = "The case is unlike the training cases, so do not trust these maps."
    figure.supxlabel(f"{remark} A research tool, not a medical device.", color=QUIET, fontsize=9)
    return figure


def _draw_volume(row: SubFigure, volume_map: VolumeMap, window: Window | None) -> None:
    *panels, bars = row.subplots(1, 4)
    contents, number = volume_map.case, volume_map.peak_number
    volume = next(plane.volume for plane in contents.planes if number in plane.numbers)
    voxels, planes = displayed_voxels(volume, window), PLANES[::-1]
    centre = (np.array(volume_map.peak) + 0.5) / in_patient_order(volume, volume.shape)
    maps = [volume_map.through_peak(plane) for plane in planes]
    for axes, plane, values in zip(panels, planes, maps, strict=True):
        if plane == volume.plane:
            image, title = contents.parts[number].read(window), f"{plane.capitalize()}: {contents.stacks.title(number)}"
        else:
            images = as_images(voxels, plane)
            pixels = images[int(centre[PLANES.index(plane)] * len(images))]
            image, title = with_square_pixels(volume, pixels, plane), plane.capitalize()
        _draw_map(axes, image, values, max(np.abs(values).max() for values in maps), title)
        _draw_bearings(axes, volume, plane, centre if volume_map.stands_out else None, image.height / image.width)
    draw_contributions(bars, volume_map.by_slice, f"{volume.plane.capitalize()} image")


def _draw_best_image(row: SubFigure, side: Side, window: Window | None) -> None:
    """Draw the map of the image with the largest share, for a case that is no thick volume."""
    axes, *others, bars = row.subplots(1, 4)
    contents, values = side.case.contents, side.maps[side.best_number].sum(axis=0)
    title = contents.stacks.title(side.best_number).capitalize() if len(side.shares) > 1 else ""
    left, top, right, bottom = side.best.box
    image = contents.parts[side.best_number].read(window)
    _draw_map(axes, image, values, np.abs(values).max(), title, (left, right, bottom, top))
    if len(side.shares) > 1:
        draw_contributions(bars, side.shares, "Image")
    for unused in [*others, bars] if len(side.shares) == 1 else others:
        unused.set_axis_off()


def _draw_map(
    axes: Axes,
    image: Image.Image,
    values: np.ndarray,
    limit: float,
    title: str,
    extent: tuple[float, float, float, float] = (0, 1, 1, 0),
) -> None:
    """Draw an image over the unit square, under a map that is transparent where it contributes nothing."""
    limit = max(float(limit), 1e-30)
    axes.imshow(np.asarray(image.convert("L")), "gray", vmin=0, vmax=255, extent=(0, 1, 1, 0))
    opacity = _MOST_OPACITY * np.abs(values / limit)
    axes.imshow(values, SIGNED, vmin=-limit, vmax=limit, alpha=opacity, extent=extent, interpolation="bilinear")
    axes.set(xlim=(0, 1), ylim=(1, 0), aspect=image.height / image.width)
    axes.set_title(title, fontsize=10)
    axes.set_axis_off()


def _draw_bearings(axes: Axes, volume: Volume, plane: str, peak: np.ndarray | None, aspect: float) -> None:
    """Name the patient's sides if the file states them, and mark any `peak`, given as fractions in patient order."""
    up, left = UP_AND_LEFT[PLANES.index(plane)]
    if volume.affine is not None:
        for x, y, letter in ((0.5, 0.04, _ENDS[up][1]), (0.04, 0.5, _ENDS[left][1]), (0.96, 0.5, _ENDS[left][0])):
            axes.text(x, y, letter, color=OUTLINE, fontsize=9, ha="center", va="center")
    if peak is not None:
        x, y = 1 - peak[left], 1 - peak[up]
        for arm in (np.array(_ARM), -np.array(_ARM)):
            axes.plot(x + arm * max(1, aspect), [y, y], [x, x], y + arm * max(1, 1 / aspect), color=OUTLINE, lw=1)
