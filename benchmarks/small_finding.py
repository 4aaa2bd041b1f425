"""Measure whether training finds a small finding in a long scan, and whether an explanation points at it.

The script generates scans of 200 slices. Each has a body with its own texture, and vessels that wander through it. Half
of the scans also have a nodule in three slices. Every scan has a few calcifications, which are as bright as a nodule
but smaller, and say nothing about its label. With `--contrast 70`, a nodule is no brighter than a vessel.

python benchmarks/small_finding.py FOLDER [--scans 120] [--contrast 140] [--even] [further options of `lookalike train`]

With `--even`, training draws eight evenly spaced axial slices and sees no sections, as release 0.2.0 did. Add
`--set views.sections=0` to a run without `--even` to compare the draws alone.
"""

import argparse
import csv
import json
from itertools import pairwise
from pathlib import Path

import nibabel
import numpy as np
from scipy.ndimage import gaussian_filter
from sklearn.metrics import roc_auc_score

import lookalike
from lookalike.cli import main
from lookalike.training import case_sampling

SIDE, SLICES, VESSELS, CALCIFICATIONS = 48, 200, 4, 3
SPLITS = ("train", "train", "train", "val", "test")


def scan(rng, nodule_contrast):
    """Return a scan's values (x, y, z), and the centre of the nodule that it has or would have."""
    x, y, z = np.ogrid[:SIDE, :SIDE, :SLICES]

    def smooth(shape, sigma):
        noise = gaussian_filter(rng.normal(size=shape), sigma)
        return noise / noise.std()

    def blob(centre, radius, slices):
        return np.exp(-((((x - centre[0]) ** 2 + (y - centre[1]) ** 2) / radius**2) ** 2)) * (
            np.abs(z - centre[2]) <= slices // 2
        )

    def place():
        return np.array([*rng.integers(14, SIDE - 14, 2), rng.integers(10, SLICES - 10)])

    body = np.hypot(x - SIDE / 2, y - SIDE / 2) < 20 + smooth(SLICES, 20)
    values = rng.uniform(60, 90) + 8 * smooth((SIDE, SIDE, SLICES), 2)
    tissue = np.zeros_like(values)
    for _ in range(VESSELS):
        path = [rng.uniform(12, SIDE - 12) + 4 * smooth(SLICES, 15) for _ in "xy"]
        tissue = np.maximum(tissue, blob([*path, z], rng.uniform(1, 2.5), 1))
    for _ in range(CALCIFICATIONS):
        values += 140 * blob(place(), 1.3, 1)
    values += np.maximum(70 * tissue, nodule_contrast * blob(centre := place(), rng.uniform(3, 4.5), 3))
    return (body * values + rng.normal(0, 4, values.shape)).clip(0, 255).astype(np.uint8), centre


def generate(folder, count, contrast):
    rng, rows = np.random.default_rng(0), []
    (folder / "scans").mkdir(parents=True)
    for number in range(count):
        values, centre = scan(rng, contrast * (has_nodule := number % 2))
        nibabel.Nifti1Image(values, np.diag([2.0, 2, 1, 1])).to_filename(folder / (path := f"scans/{number}.nii.gz"))
        label = "nodule" if has_nodule else "clear"
        rows.append({"path": path, "label": label, "split": SPLITS[number // 2 % 5], "centre": centre.tolist()})
    with (folder / "scans.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--scans", type=int, default=120)
parser.add_argument("--contrast", type=int, default=140)
parser.add_argument("--even", action="store_true")
parser.add_argument("--on", default="test")
arguments, options = parser.parse_known_args()

folder, table = arguments.folder, arguments.folder / "scans.csv"
if not table.exists():
    generate(folder, arguments.scans, arguments.contrast)
if arguments.even:
    case_sampling._GATE_SHARE = case_sampling._CHANGE_SHARE = 0
    options += ["--set", "views.sections=0"]
run = folder / ("run-even" if arguments.even else "run")
main(["train", str(table), "--label", "label", "-o", str(run), "--overwrite", *options])
model = lookalike.load(run)
with table.open(newline="") as file:
    rows = [row for row in csv.DictReader(file) if row["split"] == arguments.on]
labels = np.array([row["label"] == "nodule" for row in rows])
paths = [folder / row["path"] for row in rows]
answer = model.predict(paths)
print(
    f"AUROC on {len(rows)} scans: {roc_auc_score(labels, answer.probabilities[:, answer.classes.index('nodule')]):.1%}"
)

positive = [
    (path, json.loads(row["centre"])) for path, row in zip(paths, rows, strict=True) if row["label"] == "nodule"
]
in_slice, distances, standing_out = [], [], []
for (path, centre), (other, _) in pairwise([*positive, positive[0]]):
    peak = model.explain(path, other).peak_a
    in_slice.append(abs(peak["voxel"][2] - centre[2]) <= 1)
    distances.append(np.hypot(*np.subtract(peak["voxel"][:2], centre[:2])))
    standing_out.append(peak["stands_out"])
print(f"The peak of an explanation lies in the nodule's slices in {sum(in_slice)} of {len(positive)} scans.")
print(f"Within the slice it lies a median of {np.median(distances):.1f} voxels from the nodule's centre.")
print(f"A region is said to stand out in {sum(standing_out)} of them.")
