"""Measure the time and memory that the cache costs.

Times are CPU time, which a busy machine hardly changes. `inspect` measures inspecting a data set, `batches` measures
reading batches of its images, and `records` measures writing, adding and erasing small records.

python benchmarks/cache.py inspect DATA
python benchmarks/cache.py batches DATA
python benchmarks/cache.py records 1000000
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time

import numpy as np

from lookalike.storage.cache import Cache

BATCH, BATCHES, IMAGES = 32, 100, 2048


def inspect(data, folder):
    for state in ("cold", "warm", "warm", "warm"):
        command = [sys.executable, "-m", "lookalike", "inspect", data, "--cache-dir", folder]
        usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).pid, 0)
        assert usage[1] == 0, "inspect failed"
        print(f"{state}: {usage[2].ru_utime + usage[2].ru_stime:.2f} s, {usage[2].ru_maxrss / 1e6:.2f} GB")


def batches(data, folder):
    """A patch layer stands in for the backbone, with features as large as the default's at 112 × 154 pixels."""
    from pathlib import Path

    import torch

    from lookalike.cache.images import ImageCache
    from lookalike.data.views import Views, ViewSettings
    from lookalike.io.files import find_images
    from lookalike.networks.devices import choose_runtime
    from lookalike.networks.feature_cache import FeatureCache, plain_views

    class Patches(torch.nn.Conv2d):
        is_empty = False

        def fingerprint(self):
            return "patches"

        def forward(self, pixels):
            return super().forward(pixels.permute(0, 3, 1, 2).float())

    cache, views, rng = Cache(folder), Views(ViewSettings(image_size="112x154")), np.random.default_rng(0)
    images = ImageCache(find_images(Path(data))[:IMAGES], views, cache)
    features = FeatureCache(images, Patches(3, 384, 14, 14), choose_runtime("cpu", "float32"), cache)
    features.store(plain_views(np.arange(len(images.digests))), "Features")
    readers = {
        "images": lambda rows: [images[row] for row in rows],
        "features": lambda rows: features.training(rows, rng),
    }
    for name, read in readers.items():
        times = []
        for rows in rng.integers(len(images.digests), size=(5 * BATCHES, BATCH)):
            started = time.process_time()
            read(rows)
            times.append(time.process_time() - started)
        print(f"{name}: {1000 * np.median(times):.2f} ms for a batch of {BATCH}")


def records(count, folder):
    from lookalike.storage.cache import key_of
    from lookalike.storage.records import Records

    for state, first in (("cold", 1), ("one more", 0)):
        started = time.process_time()
        found = Records(Cache(folder), "embeddings", "", map(key_of, range(first, int(count))))
        found.fill(found.gaps(1024), lambda rows: ((bytes(128), str(row)) for row in rows))
        print(f"{state}: {time.process_time() - started:.1f} s")
    del found
    started = time.process_time()
    Cache(folder).forget(["7"], [])
    print(f"forgetting one: {time.process_time() - started:.1f} s")
    print(f"at most {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    measures = {measure.__name__: measure for measure in (inspect, batches, records)}
    parser.add_argument("what", choices=measures)
    parser.add_argument("input")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measures[arguments.what](arguments.input, folder)


if __name__ == "__main__":
    main()
