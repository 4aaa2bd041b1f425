"""The pictures that `explain`, `search` and `cluster` draw."""

import io
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import compress, islice, product
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.figure import Figure, SubFigure
from matplotlib.image import AxesImage
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator
from PIL import Image

from lookalike.console import note
from lookalike.data.cases import CaseFiles, CaseInput, cover_of, image_of
from lookalike.data.views import Box, Views
from lookalike.errors import LookalikeError
from lookalike.explain import Explanation
from lookalike.gallery.search import Result
from lookalike.gallery.store import Gallery, GalleryCase, as_unicode
from lookalike.io.pictures import Picture
from lookalike.io.raster import Window
from lookalike.io.reader import UnreadableImage
from lookalike.io.slides import Slide
from lookalike.report.drawing import AGAINST, COLUMNS, FOR, OUTLINE, QUIET, SIGNED, PlotLabels, contact_sheet
from lookalike.report.picture_file import refuse_among_images
from lookalike.storage.atomic import private_folder, write_bytes
from lookalike.storage.spreadsheet import write_csv

# --- Each image's share in a match between cases.

_THUMBNAIL_SIDE = 900


def draw_image_shares(figure: SubFigure, why: Explanation) -> None:
    for axes, shares, images in zip(
        figure.subplots(1, 2), (why.parts_a, why.parts_b), (why.images_a, why.images_b), strict=True
    ):
        assert shares is not None
        if len(shares) == 1:
            axes.set_axis_off()
        elif all(one["box"] for one in images) and len({Path(one["path"]).parent for one in images}) == 1:
            _draw_tiles(figure, axes, shares, images)
        else:
            axes.bar(
                np.arange(len(shares)) + 1,
                shares,
                1 if len(shares) > 60 else 0.8,
                color=np.where(shares > 0, FOR, AGAINST),
            )
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            axes.set(xlabel="Image, in the case's order", ylabel="Its share", xlim=(0.4, len(shares) + 0.6))


def _draw_tiles(figure: SubFigure, axes: Axes, shares: np.ndarray, images: list[dict[str, Any]]) -> None:
    slide, reach = Slide(Path(images[0]["path"]).parent), max(float(np.abs(shares).max()), 1e-9)
    axes.imshow(np.asarray(slide.thumbnail(_THUMBNAIL_SIDE).convert("L").convert("RGB")), extent=(0, *slide.size, 0))
    squares = [Rectangle(one["box"][:2], *[one["box"][2] - one["box"][0]] * 2) for one in images]
    # Where all tiles speak for the match, they differ little against zero.
    colours, limits = (
        ("Reds", (shares[shares > 0].min(initial=reach), reach)) if shares.min() >= 0 else (SIGNED, (-reach, reach))
    )
    tiles = PatchCollection(squares, cmap=colours, alpha=0.6, array=shares, clim=limits, linewidth=0)
    axes.add_collection(tiles)
    best = squares[int(shares.argmax())]
    axes.add_patch(
        Rectangle(best.get_xy(), best.get_width(), best.get_height(), fill=False, edgecolor=OUTLINE, linewidth=1.5)
    )
    axes.set_axis_off()
    figure.colorbar(tiles, ax=axes, shrink=0.8, label="A tile's share")


# --- An explanation as one picture.

_LARGEST_SIDE, _MOST_FINDINGS = 800, 3


def explanation_plot(why: Explanation, images: list[Image.Image], names: list[str]) -> Figure:
    several, labels = len(why.subspaces) > 1, PlotLabels(names, "image")
    has_cases = why.parts_a is not None
    whole_figure = Figure(figsize=(11.5 if several else 9, 9.4 if why.findings or has_cases else 6.4))
    figure: Figure | SubFigure = whole_figure
    if why.findings or has_cases:
        figure, below = whole_figure.subfigures(2, squeeze=False, height_ratios=[6.4, 3])[:, 0]
        if has_cases:
            draw_image_shares(below, why)
        else:
            _draw_evidence(below, why, images)
    figure.suptitle(f"Similarity {why.similarity:.4f}", fontsize=14, fontweight="bold")
    if several:
        panels = figure.subplot_mosaic([["a", "b", "shares"], ["map a", "map b", "shares"]], width_ratios=[3, 3, 1.6])
        _draw_shares(panels["shares"], why.subspaces, why.subspace_names)
    else:
        panels = figure.subplot_mosaic([["a", "b"], ["map a", "map b"]])
    maps = why.map_a.sum(axis=0), why.map_b.sum(axis=0)
    reach = max(float(np.abs(maps).max()), 1e-9)
    sides = zip("ab", images, names, maps, (why.box_a, why.box_b), (why.whole_a, why.whole_b), strict=True)
    for side, image, name, shares, box, whole in sides:
        small = image.copy()
        small.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
        _show(panels[side], small, labels(name, 40))
        for rank, pair in enumerate(why.pairs, 1):
            _mark(panels[side], pair[side], rank)
        axes = panels[f"map {side}"]
        # An image's share falls with the size of its case, so one scale would leave the larger one's map blank.
        overlay = _overlay(axes, shares, box, max(float(np.abs(shares).max()), 1e-9) if has_cases else reach)
        if has_cases:
            figure.colorbar(overlay, ax=axes, label="A region's share")
        title = f"Regions add {shares.sum():.4f}" + (
            f", {'the rest' if has_cases or why.refinements else 'the image as a whole'} {whole:.4f}" if whole else ""
        )
        _show(axes, small.convert("L").convert("RGB"), title)
    label = "A region's share of the similarity: red speaks for the match, and blue against it"
    if not has_cases:
        both = [panels["map a"], panels["map b"]]
        figure.colorbar(overlay, ax=both, location="bottom", shrink=0.7, aspect=40, label=label)
    figure.supxlabel(
        "Equal numbers mark the strongest pairs of matching regions. A research tool, not a medical device.",
        color=QUIET,
        fontsize=9,
    )
    return whole_figure


