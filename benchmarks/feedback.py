"""Measure how much one round of marking results improves a search.

For each test image, the true labels mark the first ten results as right or wrong, and the search is repeated with
those marks. The score is the precision of the first ten results that were not shown before. It is given with no
marks, with both kinds of mark, and with each kind alone.

python benchmarks/feedback.py RUN [--on val]
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

from lookalike.cache.run_data import open_run_data
from lookalike.evaluation.run_predictor import RunPredictor
from lookalike.gallery.refinement import Refinement
from lookalike.gallery.search import Searcher, SearchOptions
from lookalike.io.pictures import Picture
from lookalike.networks.saving import open_encoder
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder

SHOWN = 10

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", type=RunFolder)
parser.add_argument("--on", default="test")
arguments = parser.parse_args()
run, cache, encoder = arguments.run, Cache(None), open_encoder(arguments.run.path, "cpu")
searcher = Searcher(run, encoder, RunPredictor(run, encoder))
dataset, images = open_run_data(run, encoder.views, cache, arguments.on)
rows = dataset.rows(arguments.on)
queries, truths = encoder.encode_rows(images, rows, cache), dataset.labels()[rows]
unused = Picture(Path(), "", (1, 1), Image.new("RGB", (1, 1)))


def found(place, **marks):
    options = SearchOptions(k=2 * SHOWN, refinement=Refinement(**marks))
    return [case for case, _ in searcher.search(unused, options, encoded=queries[place : place + 1]).neighbours]


precisions = []
for place, truth in enumerate(truths):
    plain = found(place)
    seen = {case.id: case.label == truth for case in plain[:SHOWN]}
    more, less = ([one for one, is_right in seen.items() if is_right == wanted] for wanted in (True, False))
    rounds = plain, found(place, more_like=more, less_like=less), found(place, more_like=more)
    unseen = ([case for case in own if case.id not in seen][:SHOWN] for own in (*rounds, found(place, less_like=less)))
    precisions.append([np.mean([case.label == truth for case in own]) for own in unseen])

table, groups, rng = 100 * np.array(precisions), dataset.groups()[rows], np.random.default_rng(0)
print("queries | count | none | both | only more | only less | gain of both, and its 95% interval over groups")
for name, own in [("all", truths == truths), *((one, truths == one) for one in np.unique(truths))]:
    members = np.unique(groups[own], return_inverse=True)[1]
    sums, sizes = np.bincount(members, table[own, 1] - table[own, 0]), np.bincount(members)
    draws = rng.integers(len(sums), size=(2000, len(sums)))
    low, high = np.percentile(sums[draws].sum(axis=1) / sizes[draws].sum(axis=1), [2.5, 97.5])
    gain = f"{sums.sum() / sizes.sum():+.1f} ({low:.1f} to {high:.1f})"
    print(name, own.sum(), *table[own].mean(axis=0).round(1), gain, sep=" | ")
print("mean of the classes", *np.mean([table[truths == one].mean(axis=0) for one in np.unique(truths)], 0).round(1))
