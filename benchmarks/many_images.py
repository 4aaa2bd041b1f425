"""Measure how the time and memory of `inspect`, `train` and `index` grow with the number of images.

The images are generated, at 48 pixels, and the backbone is tiny. Every hundredth image is a smaller, flipped copy of
another, which `inspect` should find. `inspect` and `train` each begin with a cold cache.

python benchmarks/many_images.py 100000 1000000
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES, IN_A_FOLDER, COPY_ONE_IN, SIDE = 10, 1000, 100, 48
TRAINING = ["--backbone", "test_resnet", "--no-pretrained", "--image-size", 32, "--steps", 200]


def generate(data, number):
    """Blots with their class's tint. Every hundredth is a smaller, flipped copy of the one before."""
    (home := data / f"class{number % CLASSES}" / str(number)).mkdir(parents=True)
    rng, tint = np.random.default_rng(number), np.random.default_rng(number % CLASSES).integers(0, 56, 3, np.uint8)
    for place in range(IN_A_FOLDER):
        if place % COPY_ONE_IN != 1:
            image = Image.fromarray(rng.integers(0, 200, (16, 16, 3), np.uint8) + tint).resize((SIDE, SIDE))
        else:
            image = image.resize((SIDE - 8, SIDE - 8)).transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        image.save(home / f"{place}.jpg")


def timed(count, *arguments):
    command, started = [sys.executable, "-m", "lookalike", *map(str, arguments)], time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.PIPE)
    output, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"This failed: {' '.join(command)}")
    print(
        f"{arguments[0]}, {count:,} images: {time.perf_counter() - started:.0f} s, "
        f"{usage.ru_utime + usage.ru_stime:.0f} s of CPU, {usage.ru_maxrss / 1e6:.2f} GB",
        flush=True,
    )
    return output


def measure(count, folder):
    """`inspect` and `train` each begin with a cold cache."""
    data, run = folder / "data", folder / "run"
    with ProcessPoolExecutor() as pool:
        list(pool.map(partial(generate, data), range(count // IN_A_FOLDER)))
    found = json.loads(timed(count, "inspect", data, "--json", "--cache-dir", folder / "inspected"))["duplicates"]
    print(f"{len(found):,} sets of duplicates for {count // COPY_ONE_IN:,} planted copies")
    timed(count, "train", data, "-o", run, "--cache-dir", folder / "trained", *TRAINING)
    last = json.loads((run / "lookalike-run.json").read_text(encoding="utf-8"))["history"][-1]
    print(f"The last round took {last['other_seconds']:.1f} s besides its steps")
    timed(count, "index", run, data)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="+", help=f"multiples of {CLASSES * IN_A_FOLDER:,}")
    for count in parser.parse_args().counts:
        with tempfile.TemporaryDirectory() as folder:
            measure(count, Path(folder))
