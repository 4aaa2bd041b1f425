"""Measure how fast large photographs are cached, against decoding them whole and resizing them.

The photographs are 48 JPEG files of 12 megapixels, made as mosaics of the images in the given folder.

python benchmarks/photographs.py FOLDER_OF_IMAGES
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from lookalike.cache.images import ImageCache
from lookalike.data.views import Views, ViewSettings
from lookalike.io.files import find_images
from lookalike.io.pictures import in_parallel
from lookalike.storage.cache import Cache

PHOTOGRAPHS = 48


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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    with tempfile.TemporaryDirectory() as folder:
        photographs(parser.parse_args().images, Path(folder))
