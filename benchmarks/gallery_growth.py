"""Measure how a gallery's size on disk grows over many small changes.

RUN is any finished run, such as the demo's. The script copies it, adds generated images to the copy, and then adds,
updates and removes one case at a time while another thread searches. Sizes are compared with a fresh gallery of the
same cases. The peak size is polled, so it is a lower bound.

python benchmarks/gallery_growth.py RUN [--removals 20]
"""

import argparse
import os
import shutil
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

import lookalike
from lookalike.console import muted
from lookalike.gallery.nearest import nearest_cases
from lookalike.gallery.store import Gallery
from lookalike.networks.saving import open_encoder


def size(folder):
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += Path(parent, name).stat().st_size
    return total


def draw(path, rng):
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(rng.integers(256, size=(24, 32, 3), dtype=np.uint8)).resize((160, 120)).save(path)
    return path


def fresh_size(run, folder):
    """The cases written once, with the files that lie beside the table."""
    identity = open_encoder(run, "cpu").identity
    gallery = Gallery(run / "gallery", identity)
    cases = gallery.cases()
    encoded, previews = gallery.contents([case.id for case in cases])
    shutil.rmtree(folder, ignore_errors=True)
    Gallery.open_or_create(folder, identity, encoded).put(cases, encoded, previews)
    return size(folder) + sum(file.stat().st_size for file in (run / "gallery").glob("*.safetensors"))


def search_ms(run, *folders):
    """The ten nearest cases in each gallery, in turns so that a busy machine slows all alike."""
    galleries = [Gallery(folder, open_encoder(run, "cpu").identity) for folder in folders]
    times = np.zeros((50, len(galleries)))
    vector = galleries[0].contents([galleries[0].cases()[0].id])[0].vectors[0]
    for turn, index in np.ndindex(times.shape):
        started = time.perf_counter()
        nearest_cases(galleries[index], vector, 10, None, None)
        times[turn, index] = 1000 * (time.perf_counter() - started)
    return np.median(times, axis=0)


def measure(title, change, calls, run, query):
    """Another thread watches the size and searches all the while. The live size is interpolated between the ends."""
    reader, first = lookalike.load(run, device="cpu"), fresh_size(run, run.parent / "fresh")
    peaks, after, seconds, searches, failures = np.zeros(calls), np.zeros(calls), np.zeros(calls), [], []
    call, done = 0, threading.Event()

    def watch():
        while not done.wait(0.002):
            peaks[call] = max(peaks[call], size(run / "gallery"))

    def search():
        while not done.wait(0.1):
            try:
                searches.append(len(reader.search(query)))
            except lookalike.LookalikeError as error:
                failures.append(error)

    threads = [threading.Thread(target=watch), threading.Thread(target=search)]
    for thread in threads:
        thread.start()
    try:
        for call in range(calls):
            started = time.perf_counter()
            change(call)
            seconds[call], after[call] = time.perf_counter() - started, size(run / "gallery")
    finally:
        done.set()
        for thread in threads:
            thread.join()
    live = np.linspace(first, fresh_size(run, run.parent / "fresh"), calls + 1)[1:]
    own_ms, fresh_ms = search_ms(run, run / "gallery", run.parent / "fresh")
    print(
        f"{calls} {title}: {after[-1] / 1e6:.1f} MB, {after[-1] / live[-1]:.2f} times the live data; at most "
        f"{(after / live).max():.2f} between calls and {(peaks / live).max():.2f} within one. A call takes "
        f"{np.median(seconds):.2f} s, and then a search {own_ms:.0f} ms ({fresh_ms:.0f} ms if fresh). "
        f"{len(failures)} of {len(searches) + len(failures)} searches failed meanwhile.",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--cases", type=int, default=700, help="How many to add at first.")
    parser.add_argument("--calls", type=int, default=200)
    parser.add_argument("--removals", type=int, default=50)
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name, muted():
        folder = Path(name)
        run = shutil.copytree(arguments.run, folder / "run")
        model = lookalike.load(run, device="cpu")
        files = [draw(folder / "first" / f"{number}.png", rng) for number in range(arguments.cases)]
        model.index(folder / "first")
        print(f"At first {size(run / 'gallery') / 1e6:.1f} MB.")
        order = rng.permutation(len(files))

        def index(file):
            (folder / "one.csv").write_text(f"path\n{file}\n")
            model.index(folder / "one.csv")

        changes = [
            ("additions", lambda call: index(draw(folder / "new" / f"{call}.png", rng)), arguments.calls),
            ("updates", lambda call: index(draw(files[order[call % len(files)]], rng)), arguments.calls),
            (
                "removals",
                lambda call: model.remove(cases=files[order[-1 - call]], cache_dir=folder / "cache"),
                arguments.removals,
            ),
        ]
        for title, change, calls in changes:
            measure(title, change, calls, run, files[0])


if __name__ == "__main__":
    main()
