"""Write the generated images that the manual's worked pages use into the working folder."""

import argparse
import csv
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pydicom
from PIL import Image
from scipy.ndimage import gaussian_filter

from lookalike.data.synthetic import generate


def spots(out: Path) -> None:
    """Two photographs of each of 150 spots, with their masks and a table in lookalike's own column names."""
    generate(out, cases=150)


def scans(out: Path) -> None:
    """A folder per class, with a resized copy under the wrong class and a damaged file."""
    with tempfile.TemporaryDirectory() as work:
        for number, row in enumerate(_rows(generate(Path(work) / "spots", cases=160, seed=1))[::2]):
            (out / row["label"]).mkdir(parents=True, exist_ok=True)
            shutil.copy(Path(work) / "spots" / row["path"], out / row["label"] / f"{number:03d}.png")
    Image.open(out / "striped/070.png").resize((128, 96)).save(out / "dotted/copy.jpg", quality=90)
    (out / "plain/damaged.png").write_bytes((out / "plain/000.png").read_bytes()[:200])


def study(out: Path) -> None:
    """A table of images that names them by id, and a second table of their patients."""
    rows, rng = _rows(generate(out, cases=100, seed=2)), np.random.default_rng(2)
    (out / "cases.csv").unlink()
    shutil.rmtree(out / "masks")
    patients = {row["group"]: row["group"].replace("case", "P") for row in rows}
    images = [[Path(row["path"]).stem, row["label"], patients[row["group"]]] for row in rows]
    people = [[patient, rng.integers(30, 80), rng.choice(["female", "male"])] for patient in patients.values()]
    _write(out / "images.csv", [["image_id", "dx", "patient"], *images])
    _write(out / "patients.csv", [["patient", "age", "sex"], *people])


def ct(out: Path) -> None:
    """Three CT slices of each of 60 phantoms, in a folder per class. The patient's id is only in the files' tags."""
    rng = np.random.default_rng(3)
    for patient in range(60):
        label = ("cyst", "solid", "calcified")[patient % 3]
        (out / label).mkdir(parents=True, exist_ok=True)
        for index in range(3):
            file = pydicom.Dataset()
            file.SOPClassUID, file.Modality = pydicom.uid.CTImageStorage, "CT"
            file.PatientID, file.RescaleSlope, file.RescaleIntercept = f"MRN-{4000 + patient}", 1, -1024
            file.set_pixel_data((_phantom(label, rng) + 1024).clip(0).astype(np.uint16), "MONOCHROME2", 12)
            file.save_as(out / label / f"IM{3 * patient + index:04d}.dcm", enforce_file_format=True)


def _phantom(label: str, rng: np.random.Generator) -> np.ndarray:
    """Hounsfield units (96, 96): soft tissue in air, with a bone and one lesion."""
    y, x = np.mgrid[-48:48, -48:48]
    body = np.hypot(x / rng.uniform(40, 47), y / rng.uniform(34, 44)) < 1
    units = np.where(body, 60 + 120 * gaussian_filter(rng.normal(size=x.shape), 2), -1000)
    units[np.hypot(x - rng.uniform(-4, 4), y - 26) < 5] = 900
    distance = np.hypot(x - rng.uniform(-18, 18), y - rng.uniform(-16, 4)) / rng.uniform(8, 14)
    units[distance < 1] = 0 if label == "cyst" else 120
    if label == "calcified":
        units[(distance < 1) & (distance > 0.8)] = 220
    return gaussian_filter(units, 0.6) + rng.normal(0, 8, x.shape)


def _rows(table: Path) -> list[dict[str, str]]:
    with table.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def _write(table: Path, rows: list[list]) -> None:
    with table.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)


if __name__ == "__main__":
    makers = {maker.__name__: maker for maker in (spots, scans, study, ct)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=makers, help="the data set, and the folder to write it to")
    name = parser.parse_args().name
    if Path(name).exists():
        parser.error(f"{name} exists already. Remove it, or work in another folder.")
    makers[name](Path(name))
