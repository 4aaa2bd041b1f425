"""Measure how well `audit` finds labels that were changed on purpose.

In a copy of the run's gallery, 5% of the training labels are changed to a random other class, or exchanged between
the two classes of `--swap`. The script reports how well the audit's score separates the changed labels from the rest,
and how often the audit suggests the old label.

python benchmarks/label_noise.py RUN [--swap mel nv]
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

import lookalike
from lookalike.storage.spreadsheet import read_csv, write_csv

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", type=Path)
parser.add_argument("--swap", nargs=2, help="Exchange only these two classes, half of the changes in each direction.")
parser.add_argument("--share", type=float, default=0.05)
parser.add_argument("--seed", type=int, default=0)
arguments = parser.parse_args()

rows = [row for row in read_csv(arguments.run / "split.csv") if row["split"] == "train"]
truth, rng = np.array([row["label"] for row in rows]), np.random.default_rng(arguments.seed)
labels, count = truth.copy(), int(arguments.share * len(rows))
if arguments.swap:
    for old, new in (arguments.swap, arguments.swap[::-1]):
        labels[rng.choice(np.flatnonzero(truth == old), count // 2, replace=False)] = new
else:
    for row in rng.choice(len(rows), count, replace=False):
        labels[row] = rng.choice(np.setdiff1d(truth, truth[row]))

with tempfile.TemporaryDirectory() as folder:
    model, table = lookalike.load(shutil.copytree(arguments.run, Path(folder) / "run")), Path(folder) / "labels.csv"
    write_csv(table, [{"path": row["path"], "label": str(label)} for row, label in zip(rows, labels, strict=True)])
    model.index(table)
    started = time.monotonic()
    found = lookalike.audit(model)

true_label = {row["path"]: row["label"] for row in rows}
found = [row for row in found if row["path"] in true_label]
changed = np.array([row["label"] != true_label[row["path"]] for row in found])
mended = np.mean([row["suggested"] == true_label[row["path"]] for row, own in zip(found, changed, strict=True) if own])
print(f"{changed.sum()} of {len(found)} labels changed, and audited in {time.monotonic() - started:.0f} s.")
print(f"AUROC {roc_auc_score(changed, [row['score'] for row in found]):.1%}.")
print(f"{changed[:count].mean():.1%} of the first {count} are changed. {mended:.1%} get their old label suggested.")