def _draw_evidence(figure: SubFigure, why: Explanation, images: list[Image.Image]) -> None:
    shown = dict(islice(why.findings.items(), _MOST_FINDINGS))
    panels, labels = figure.subplots(1, 2 * _MOST_FINDINGS), PlotLabels(shown)
    reach = max(float(np.abs([own[f"map_{side}"] for own in shown.values() for side in "ab"]).max()), 1e-9)
    for axes in panels:
        axes.set_axis_off()
    sides = list(zip("ab", ("first", "second"), images, (why.box_a, why.box_b), strict=True))
    for axes, ((name, own), (side, which, image, box)) in zip(panels, product(shown.items(), sides), strict=False):
        chance, small = own[f"probability_{side}"], image.convert("L").convert("RGB")
        small.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
        overlay = _overlay(axes, own[f"map_{side}"], box, reach)
        _show(axes, small, f"{labels(name, 20)}\n{which}: {'no answer' if chance is None else f'{chance:.0%}'}")
    label = "What a region adds to the log-odds of the likeliest findings"
    figure.colorbar(overlay, ax=panels, location="bottom", shrink=0.55, aspect=40, label=label)


def _overlay(axes: Axes, shares: np.ndarray, box: Box, reach: float) -> AxesImage:
    left, top, right, bottom = box
    extent = left, right, bottom, top
    return axes.imshow(
        shares, SIGNED, vmin=-reach, vmax=reach, alpha=0.6, extent=extent, interpolation="bilinear", zorder=1
    )


def _draw_shares(bars: Axes, shares: np.ndarray, names: list[str]) -> None:
    count = len(shares)
    bars.barh(range(count), shares, color=[FOR if share > 0 else AGAINST for share in shares], height=0.5)
    for row, share in enumerate(shares):  # Right of zero also for a negative bar, where it meets no name.
        bars.annotate(f"{share:.4f}", (max(share, 0), row), (3, 0), textcoords="offset points", va="center")
    bars.set_yticks(range(count), [name.capitalize() for name in names])
    bars.set(title="Each subspace's share", ylim=(max(count, 8) - 0.5, -0.5))
    bars.set_xlim(min(0, shares.min()), max(shares.max(), 0) + 0.45 * np.abs(shares).max() + 1e-6)


def _show(axes: Axes, image: Image.Image, title: str) -> None:
    """The image fills the unit square, so that boxes given as fractions land on it."""
    axes.imshow(np.asarray(image), extent=(0, 1, 1, 0), aspect=image.height / image.width)
    axes.set_title(title, fontsize=10)
    axes.set_axis_off()


def _mark(axes: Axes, box: Box, rank: int) -> None:
    left, top, right, bottom = box
    axes.add_patch(Rectangle((left, top), right - left, bottom - top, fill=False, edgecolor=OUTLINE, linewidth=1.5))
    axes.text(left, top, str(rank), va="top", fontsize=8, bbox={"facecolor": OUTLINE, "pad": 1, "linewidth": 0})


# --- Queries beside the cases that were found for them.

_MOST_COLUMNS, _INCHES, _SEARCH_SHEET_LARGEST_SIDE = 10, 1.5, 320


