"""The latency of `lookalike serve`, and its memory under eight clients.

python benchmarks/serving.py RUN
"""

import argparse
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import numpy as np
import psutil

from lookalike.data.split_file import read_split
from lookalike.storage.run_folder import RunFolder

CLIENTS, REQUESTS, TIMED = 8, 1000, 100
# As the page asks: with the differential, and three cases of each class in it.
ASKED = {"per_class": 3}


def milliseconds(call, items):
    times = []
    for item in items:
        started = time.perf_counter()
        call(item).raise_for_status()
        times.append(1000 * (time.perf_counter() - started))
    return f"median {np.median(times):.0f} ms, 95th percentile {np.percentile(times, 95):.0f} ms"


def measure(client, images, server):
    def search(image):
        return client.post("api/search", content=image, params=ASKED)

    def by_case(case):
        return client.get(f"api/cases/{case}/search", params=ASKED)

    # This also waits for the map, which a new server lays out first.
    stored = client.get("api/layout").json()["ids"][:TIMED]
    cases = [
        one["id"] for one in client.post("api/search", content=images[0], params={"k": TIMED}).json()["neighbours"]
    ]

    def explain(number):
        return client.post(f"api/explain/{cases[number % len(cases)]}", content=images[number % len(images)])

    def mixed(number):
        return (explain(number) if number % 5 == 0 else search(images[number % len(images)])).status_code

    print("A stored case to ten neighbours:", milliseconds(by_case, stored))
    print("Upload to ten neighbours:", milliseconds(search, images[:TIMED]))
    print("One explanation:", milliseconds(explain, range(TIMED)))
    memory, codes = [server.memory_info().rss], []
    with ThreadPoolExecutor(CLIENTS) as pool:
        for start in range(0, REQUESTS, REQUESTS // 5):
            codes += pool.map(mixed, range(start, start + REQUESTS // 5))
            memory.append(server.memory_info().rss)
    print(f"{CLIENTS} clients, {len(codes)} requests, a fifth explanations: {len(codes) - codes.count(200)} errors")
    print("Memory before, and after each fifth:", ", ".join(f"{one / 1e6:.0f}" for one in memory), "MB")


@contextmanager
def served(run):
    """Its address with the token, and its process."""
    command = [sys.executable, "-m", "lookalike", "serve", run, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(found[0] for line in server.stderr if (found := re.search(r"http://127\S+", line)))
            yield address, psutil.Process(server.pid)
        finally:
            server.terminate()


def client_at(address):
    base, _, token = address.partition("?token=")
    return httpx.Client(base_url=base, headers={"authorization": f"Bearer {token}"}, timeout=600, trust_env=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    run = parser.parse_args().run
    images = [one.path.read_bytes() for one in read_split(RunFolder(run).split).cases if one.split == "test"]
    with served(run) as (address, server), client_at(address) as client:
        measure(client, images, server)


if __name__ == "__main__":
    main()
