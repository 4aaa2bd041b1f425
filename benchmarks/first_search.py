"""How soon `serve FOLDER` answers, and how long it takes to index all, beside a plain script that only embeds.

python benchmarks/first_search.py FOLDER
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import plain_script
import psutil
from serving import client_at

import lookalike


def serve(folder, query, cache):
    """Return the run that holds the gallery, and the seconds and CPU seconds until all images were in it."""
    started, peak = time.monotonic(), 0
    command = [sys.executable, "-m", "lookalike", "serve", folder, "--port", "0", "--cache-dir", cache]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            said = ""
            while "http://" not in said and (line := server.stderr.readline()):
                said += line
            client = client_at(re.search(r"http://\S+", said)[0])
            client.get("/").raise_for_status()
            print(f"The page: {time.monotonic() - started:.1f} s")
            assert client.post("/api/search", content=query.read_bytes()).json()["neighbours"]
            print(f"The first results: {time.monotonic() - started:.1f} s")
            while client.get("/api/progress").json()["is_filling"]:
                peak = max(peak, psutil.Process(server.pid).memory_info().rss)
                time.sleep(0.5)
            cases = client.get("/api/info").json()["cases"]
            seconds, cpu_seconds = time.monotonic() - started, sum(psutil.Process(server.pid).cpu_times()[:2])
            print(f"All {cases:,} images: {seconds:.1f} s, {cpu_seconds:.1f} s of CPU, at up to {peak / 1e9:.2f} GB")
        finally:
            server.terminate()
    return re.search(r"kept in (.*)", said)[1], seconds, cpu_seconds


def script_seconds(paths, size):
    """Return the seconds and the CPU seconds that the plain script takes."""
    started, cpu_started = time.monotonic(), time.process_time()
    plain_script.embed(paths, size)
    return np.array([time.monotonic() - started, time.process_time() - cpu_started])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sample", type=int, help="time the script on this many images, and scale its time up")
    folder = (options := parser.parse_args()).folder
    paths = sorted(path for path in folder.rglob("*") if path.suffix in (".jpg", ".png"))
    with tempfile.TemporaryDirectory() as cache:
        run, seconds, cpu_seconds = serve(folder, paths[0], cache)
        size = lookalike.load(run).module.image_size
        print("A second start.")
        serve(folder, paths[0], cache)
    sample = paths[: options.sample]
    plain_script.embed(sample[:1], size)  # This loads the script's modules, whose time is left out.
    # Loading the weights takes as long for a sample as for all images, so only the rest is scaled up.
    loading, whole = script_seconds(sample[:1], size), script_seconds(sample, size)
    plain, plain_cpu = loading + (whole - loading) * (len(paths) - 1) / (len(sample) - 1)
    print(f"The script, at {size[0]} × {size[1]} and without its imports: {plain:.1f} s, {plain_cpu:.1f} s of CPU")
    print(f"The cold start took {seconds / plain:.2f} times as long, and {cpu_seconds / plain_cpu:.2f} times the CPU.")


if __name__ == "__main__":
    main()
