"""What a large upload adds to the memory of a running `lookalike serve`, on each route that takes an image. Linux only.

python benchmarks/upload_memory.py RUN      # a run with a gallery and a segmenter
"""

import argparse
import io
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pydicom
from PIL import Image
from serving import client_at

CLIENTS = 8


def deep_png(side):
    content = io.BytesIO()
    Image.fromarray(np.tile(7 * np.arange(side, dtype=np.uint16), (side, 1))).save(content, "PNG")
    return content.getvalue()


def mammogram(height, width):
    file, content = pydicom.Dataset(), io.BytesIO()
    file.SOPClassUID = pydicom.uid.DigitalMammographyXRayImageStorageForPresentation
    file.set_pixel_data(np.tile(np.arange(width, dtype=np.uint16), (height, 1)), "MONOCHROME2", 16)
    file.save_as(content, enforce_file_format=True)
    return content.getvalue()


def gigabytes(pid, key):
    return int(re.search(rf"{key}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e9


def measure(client, pid, uploads):
    """Against the memory before the first large upload, so that what one of them leaves behind counts too."""
    small = deep_png(256)
    case = client.post("api/search", content=small).json()["neighbours"][0]["id"]
    routes = {"search": "search", "explain": f"explain/{case}", "view": "view", "outline": "view?mask=true"}
    routes["mask"] = "mask"

    def send(route, content):
        client.post(f"api/{route}", content=content).raise_for_status()

    for route in routes.values():
        send(route, small)
    before = gigabytes(pid, "VmRSS")
    print(f"The server starts at {before:.2f} GB. Added at the peak:")
    for title, content in uploads.items():
        cases = {name: [route] for name, route in routes.items()}
        cases[f"{CLIENTS} clients on all routes"] = [*routes.values(), *routes.values()][:CLIENTS]
        for name, chosen in cases.items():
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the peak.
            with ThreadPoolExecutor(CLIENTS) as pool:
                list(pool.map(send, chosen, [content] * len(chosen)))
            print(
                f"{title}, {len(content) / 1e6:.1f} MB, {name}: {gigabytes(pid, 'VmHWM') - before:.2f} GB", flush=True
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    command = [sys.executable, "-m", "lookalike", "serve", parser.parse_args().run, "--port", "0"]
    uploads = {"PNG of 8,900² in 16 bits": deep_png(8900), "Mammogram": mammogram(5928, 4728)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(found[0] for line in server.stderr if (found := re.search(r"http://127\S+", line)))
            with client_at(address) as client:
                measure(client, server.pid, uploads)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
