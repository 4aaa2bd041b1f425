"""Measure the recall of the gallery's index on a run's real embeddings.

The script builds an index in a copy of the gallery, however small that is, and compares 300 searches with exact ones
in NumPy. Where lookalike would not use the index, the script searches a quarter of its partitions. RUN must have
groups.

python benchmarks/index_recall.py RUN
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np
from lancedb.expr import col

from lookalike.cache.run_data import open_run_data
from lookalike.gallery import nearest
from lookalike.gallery.store import Gallery
from lookalike.networks.saving import open_encoder
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder

QUERIES = 300


def measure(run, gallery, encoder):
    nearest.FEWEST_CASES_FOR_AN_INDEX, subspaces, rng = 0, encoder.subspaces, np.random.default_rng(0)
    nearest.update_index(gallery, subspaces)
    print(f"{len(gallery):,} cases: {gallery.notes['index']}")
    # Where search would stay exact, this shows what the most probes that pay would give.
    probes = nearest.probes_for(gallery, subspaces.weights[-1]) or gallery.notes["index"]["partitions"] // 4
    cases = gallery.cases()
    vectors = gallery.contents([case.id for case in cases])[0].vectors
    ids, labels, groups = (np.array([getattr(case, name) for case in cases]) for name in ("id", "label", "group"))
    dataset, images = open_run_data(run, encoder.views, cache := Cache(None), "test")
    new = encoder.encode_rows(images, rng.permutation(dataset.rows("test"))[:QUERIES], cache).vectors

    def recall(query, count, allowed, where=None):
        found = [case.id for case, _ in nearest.nearest_cases(gallery, query, count, where, probes)]
        return np.isin(ids[allowed][np.argsort(-(vectors @ query)[allowed])[:count]], found).mean()

    def report(title, recalls):
        print(f"{title}: recall {np.mean(recalls):.3f}, and {np.min(recalls):.2f} for the worst query")

    for count in (10, 100):
        report(f"{count} neighbours of new images", [recall(query, count, slice(None)) for query in new])
    stored = rng.permutation(np.flatnonzero(groups != ""))[:QUERIES]
    report(
        "10 neighbours of stored cases, without their group",
        [recall(vectors[row], 10, groups != groups[row], col("group") != str(groups[row])) for row in stored],
    )
    wanted = rng.choice(np.unique(labels), len(new)).tolist()
    report(
        "10 neighbours in a random class, if filters used the index",
        [recall(query, 10, labels == label, col("label") == label) for query, label in zip(new, wanted, strict=True)],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=RunFolder, help="with groups")
    run = parser.parse_args().run
    with tempfile.TemporaryDirectory() as folder:
        encoder = open_encoder(run.path, "cpu")
        measure(run, Gallery(shutil.copytree(run.gallery, Path(folder) / "gallery"), encoder.identity), encoder)
