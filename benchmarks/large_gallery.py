"""Ten neighbours among a million generated vectors: time, and recall against plain NumPy.

python benchmarks/large_gallery.py
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from lookalike.gallery.case import Case
from lookalike.gallery.nearest import nearest_cases, update_index
from lookalike.gallery.store import Gallery
from lookalike.models.encoder import Encoded

DIM, QUERIES, BATCH = 128, 100, 100_000


def generated(count, clusters, rng):
    """Unit vectors round random centres. Two of one cluster have a similarity of about 0.67."""
    centres = rng.standard_normal((clusters, DIM), np.float32)
    vectors = centres[rng.integers(clusters, size=count)] + 0.7 * rng.standard_normal((count, DIM), np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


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
            cases = [Case(str(number)) for number in range(start, min(start + BATCH, len(vectors)))]
            gallery.put(cases, stored[start : start + BATCH], [b""] * len(cases))
        update_index(gallery)
        print(f"{len(gallery):,} cases indexed in {time.perf_counter() - started:.0f} s: {gallery.notes['index']}")

        times, found = [], []
        for query in queries:
            started = time.perf_counter()
            found.append([int(case.path) for case, _ in nearest_cases(gallery, query, 10, None, exact=False)])
            times.append(1000 * (time.perf_counter() - started))
    truths = [np.argpartition(-(vectors @ query), 10)[:10] for query in queries]
    recall = np.mean([np.isin(truth, own).mean() for truth, own in zip(truths, found, strict=True)])
    print(
        f"{QUERIES} new queries: median {np.median(times):.1f} ms, "
        f"95th percentile {np.percentile(times, 95):.1f} ms, recall {recall:.3f}"
    )


if __name__ == "__main__":
    main()
