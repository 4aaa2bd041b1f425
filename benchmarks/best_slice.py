"""Measure whether a match between two cases rests on the image that shows the finding.

For each pair of cases from different groups that both show the finding, the script checks whether the image that
contributes most to their similarity shows it. TABLE has a `path` for each image, and `--shows` names the column and
value that mark the finding. The run must never have seen that column.

The script also ranks the first 20 results again by their best-matching images, which is called late interaction. On
the brain stacks that did not change R@1 on validation, so lookalike does not do it.

python benchmarks/best_slice.py RUN TABLE --shows slice_label=tumour [--on val]
"""

import argparse
import csv
from pathlib import Path

import numpy as np

from lookalike.api.opening import open_encoder
from lookalike.cache.run_data import open_run_data
from lookalike.io.files import absolute
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder

CANDIDATES = 20

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", type=Path)
parser.add_argument("table", type=Path)
parser.add_argument("--shows", required=True)
parser.add_argument("--on", default="test")
arguments = parser.parse_args()

column, value = arguments.shows.split("=")
with arguments.table.open(newline="") as file:
    shows = {str(absolute(arguments.table.parent / row["path"])): row[column] == value for row in csv.DictReader(file)}
encoder, cache = open_encoder(arguments.run, None), Cache()
dataset, images = open_run_data(RunFolder(arguments.run), encoder.views, cache, arguments.on)
rows = dataset.rows(arguments.on)
encoded, groups, labels = encoder.encode_rows(images, rows, cache), dataset.groups()[rows], dataset.labels()[rows]
marks = [
    np.array([shows[parts.described(dataset.cases[row].path, number)["path"]] for number in range(len(parts.images))])
    for row, parts in zip(rows, encoded.parts, strict=True)
]
positive = [place for place, own in enumerate(marks) if own.any()]
pairs = [(a, b) for a in positive for b in positive if groups[a] != groups[b]]
hits = [marks[a][(encoded.parts[a].vectors @ encoded.vectors[b]).argmax()] for a, b in pairs]
chance = np.mean([marks[a].mean() for a, _ in pairs])
print(f"In {np.mean(hits):.1%} of {len(pairs):,} pairs the largest share shows it, against {chance:.1%} by chance.")

subspaces = encoder.subspaces


def unit(vectors):
    """Each image as it would be embedded alone."""
    own = np.split(vectors[vectors.any(axis=1)], np.cumsum(subspaces.sizes)[:-1], axis=1)
    scaled = zip(own, subspaces.weights, strict=True)
    return np.hstack([weight**0.5 * one / np.linalg.norm(one, axis=1, keepdims=True) for one, weight in scaled])


alone = [unit(parts.vectors) for parts in encoded.parts]
similarities = np.where(groups[:, None] == groups, -np.inf, encoded.vectors @ encoded.vectors.T)
rankings = {"the gated sum": (found := np.argsort(-similarities)[:, :CANDIDATES])}
for name, pool in (("the mean of each image's best match", np.mean), ("the best pair of images", np.max)):
    scores = [[pool((alone[a] @ alone[b].T).max(axis=1)) for b in own] for a, own in enumerate(found)]
    rankings[f"ranked again by {name}"] = np.take_along_axis(found, np.argsort(-np.array(scores)), axis=1)
for name, ranked in rankings.items():
    right = labels[ranked] == labels[:, None]
    print(f"{name}: R@1 {right[:, 0].mean():.1%}, and {right[:, :5].mean():.1%} of the first five.")
