"""The `segment` commands."""

import time
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from lookalike.cli import arguments as arg
from lookalike.cli.printing import print_alarms, print_json, print_table
from lookalike.console import note
from lookalike.planning.options import ColumnOptions, SegmentOptions, Split
from lookalike.storage.run_folder import RunFolder

app = App(name="segment", help="Learn segmentation masks from class labels alone.")

Masks = Annotated[Path, Parameter(help="The folder of true masks.")]
Options = Annotated[SegmentOptions | None, Parameter(name="*")]
Set = Annotated[list[str] | None, Parameter(name="--set", negative="", help="Any setting, as width=32. Repeatable.")]


@app.command
def train(
    run: arg.Run,
    /,
    *,
    masks: Annotated[Path | None, Parameter(help="True masks. Only those of the validation split are read.")] = None,
    options: Options = None,
    resume: Annotated[
        bool, Parameter(negative="", help="Continue an interrupted training from its checkpoint.")
    ] = False,
    settings: Set = None,
    plugins: arg.Plugins = None,
    json: arg.Json = False,
) -> None:
    """Turn a run's maps into proxy masks, and train a U-Net on those. It takes 6 minutes by default."""
    started = time.monotonic()
    from lookalike.commands.segment.train import train_segmenter

    arg.import_plugins(plugins)
    record = train_segmenter(
        RunFolder(run), masks, options or SegmentOptions(), arg.parse_assignments(settings), started, resume
    )
    if json:
        print_json(record)
    else:
        print(f"Trained on {record['proxies']:,} proxy masks, and saw {record['masks_seen']:,} true ones.")
        print_alarms(record["warnings"])


@app.command
def predict(
    run: arg.Run,
    data: Annotated[Path, Parameter(help="An image, a folder of images, or a table.")],
    /,
    *,
    out: arg.Out,
    overlays: Annotated[bool, Parameter(negative="", help="Also write each image with its mask outlined.")] = False,
    probabilities: Annotated[bool, Parameter(negative="", help="Also write probability maps, as 0 to 255.")] = False,
    columns: arg.Columns = None,
    overwrite: arg.Overwrite = False,
    device: arg.Device = None,
    json: arg.Json = False,
) -> None:
    """Write a mask for each image, at its own size."""
    from lookalike.commands.segment.predict import predict_masks
    from lookalike.segment.segmenter import open_segmenter

    segmenter = open_segmenter(RunFolder(run), device)
    rows = predict_masks(segmenter, data, out, columns or ColumnOptions(), overlays, probabilities, overwrite)
    note(f"Wrote {len(rows):,} masks to {out}")
    if json:
        print_json(rows)


@app.command
def evaluate(
    run: arg.Run,
    data: Annotated[Path | None, Parameter(help="Another data set, to score all of it.")] = None,
    /,
    *,
    masks: Masks,
    on: Annotated[Split | None, Parameter(help="The split to score; by default test, or all of DATA.")] = None,
    columns: arg.Columns = None,
    device: arg.Device = None,
    cache_dir: arg.CacheDir = None,
    plugins: arg.Plugins = None,
    json: arg.Json = False,
) -> None:
    """Score a run's masks against true ones, and add them to its report."""
    from lookalike.commands.segment.evaluate import evaluate_masks
    from lookalike.report.masks.tables import mask_tables
    from lookalike.storage.run_caches import cache_of

    arg.import_plugins(plugins)
    folder = RunFolder(run)
    metrics = evaluate_masks(folder, masks, data, columns or ColumnOptions(), on, cache_of(folder, cache_dir), device)
    if json:
        print_json(metrics)
        return
    for table in mask_tables(metrics):
        print_table(table)
    print("Brackets hold 95% intervals. Two empty masks score 100.")
    print_alarms(metrics["warnings"])


@app.command
def compare(
    run: arg.Run,
    data: Annotated[
        Path | None, Parameter(help="Another data set, whose masks choose thresholds and are scored.")
    ] = None,
    /,
    *,
    masks: Masks,
    out: Annotated[Path | None, Parameter(name=["--out", "-o"])] = None,
    sources: arg.Names = None,
    classifiers: arg.Names = None,
    options: Options = None,
    settings: Set = None,
    on: arg.On = "test",
    columns: arg.Columns = None,
    plugins: arg.Plugins = None,
    json: arg.Json = False,
) -> None:
    """Compare sources of maps, as in ADSL's table VI. Each source and each U-Net gets --minutes, 3 by default.

    Parameters
    ----------
    out
        Where to write; by default mask-comparison in the run. The same command continues an interrupted comparison.
    sources
        Any of attention, grad-cam, arl, edam, adsl, a-grouping and supervised; by default all.
    classifiers
        The classifiers' backbones, such as resnet50,resnet101; by default resnet50. ARL and EDAM take the first.
    """
    from lookalike.commands.segment.compare import compare_masks
    from lookalike.report.masks.tables import mask_comparison_remarks, mask_comparison_table, mask_comparison_warnings

    arg.import_plugins(plugins)
    result = compare_masks(
        RunFolder(run),
        masks,
        out,
        arg.listed(sources),
        arg.listed(classifiers),
        options or SegmentOptions(),
        arg.parse_assignments(settings),
        on,
        data,
        columns,
    )
    if json:
        print_json(result)
        return
    print_table(mask_comparison_table(result))
    print("\n".join([*mask_comparison_warnings(result), *mask_comparison_remarks(result)]))
