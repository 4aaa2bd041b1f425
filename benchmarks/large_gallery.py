"""Measure the time and the recall of finding ten neighbours among a million generated vectors.

The vectors have two subspaces, and in each they lie in clusters around random centres. The script searches with 100
new queries at several shares of appearance, and compares the results with an exact search in NumPy.

python benchmarks/large_gallery.py [--clusters 7]
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from lookalike.gallery.nearest import nearest_cases, probes_for, update_index
from lookalike.gallery.store import Gallery, GalleryCase
from lookalike.inference.description import Subspaces
from lookalike.inference.encoded import Encoded

DIM, QUERIES, BATCH = 128, 100, 100_000
LOOKS = 1000
SUBSPACES = Subspaces([DIM, DIM], [0.75, 0.25], has_appearance=True)


def generated(count, clusters, rng):
    """Each subspace lies round random centres of its own. Two of one cluster have a similarity of about 0.67 in it."""
    parts = []
    for weight, own in zip(SUBSPACES.weights, (clusters, LOOKS), strict=True):
        centres = rng.standard_normal((own, DIM), np.float32)
        vectors = centres[rng.integers(own, size=count)] + 0.7 * rng.standard_normal((count, DIM), np.float32)
        parts.append(weight**0.5 * vectors / np.linalg.norm(vectors, axis=1, keepdims=True))
    return np.hstack(parts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=1_000_000)
    parser.add_argument("--clusters", type=int, default=1000)
    arguments = parser.parse_args()
    queries, vectors = np.split(
        generated(QUERIES + arguments.cases, arguments.clusters, np.random.default_rng(0)), [QUERIES]
    )
    stored = Encoded(vectors, vectors[:, :1].copy())
    with tempfile.TemporaryDirectory() as folder:
        gallery, started = Gallery.open_or_create(Path(folder), "benchmark", stored), time.perf_counter()
        for start in range(0, len(vectors), BATCH):
            cases = [GalleryCase(str(number)) for number in range(start, min(start + BATCH, len(vectors)))]
            gallery.put(cases, stored[start : start + BATCH], [b""] * len(cases))
        update_index(gallery, SUBSPACES)
        print(f"{len(gallery):,} cases indexed in {time.perf_counter() - started:.0f} s: {gallery.notes['index']}")

        for share in (0, SUBSPACES.weights[-1], 0.5, 1):
            times, recalls, probes = [], [], probes_for(gallery, share)
            for query in queries * SUBSPACES.scales(SUBSPACES.shares(None, share)):
                started = time.perf_counter()
                found = [int(case.path) for case, _ in nearest_cases(gallery, query, 10, None, probes)]
                times.append(1000 * (time.perf_counter() - started))
                recalls.append(np.isin(np.argpartition(-(vectors @ query), 10)[:10], found).mean())
            print(
                f"{QUERIES} new queries at appearance {share}: median "
                f"{np.median(times):.1f} ms, 95th percentile {np.percentile(times, 95):.1f} ms, "
                f"recall {np.mean(recalls):.3f}"
            )


if __name__ == "__main__":
    main()
