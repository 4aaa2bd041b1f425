"""The commands that score a model or embeddings, predict, recalibrate, and audit labels."""

from pathlib import Path
from typing import Annotated, Any, Unpack

from cyclopts import Parameter

import lookalike
from lookalike.cli import arguments as arg
from lookalike.cli.printing import print_json, print_metrics, print_table
from lookalike.config.options import DEFAULT_LEVEL, DataOptions, EvaluateOptions, RecalibrateOptions, Split
from lookalike.errors import counted, some_of
from lookalike.report.tables import Cell, TextTable, amount, percent

_NO_PREDICTION = "no prediction: unlike the training images"
_MAX_DOUBTS_SHOWN, _MAX_CLASSES_SHOWN, _MAX_RANGES_SHOWN = 10, 7, 5


@arg.with_flags
def evaluate(
    run: arg.Run,
    data: arg.OtherData = None,
    /,
    *,
    on: arg.OnOrAll = None,
    by: Annotated[
        list[str] | None,
        Parameter(
            negative="",
            help="Columns that define subgroups to score separately, such as sex,age. To choose the edges of a "
            "numeric column's bands, write age:40:60.",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        Parameter(
            name=["--out", "-o"],
            help="A folder to write the report to, instead of the run. For DATA, a report is written only if this is "
            "given.",
        ),
    ] = None,
    overwrite: arg.Overwrite = False,
    report: Annotated[
        bool | None,
        Parameter(
            help="Whether to write the run's report. By default it is written, unless a report on val would replace "
            "one on test."
        ),
    ] = None,
    hide_names: Annotated[
        bool,
        Parameter(
            negative="",
            help="Permanently remove file names and ids from the run's inspection and predictions, and keep them off "
            "its web page.",
        ),
    ] = False,
    device: arg.Device = None,
    cache_dir: arg.CacheDir = None,
    plugins: arg.Plugins = None,
    json: arg.Json = False,
    **options: Unpack[EvaluateOptions],
) -> None:
    """Score a run on its test split, or on other data."""
    arg.import_plugins(plugins)
    metrics = lookalike.evaluate(
        run,
        data,
        on=on,
        by=arg.listed(by),
        out=out,
        overwrite=overwrite,
        report=report,
        hide_names=hide_names,
        device=device,
        cache_dir=cache_dir,
        **options,
    )
    print_metrics(metrics, json)


@arg.with_flags
def score(
    file: Annotated[Path, Parameter(help="An .npz file with the arrays `paths` and `embeddings`.")],
    data: arg.Data,
    /,
    *,
    on: Annotated[
        Split | None,
        Parameter(
            help="Score only the images in this split of DATA. By default every embedding in the file is scored."
        ),
    ] = None,
    json: arg.Json = False,
    **options: Unpack[DataOptions],
) -> None:
    """Score the embeddings in an .npz file, which any model may have made, against the labels in DATA."""
    from lookalike.api.inspection import score_file

    print_metrics(score_file(file, data, on, options), json)


def audit(
    run: arg.Run,
    /,
    *,
    device: arg.Device = None,
    cache_dir: arg.CacheDir = None,
    plugins: arg.Plugins = None,
    json: arg.Json = False,
) -> None:
    """Rank the labels of a run's gallery by how likely they are to be wrong, and list its outliers."""
    arg.import_plugins(plugins)
    rows = lookalike.audit(run, device=device, cache_dir=cache_dir)
    if json:
        print_json(rows)
        return
    from lookalike.evaluation.audit import STRONG_DOUBT

    doubtful = [row for row in rows if row["suggested"] != row["label"]]
    strong = sum(row["score"] > STRONG_DOUBT for row in rows)
    print(f"The doubt score is above {STRONG_DOUBT:.0%} for {strong:,} of {counted(len(rows), 'labelled case')}.")
    if lines := [
        [Cell(row["path"]), Cell(row["label"]), Cell(row["suggested"]), Cell(percent(row["score"]))]
        for row in doubtful[:_MAX_DOUBTS_SHOWN]
    ]:
        print_table(TextTable("The most doubtful labels", ["Image", "Label", "Suggested", "Doubt, %"], lines))


@arg.with_flags
def predict(
    run: arg.Run,
    data: Annotated[Path, Parameter(help="An image, a video, a folder of them, or a table.")],
    /,
    *,
    out: Annotated[Path | None, Parameter(name=["--out", "-o"], help="A CSV file to write the predictions to.")] = None,
    level: arg.Level = DEFAULT_LEVEL,
    per_image: Annotated[
        bool,
        Parameter(
            negative="", help="Give a numbered row for each frame, slice or tile, instead of a row for each case."
        ),
    ] = False,
    plot: Annotated[
        Path | None,
        Parameter(
            help="A .png, .jpg, .pdf or .svg file in which to draw the predictions over the time of each video, or "
            "over the images of each case. This implies --per-image."
        ),
    ] = None,
    priors: Annotated[
        str | None,
        Parameter(
            help="Give the probabilities for another population: `equal` if all classes are equally common in it, or "
            "their shares, such as mel=0.02,bcc=0.05. By default the classes are as common as in the validation split."
        ),
    ] = None,
    overwrite: arg.Overwrite = False,
    device: arg.Device = None,
    cache_dir: arg.CacheDir = None,
    plugins: arg.Plugins = None,
    json: arg.Json = False,
    **options: Unpack[DataOptions],
) -> None:
    """Give each class or finding a probability, and list the classes that cannot be ruled out for each image.

    A model that learned a number gives each image a value with an interval.
    """
    arg.import_plugins(plugins)
    rows = lookalike.predict(
        run,
        data,
        out=out,
        level=level,
        per_image=per_image,
        plot=plot,
        priors=priors,
        overwrite=overwrite,
        device=device,
        cache_dir=cache_dir,
        **options,
    )
    if json:
        print_json(rows)
    elif not (out or plot):
        cells = {"Image": [row["path"] for row in rows]}
        if per_image:
            cells["Number"] = [str(row["number"] + 1) for row in rows]
        if any("seconds" in row for row in rows):
            cells["Seconds"] = ["" if row["seconds"] is None else f"{row['seconds']:.10g}" for row in rows]
        title = f"The classes that cannot be ruled out at {100 * level:g}%"
        if rows and "value" in rows[0]:
            title, cells["Value"] = f"Predicted values, with their {100 * level:g}% intervals", list(map(_value, rows))
        else:
            cells["Differential"] = list(map(_differential, rows))
        if any("positive" in row for row in rows):
            cells["At the operating point"] = list(map(_decision, rows))
        if any(row.get("frames") for row in rows):
            cells["Frames, slices or tiles"] = [_frames(row["frames"]) if row["frames"] else "" for row in rows]
        lines = [list(map(Cell, line)) for line in zip(*cells.values(), strict=True)]
        print_table(TextTable(title, list(cells), lines))


@arg.with_flags
def recalibrate(
    run: arg.Run,
    data: Annotated[Path, Parameter(help="A random sample of the images that the model will see, with their labels.")],
    /,
    *,
    out: Annotated[Path, Parameter(name=["--out", "-o"], help="The folder to write the new run to.")],
    device: arg.Device = None,
    plugins: arg.Plugins = None,
    json: arg.Json = False,
    **options: Unpack[RecalibrateOptions],
) -> None:
    """Fit a model's probabilities and thresholds to a small labelled sample from another source, without training."""
    from lookalike.report.operating_point import recalibration_table

    arg.import_plugins(plugins)
    result = lookalike.recalibrate(run, data, out, device=device, **options)
    if json:
        print_json(result)
    else:
        print_table(table := recalibration_table(result))
        print(*table.notes)


def _value(row: dict[str, Any]) -> str:
    """Format a row's predicted number for the terminal, as precisely as its interval warrants."""
    if row["unfamiliar"]:
        return _NO_PREDICTION
    if row["low"] is None:
        return amount(row["value"])
    value, low, high = (amount(row[name], row["high"] - row["low"]) for name in ("value", "low", "high"))
    return f"{value} ({low} to {high})"


def _decision(row: dict[str, Any]) -> str:
    """Format a row's decision at the operating point, with its score and any findings that reach their thresholds."""
    verdict = "positive" if row["positive"] else "negative"
    if row["unfamiliar"]:
        return f"counts as {verdict}"
    findings = some_of(row.get("positive_findings", ()), _MAX_CLASSES_SHOWN)
    return f"{verdict} ({100 * row['positive_score']:.3g}%)" + f"\npositive findings: {findings}" * bool(findings)


def _differential(row: dict[str, Any]) -> str:
    """Format a row's differential for the terminal, with the probability of each class and any expected grade."""
    if row["unfamiliar"]:
        return _NO_PREDICTION
    shown = some_of((f"{name} {row[f'p_{name}']:.1%}" for name in row["differential"]), _MAX_CLASSES_SHOWN)
    grade = "" if row.get("grade") is None else f"; expected grade {row['grade']:.1f}"
    shows_several = row.get("frames") and "|" in row["predicted"]
    headline = f"shows {row['predicted'].replace('|', ' and ')}\n" if shows_several else ""
    return headline + (shown or "every finding is ruled out") + grade


def _frames(frames: dict[str, Any]) -> str:
    """Describe for the terminal which frames of a case show each class, and which frames are unfamiliar."""
    from lookalike.prediction.answer import number_ranges, time_ranges

    sets = [*frames["shown_in"].items(), ("unfamiliar", frames["unfamiliar"])]
    places = {name: some_of(number_ranges(numbers, first=1), _MAX_RANGES_SHOWN) for name, numbers in sets}
    times = frames["shown_at"] | {"unfamiliar": frames["unfamiliar_at"]} if "shown_at" in frames else {}
    for name, spans in times.items():
        places[name] = "at " + some_of((f"{span} s" for span in time_ranges(spans)), _MAX_RANGES_SHOWN)
    lines = [f"{name} in {len(numbers):,} of {frames['count']:,}: {places[name]}" for name, numbers in sets if numbers]
    return "\n".join(lines) or f"none of the {frames['count']:,} stands out"
