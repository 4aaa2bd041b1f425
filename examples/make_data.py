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
    """Write two photographs of each of 150 spots, their masks, and a table with lookalike's default column names."""
    generate(out, cases=150)


def scans(out: Path) -> None:
    """Write a folder for each class. One image also has a resized copy in the wrong class, and one file is damaged."""
    with tempfile.TemporaryDirectory() as work:
        for number, row in enumerate(_rows(generate(Path(work) / "spots", cases=160, seed=1))[::2]):
            (out / row["label"]).mkdir(parents=True, exist_ok=True)
            shutil.copy(Path(work) / "spots" / row["path"], out / row["label"] / f"{number:03d}.png")
    Image.open(out / "striped/070.png").resize((128, 96)).save(out / "dotted/copy.jpg", quality=90)
    (out / "plain/damaged.png").write_bytes((out / "plain/000.png").read_bytes()[:200])


def study(out: Path) -> None:
    """Write images, a table that names them by id, and a second table that describes their patients."""
    rows, rng = _rows(generate(out, cases=100, seed=2)), np.random.default_rng(2)
    (out / "cases.csv").unlink()
    shutil.rmtree(out / "masks")
    patients = {row["group"]: row["group"].replace("case", "P") for row in rows}
    images = [[Path(row["path"]).stem, row["label"], patients[row["group"]]] for row in rows]
    people = [[patient, rng.integers(30, 80), rng.choice(["female", "male"])] for patient in patients.values()]
    _write(out / "images.csv", [["image_id", "dx", "patient"], *images])
    _write(out / "patients.csv", [["patient", "age", "sex"], *people])


def ct(out: Path) -> None:
    """Write three CT slices of each of 60 phantoms, in a folder for each class. Only the tags name the patient."""
    rng = np.random.default_rng(3)
    for patient in range(60):
        label = ("cyst", "solid", "calcified")[patient % 3]
        (out / label).mkdir(parents=True, exist_ok=True)
        for index in range(3):
            file = _ct_file(f"MRN-{4000 + patient}", _phantom(label, rng))
            file.save_as(out / label / f"IM{3 * patient + index:04d}.dcm", enforce_file_format=True)


def exams(out: Path) -> None:
    """Write a CT series of three slices for each of 60 phantoms, a table of the files and a table of the series."""
    rng, files, series = np.random.default_rng(4), [], []
    for patient in range(60):
        label, folder = ("cyst", "solid", "calcified")[patient % 3], f"dicom/E{patient:03d}"
        (out / folder).mkdir(parents=True)
        series.append([folder, label])
        series_uid = pydicom.uid.generate_uid(entropy_srcs=[folder])
        for index in range(3):
            file = _ct_file(f"MRN-{7000 + patient}", _phantom(label, rng))
            file.SeriesInstanceUID, file.PixelSpacing = series_uid, [2, 2]
            file.ImageOrientationPatient, file.ImagePositionPatient = [1, 0, 0, 0, 1, 0], [0, 0, 5 * index]
            file.save_as(out / folder / f"IM{index}.dcm", enforce_file_format=True)
            files.append([f"{folder}/IM{index}.dcm", label])
    _write(out / "files.csv", [["file", "diagnosis"], *files])
    _write(out / "series.csv", [["exam", "diagnosis"], *series])


def _ct_file(patient_id: str, hounsfield_units: np.ndarray) -> pydicom.Dataset:
    file = pydicom.Dataset()
    file.SOPClassUID, file.Modality = pydicom.uid.CTImageStorage, "CT"
    file.PatientID, file.RescaleSlope, file.RescaleIntercept = patient_id, 1, -1024
    file.set_pixel_data((hounsfield_units + 1024).clip(0).astype(np.uint16), "MONOCHROME2", 12)
    return file


def _phantom(label: str, rng: np.random.Generator) -> np.ndarray:
    """Return a 96×96 slice in Hounsfield units, which shows soft tissue in air, a bone and one lesion."""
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
    makers = {maker.__name__: maker for maker in (spots, scans, study, ct, exams)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=makers, help="the data set, and the folder to write it to")
    name = parser.parse_args().name
    if Path(name).exists():
        parser.error(f"{name} exists already. Remove it, or work in another folder.")
    makers[name](Path(name))
