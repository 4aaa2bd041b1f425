"""How fast large photographs are cached, and how `inspect` grows with the number of images.

python benchmarks/reading.py photographs FOLDER_OF_IMAGES
python benchmarks/reading.py inspect 10000 100000
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from lookalike.data.cache.images import ImageCache
from lookalike.data.images.files import find_images
from lookalike.data.images.pictures import in_parallel
from lookalike.data.views import Views, ViewSettings
from lookalike.storage.cache import Cache

PHOTOGRAPHS, COPY_ONE_IN = 48, 100


def photographs(source, folder):
    """Mosaics of real images at 4000 × 3000, so that the files hold as much detail as a camera's."""
    tiles = [Image.open(path).convert("RGB").resize((200, 150)) for path in find_images(source)[:400]]
    rng, paths = np.random.default_rng(0), [folder / f"{number}.jpg" for number in range(PHOTOGRAPHS)]
    for path in paths:
        mosaic = Image.new("RGB", (4000, 3000))
        for place, tile in enumerate(rng.integers(len(tiles), size=400)):
            mosaic.paste(tiles[tile], (place % 20 * 200, place // 20 * 150))
        mosaic.save(path, quality=90)
    print(f"{PHOTOGRAPHS} photographs of {np.mean([path.stat().st_size for path in paths]) / 1e6:.1f} MB")
    for size in (144, 224):
        views, started = Views(ViewSettings(image_size=size)), time.perf_counter()
        list(in_parallel(lambda path, views=views: views.reduce(Image.open(path).convert("RGB")), paths))
        whole, started = time.perf_counter() - started, time.perf_counter()
        ImageCache(paths, views, Cache(folder / "cache"))
        ours = time.perf_counter() - started
        print(f"For {size} pixels: cached in {ours:.2f} s; decoded whole in {whole:.2f} s: {whole / ours:.1f} times")


def inspect(count, folder):
    rng = np.random.default_rng(0)
    for number in range(count):
        (home := folder / "data" / str(number // 1000)).mkdir(parents=True, exist_ok=True)
        if number % COPY_ONE_IN != 1:
            image = Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8)).resize((64, 64))
        else:
            image = image.resize((48, 48)).transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        image.save(home / f"{number}.jpg")
    command = [sys.executable, "-m", "lookalike", "inspect", folder / "data", "--json", "--cache-dir", folder / "cache"]
    started, process = time.perf_counter(), subprocess.Popen(command, stdout=subprocess.PIPE)
    found = len(json.load(process.stdout)["duplicates"])
    peak = os.wait4(process.pid, 0)[2].ru_maxrss / 1e6
    seconds = time.perf_counter() - started
    print(f"{count:,} images: {seconds:.0f} s, {peak:.2f} GB, {found} sets for {count // COPY_ONE_IN} planted copies")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["photographs", "inspect"])
    parser.add_argument("inputs", nargs="+")
    arguments = parser.parse_args()
    measure, parse = (inspect, int) if arguments.what == "inspect" else (photographs, Path)
    for given in arguments.inputs:
        with tempfile.TemporaryDirectory() as folder:
            measure(parse(given), Path(folder))


if __name__ == "__main__":
    main()
