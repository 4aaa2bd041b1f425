"""The `segment` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Unpack

from cyclopts import App, Parameter

from lookalike.cli import arguments as arg
from lookalike.cli.printing import print_alarms, print_json, print_table
from lookalike.config.options import DataOptions, MaskComparisonOptions, MaskFormat, OtherDataOptions, SegmentOptions
from lookalike.console import note
from lookalike.errors import counted
from lookalike.storage.run_folder import RunFolder

if TYPE_CHECKING:
    from lookalike.api.segmentation import Segmentation

app = App(name="segment", help="Make segmentation masks from class labels, a few drawn masks, or a box.")

Masks = Annotated[Path, Parameter(help="The folder of true masks.")]
Points = Annotated[list[str] | None, Parameter(negative="")]
Set = Annotated[
    list[str] | None,
    Parameter(
        name="--set",
        negative="",
        help="Set any of the segmenter's settings, such as width=32. Repeat the flag to set several.",
    ),
]


@app.command
@arg.with_flags
def train(
    run: arg.Run,
    /,
    *,
    masks: Annotated[
        Path | None,
        Parameter(help="A folder of true masks, if you have any. Only the masks of the validation split are read."),
    ] = None,
    learn_from: Annotated[
        Path | None,
        Parameter(
            help="A folder of true masks to learn from, however few. Masks of test images are never learned from."
        ),
    ] = None,
    structures: arg.Names = None,
    accepted: Annotated[
        bool, Parameter(help="Also learn from the masks that were accepted on the page of serve --edit.")
    ] = True,
    sharpen: Annotated[
        bool, Parameter(negative="", help="Let SAM sharpen the proxy masks. This needs the extra sam.")
    ] = False,
    resume: Annotated[
        bool, Parameter(negative="", help="Continue an interrupted training from its checkpoint.")
    ] = False,
    device: arg.Device = None,
    settings: Set = None,
    plugins: arg.Plugins = None,
    json: arg.Json = False,
    **options: Unpack[SegmentOptions],
) -> None:
    """Train a U-Net on masks from a run's attention, or from drawn masks. This takes 6 minutes by default.

    Parameters
    ----------
    structures
        The structures to learn, each as a name or with its value in the masks, such as liver=1,tumour=2. By default
        they are found in the masks.
    """
    from lookalike.report.masks import training_sentences

    arg.import_plugins(plugins)
    record = _segmentation(run, device).train(
        masks,
        learn_from=learn_from,
        structures=arg.listed(structures),
        accepted=accepted,
        sharpen=sharpen,
        settings=arg.parse_assignments(settings),
        resume=resume,
        **options,
    )
    if json:
        print_json(record)
    else:
        print("\n".join(training_sentences(record)))
        if not (record["masks_seen"] or record["masks_learned_from"]):
            print("No true mask has checked the result. Look at the report's examples, or run `segment evaluate`.")
        print_alarms(record["warnings"])


@app.command
@arg.with_flags
def predict(
    run: arg.Run,
    data: Annotated[Path, Parameter(help="An image or a volume, a folder of them, or a table.")],
    /,
    *,
    out: arg.Out,
    format: MaskFormat | None = None,
    box: str | None = None,
    click: Points = None,
    click_outside: Points = None,
    slice: int | None = None,
    overlays: Annotated[bool, Parameter(negative="", help="Also write each image with its mask outlined.")] = False,
    probabilities: Annotated[
        bool,
        Parameter(negative="", help="Also write each image's probability map, scaled to grey levels from 0 to 255."),
    ] = False,
    overwrite: arg.Overwrite = False,
    device: arg.Device = None,
    json: arg.Json = False,
    **options: Unpack[DataOptions],
) -> None:
    """Write a mask for each image, volume or slide, and their sizes in mask-sizes.csv.

    Parameters
    ----------
    format
        The masks' format. The default is png for images, nifti for volumes and geojson for a whole slide.
    box
        Outline the object in the box LEFT,TOP,RIGHT,BOTTOM of one image or volume, in pixels or as fractions up to 1.
        This needs the extra sam, and no segmenter.
    click
        Outline the object at the point X,Y. Repeat the flag for more points.
    click_outside
        A point X,Y that does not belong to the object. Repeat the flag for more points.
    slice
        The slice of a volume on which the box or the clicks lie, counted from 1. The object is followed from there.
    """
    rows = _segmentation(run, device).predict(
        data,
        out,
        format=format,
        box=None if box is None else arg.parse_numbers(box, "--box"),
        click=[arg.parse_numbers(point, "--click") for point in click or ()],
        click_outside=[arg.parse_numbers(point, "--click-outside") for point in click_outside or ()],
        slice=None if slice is None else slice - 1,
        overlays=overlays,
        probabilities=probabilities,
        overwrite=overwrite,
        **options,
    )
    _tell_written(rows, out, json)


@app.command
def export(
    run: arg.Run,
    /,
    *,
    out: arg.Out,
    format: MaskFormat | None = None,
    overwrite: arg.Overwrite = False,
    json: arg.Json = False,
) -> None:
    """Write the masks that were accepted on the page of serve --edit as files, and their sizes in mask-sizes.csv.

    Parameters
    ----------
    format
        The masks' format. The default is png for images and nifti for volumes.
    """
    _tell_written(_segmentation(run, "cpu").export(out, format=format, overwrite=overwrite), out, json)


@app.command
@arg.with_flags
def evaluate(
    run: arg.Run,
    data: arg.OtherData = None,
    /,
    *,
    masks: Masks,
    structures: arg.Names = None,
    on: arg.OnOrAll = None,
    device: arg.Device = None,
    cache_dir: arg.CacheDir = None,
    plugins: arg.Plugins = None,
    json: arg.Json = False,
    **options: Unpack[OtherDataOptions],
) -> None:
    """Score the segmenter's masks against true masks. Scores on the run's own data are added to its report.

    Parameters
    ----------
    structures
        The values of the segmenter's structures in these masks, such as tumour=2, if they had others in training.
    """
    from lookalike.report.masks import mask_tables, supervision_sentence

    arg.import_plugins(plugins)
    metrics = _segmentation(run, device).evaluate(
        data, masks=masks, structures=arg.listed(structures), on=on, cache_dir=cache_dir, **options
    )
    if json:
        print_json(metrics)
        return
    for table in mask_tables(metrics):
        print_table(table)
    print("Brackets hold 95% intervals. An image whose true and predicted masks are both empty scores 100.")
    print(supervision_sentence(metrics["training"]))
    print_alarms(metrics["warnings"])


@app.command
@arg.with_flags
def compare(
    run: arg.Run,
    data: Annotated[
        Path | None,
        Parameter(help="Another data set, whose true masks are used to choose the thresholds and to score."),
    ] = None,
    /,
    *,
    masks: Masks,
    out: Annotated[Path | None, Parameter(name=["--out", "-o"])] = None,
    sources: arg.Names = None,
    classifiers: arg.Names = None,
    device: arg.Device = None,
    settings: Set = None,
    on: arg.On = "test",
    plugins: arg.Plugins = None,
    json: arg.Json = False,
    **options: Unpack[MaskComparisonOptions],
) -> None:
    """Compare ways of making proxy masks, and the U-Nets trained on each, as in table VI of the ADSL paper.

    Each source of maps and each U-Net trains for --minutes, which is 3 by default. To continue an interrupted
    comparison, repeat the same command.

    Parameters
    ----------
    out
        The folder to write the comparison to. The default is mask-comparison in the run.
    sources
        The sources of maps to compare: any of attention, grad-cam, arl, edam, adsl, a-grouping and supervised.
        By default all are compared.
    classifiers
        The backbones of the classifiers whose maps are compared, such as resnet50,resnet101. The default is
        resnet50. ARL and EDAM use only the first backbone.
    """
    from lookalike.report.masks import mask_comparison_remarks, mask_comparison_table, mask_comparison_warnings

    arg.import_plugins(plugins)
    result = _segmentation(run, device).compare(
        masks,
        out,
        data=data,
        sources=arg.listed(sources),
        classifiers=arg.listed(classifiers),
        on=on,
        settings=arg.parse_assignments(settings),
        **options,
    )
    if json:
        print_json(result)
        return
    print_table(mask_comparison_table(result))
    print("\n".join([*mask_comparison_warnings(result), *mask_comparison_remarks(result)]))


def _tell_written(rows: list[dict[str, Any]], out: Path, json: bool) -> None:
    note(f"Wrote {counted(len({row['mask'] for row in rows}), 'mask')} to {out}")
    if json:
        print_json(rows)


def _segmentation(run: Path, device: str | None) -> "Segmentation":
    """Return the object that `model.segment` gives, without loading the run's model."""
    from lookalike.api.segmentation import Segmentation

    return Segmentation(RunFolder(run), device)
