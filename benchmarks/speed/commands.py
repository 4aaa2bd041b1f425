"""The time that commands take to start, and how it grows with the data. Each command runs as a whole process."""

import os
import shutil
import subprocess
import sys
import time

from measuring import Measured, report

_COUNTS = (300, 3000)


def timed(*arguments):
    started = time.perf_counter()
    command = [sys.executable, "-m", "lookalike", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"This failed: {' '.join(command)}")
    return Measured(time.perf_counter() - started, usage.ru_maxrss / 1e6)


def measure(options, work):
    images = sorted((options.data / "ham10000/images").iterdir())
    run = options.run or work / "busi"
    if not options.run:
        timed("run", options.data / "busi.csv", "-o", run, "--steps", 20)
    report("--help, seconds", [timed("--help").value for _ in range(3 * options.repeats)])
    report("search, seconds", [timed("search", run, images[0]).value for _ in range(options.repeats)])
    for count in _COUNTS:
        folder, copy = work / str(count), work / f"run-{count}"
        folder.mkdir()
        for image in images[:count]:
            (folder / image.name).symlink_to(image.resolve())
        shutil.copytree(run, copy, ignore=shutil.ignore_patterns("gallery"))
        for name, *flags in (("embed", "-o", copy / "vectors.npz"), ("index",)):
            result = timed(name, copy, folder, *flags)
            print(f"{name}, {count:,} images: {result.value:.1f} s, {result.gigabytes:.2f} GB", flush=True)
