"""The time and memory of the commands that read a data set, on few and on many images."""

import csv
import shutil

from measuring import command, report_usage, run_to_use


def _table_of_test_images(options, work, count):
    with (options.data / "ham10000/metadata.csv").open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["split"] == "test"][:count]
    with (table := work / f"images-{count}.csv").open("w", encoding="utf-8", newline="") as file:
        images = options.data.resolve() / "ham10000/images"
        cells = ([images / f"{row['image_id']}.jpg", row["dx"], row["lesion_id"]] for row in rows)
        csv.writer(file).writerows([["path", "dx", "lesion_id"], *cells])
    return table, len(rows)


def measure(options, work):
    run = run_to_use(options, work)
    for asked in options.images:
        (table, count), copy = _table_of_test_images(options, work, asked), work / f"run-{asked}"
        shutil.copytree(run, copy, ignore=shutil.ignore_patterns("gallery"))
        data, vectors = (table, "--label", "dx"), work / f"vectors-{asked}.npz"
        for name, *arguments in (
            ("inspect", *data, "-o", work / f"inspection-{asked}.html"),
            ("embed", copy, table, "-o", vectors),
            ("score", vectors, *data),
            ("predict", copy, table),
            ("cluster", copy, table, "-o", work / f"clusters-{asked}"),
            ("evaluate", copy, *data),
            ("recalibrate", copy, *data, "-o", work / f"recalibrated-{asked}"),
            ("index", copy, *data, "--include-held-out"),
            ("audit", copy),
        ):
            report_usage(f"{name}, {count:,} images", [command(name, *arguments)])