def search_sheet(
    found: Sequence[tuple[Picture, Result]],
    gallery: Gallery,
    hide_names: bool,
    class_names: Callable[[str], str],
    window: Window | None,
) -> Figure:
    """A line for each query, and for each class of its differential if that was asked for."""
    classes = {case.label for _, result in found for case, _ in result.neighbours}
    labels = PlotLabels(map(class_names, classes.union(*(result.probabilities for _, result in found))))
    files, lines = PlotLabels((as_unicode(query.path.name) for query, _ in found if not hide_names), "image"), []
    for number, (query, result) in enumerate(found, 1):
        name = f"Query {number}" if hide_names else files(as_unicode(query.path.name))
        parts = [
            (
                f"{labels(class_names(label))} {share:.1%}",
                list(compress(result.neighbours, (one == label for one in result.found_for))),
            )
            for label, share in result.probabilities.items()
        ] or [("unlike the gallery" * result.unfamiliar, result.neighbours)]
        for remark, cases in parts:
            starts = range(0, max(len(cases), 1), _MOST_COLUMNS)
            lines += [
                (
                    query.reduced,
                    f"{name}\n{remark}",
                    [(*one, result.best_images.get(one[0].id)) for one in cases[start : start + _MOST_COLUMNS]],
                )
                for start in starts
            ]
    columns = 1 + max(len(cases) for _, _, cases in lines)
    aspect = min(float(np.median([image.height / image.width for image, _, _ in lines])), 1.3)
    titles = [title for _, title, _ in lines] + [f"\n{labels(class_names(label))}" for label in classes]
    height = _INCHES * aspect + 0.25 + 0.15 * max(title.count("\n") for title in titles)
    figure = Figure(figsize=(max(_INCHES * columns, 5), height * len(lines) + 0.3))
    for line, (image, title, own) in zip(figure.subplots(len(lines), columns, squeeze=False), lines, strict=True):
        for axes in line:
            axes.set_axis_off()
        _search_sheet_show(line[0], image, title, "bold")
        for axes, (case, similarity, best) in zip(line[1:], own, strict=False):
            shown, which = _picture(case, best[0]["number"] if best else None, gallery, window)
            if shown:
                _search_sheet_show(axes, shown, f"{similarity:.4f}{which}\n{labels(class_names(case.label))}")
    figure.supxlabel("Above each case: its similarity and label. Not a medical device.", color=QUIET, fontsize=9)
    return figure


def _picture(
    case: GalleryCase, number: int | None, gallery: Gallery, window: Window | None
) -> tuple[Image.Image | None, str]:
    """Of a case, the image that matched best, if its files are still as they were."""
    if number is not None and isinstance(item := case.input, CaseFiles) and str(item.stamp()) == case.stamp:
        with suppress(UnreadableImage):
            return image_of(item, number, window, _SEARCH_SHEET_LARGEST_SIDE), f", no. {number + 1}"
    return (Image.open(io.BytesIO(preview)) if (preview := gallery.preview(case.id)) else None), ""


def _search_sheet_show(axes: Axes, image: Image.Image, title: str, weight: str = "normal") -> None:
    axes.imshow(np.asarray(image))
    axes.set_title(title, fontsize=9, fontweight=weight)


# --- The files of `cluster`: a table, and a contact sheet for each cluster.

_TABLE, _SHEETS = "clusters.csv", "cluster-[0-9]*.png"
_IMAGES_ON_A_SHEET = 4 * COLUMNS


def check_target(out: Path, source: str, overwrite: bool) -> None:
    if out.is_file():
        raise LookalikeError(f"{out} is a file. Give -o a folder.")
    if not (out / _TABLE).exists() and any(out.glob(_SHEETS)):
        raise LookalikeError(f"{out} holds images named like contact sheets, which would be lost. Choose another -o.")
    if (out / _TABLE).exists() and not overwrite:
        raise LookalikeError(f"{out / _TABLE} already exists. Choose another -o, or pass --overwrite.")
    refuse_among_images(out, source, "sheets")


def write_clusters(views: Views, assignments: list[dict[str, Any]], items: Mapping[str, CaseInput], out: Path) -> None:
    private_folder(out)
    write_csv(out / _TABLE, assignments)
    for stale in out.glob(_SHEETS):
        stale.unlink()
    for number in range(1, assignments[-1]["cluster"] + 1):
        paths = [Path(row["path"]) for row in assignments if row["cluster"] == number]
        # Evenly from the most typical to the least, so that the sheet does not look purer than the cluster is.
        shown = [
            paths[index] for index in np.unique(np.linspace(0, len(paths) - 1, _IMAGES_ON_A_SHEET).round().astype(int))
        ]
        images = [views.reduce(cover_of(items[str(path)], views.settings.window, views.reduced_side)) for path in shown]
        title = f"Cluster {number}: {len(shown)} of {len(paths):,} images, from the most typical to the least"
        write_bytes(out / f"cluster-{number:02d}.png", contact_sheet(images, title))
    note(f"The clusters are in {out}")
