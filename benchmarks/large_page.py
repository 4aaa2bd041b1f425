"""How soon the page opens on a large gallery, and how smooth its map is, in Chromium.

python benchmarks/large_page.py RUN

The gallery is a copy of the run's, filled up with its own cases under new names and with noise on their vectors.
"""

import argparse
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright
from serving import client_at, served

from lookalike.api.opening import open_encoder
from lookalike.gallery.nearest import update_index
from lookalike.gallery.store import Gallery
from lookalike.inference.encoded import Encoded
from lookalike.storage.run_folder import RunFolder

NOISE, OPENINGS = 0.3, 5
PICTURES_IN_VIEW = """selector => {
    const images = [...document.querySelectorAll(selector)];
    const inView = images.filter(one => one.checkVisibility() && one.getBoundingClientRect().top < innerHeight);
    return inView.length && inView.every(one => one.naturalWidth);
}"""
# In each frame the wheel turns a little, over a point that wanders.
FRAMES = """async () => {
    const canvas = document.getElementById("map"), frame = canvas.getBoundingClientRect(), times = [];
    for (let step = 0; step <= 240; step++) {
        const clientX = frame.x + frame.width * (0.5 + Math.sin(step / 20) / 4), clientY = frame.y + frame.height / 2;
        canvas.dispatchEvent(new WheelEvent("wheel", { deltaY: step % 120 < 60 ? -15 : 15, clientX, clientY }));
        times.push(await new Promise(requestAnimationFrame));
    }
    return times.slice(1).map((time, step) => time - times[step]);
}"""


def fill(run, count):
    encoder, rng = open_encoder(run.path, "cpu"), np.random.default_rng(0)
    gallery, subspaces = Gallery(run.gallery, encoder.identity), encoder.subspaces
    cases = gallery.cases()
    encoded, previews = gallery.contents([case.id for case in cases])
    while (missing := min(len(cases), count - len(gallery))) > 0:
        parts = np.split(encoded.vectors[:missing], np.cumsum(subspaces.sizes)[:-1], axis=1)
        parts = [part + NOISE * part.std() * rng.standard_normal(part.shape, np.float32) for part in parts]
        parts = [
            part * w**0.5 / np.linalg.norm(part, axis=1)[:, None]
            for part, w in zip(parts, subspaces.weights, strict=True)
        ]
        mark = len(gallery)
        copies = [replace(one, path=f"{one.path}-{mark}", digest=f"{one.digest}-{mark}") for one in cases[:missing]]
        gallery.put(copies, Encoded(np.hstack(parts), encoded.appearances[:missing]), previews[:missing], are_new=True)
    update_index(gallery, subspaces)


def seconds_until(browser, address, condition, argument=None):
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    started = time.perf_counter()
    page.goto(address)
    page.wait_for_function(condition, arg=argument, timeout=120_000)
    return time.perf_counter() - started, page


def opening(browser, *asked):
    times = []
    for _ in range(OPENINGS):
        seconds, page = seconds_until(browser, *asked)
        times.append(seconds)
        page.close()
    return f"median {np.median(times):.2f} s, at most {max(times):.2f} s"


def measure(browser, address):
    started, grid = time.perf_counter(), (address, PICTURES_IN_VIEW, "#shelves img")
    seconds, page = seconds_until(browser, *grid)
    page.close()
    print(f"The grid, with all pictures in view, right after the start: {seconds:.2f} s")
    ids = client_at(address).get("api/layout").json()["ids"]
    print(f"The map of {len(ids):,} cases is laid out {time.perf_counter() - started:.1f} s after the start")
    print("The grid:", opening(browser, *grid))
    print("A search:", opening(browser, f"{address}#view=search&case={ids[0]}", PICTURES_IN_VIEW, "#found img"))
    on_map = f"{address}#view=map", "() => document.getElementById('map').ariaBusy === 'false'"
    print("The map:", opening(browser, *on_map))
    page = seconds_until(browser, *on_map)[1]
    page.wait_for_timeout(2000)
    frames = page.evaluate(FRAMES)
    print(
        f"A frame while zooming: median {np.median(frames):.0f} ms, 95th percentile {np.percentile(frames, 95):.0f} ms"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--cases", type=int, default=100_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        fill(run := RunFolder(shutil.copytree(arguments.run, Path(folder) / "run")), arguments.cases)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        with served(run.path) as (address, _):
            measure(browser, address)


if __name__ == "__main__":
    main()
