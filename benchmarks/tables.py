"""Measure the time and memory of reading awkward tables.

The generated cases include a million rows whose images are all missing, a table with a few missing images, and a
small workbook whose last row and column are formatted but empty.

python benchmarks/tables.py [--rows 1000000] [--images 50000] [CASE ...]
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from openpyxl import Workbook
from openpyxl.styles import Font

READ = """
import sys, time
from lookalike.data.reading import read_dataset
from lookalike.data.settings import DataSettings
from lookalike.errors import LookalikeError
started = time.process_time()
try:
    dataset = read_dataset(DataSettings(source=sys.argv[1], **dict(one.split("=") for one in sys.argv[2:])))
    dataset.check_skipped()
    outcome = f"{len(dataset):,} images"
except LookalikeError as error:
    outcome = str(error)[:70]
peak = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1e6
print(f"{time.process_time() - started:.1f} s of CPU, {peak:.2f} GB: {outcome}")
"""


def table(path, header, rows):
    path.write_text("\n".join([header, *rows]), encoding="utf-8")
    return path


def workbook(path, rows):
    book = Workbook()
    for row in ["path,label", *rows]:
        book.active.append(row.split(","))
    book.active["H1048576"].font = book.active["XFD1"].font = Font(bold=True)
    book.save(path)
    return path


def cases(folder, rows, images):
    """Each makes its files, and gives the table and any settings."""
    (empty := folder / "empty").mkdir()
    for number in range(images):
        (home := folder / f"scans/p{number // 10}").mkdir(parents=True, exist_ok=True)
        (home / f"{number % 10}.png").touch()

    def lines(count, first=0, prefix="scans"):
        return (f"{prefix}/p{n // 10}/{n % 10}.png,{n % 7}" for n in range(first, first + count))

    def labelled(lines):
        return table(folder / "t.csv", "path,label", lines)

    def missing():
        return lines(rows, images)

    return {
        "missing": lambda: [labelled(missing()), f"images={empty}"],
        "missing-among-others": lambda: [labelled(missing())],
        "missing-ids": lambda: [labelled(f"ISIC_{n},{n % 7}" for n in range(rows))],
        "missing-groups-joined": lambda: [
            labelled(missing()),
            f"join={table(folder / 'j.csv', 'path,group', missing())}",
        ],
        "missing-labels-joined": lambda: [
            table(folder / "t.csv", "path,age", missing()),
            f"join={table(folder / 'j.csv', 'path,label', missing())}",
        ],
        "few-missing-half": lambda: [labelled(lines(images // 2, images // 2 + images // 40, "D:/scans"))],
        "few-missing": lambda: [labelled(lines(images, images // 20, "D:/scans"))],
        "csv": lambda: [labelled(lines(12))],
        "workbook": lambda: [workbook(folder / "t.xlsx", lines(12))],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--images", type=int, default=50_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name, make in cases(Path(folder), arguments.rows, arguments.images).items():
            if name in arguments.names or not arguments.names:
                done = subprocess.run([sys.executable, "-c", READ, *make()], capture_output=True, text=True, check=True)
                print(f"{name}: {done.stdout}", end="", flush=True)


if __name__ == "__main__":
    main()
