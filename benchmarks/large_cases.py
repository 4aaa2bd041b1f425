"""Measure the time and memory of indexing one large generated slide, CT series or video.

The size is the slide's side in pixels, the number of slices of 512 × 512 pixels, or the video's seconds.
`lookalike index` runs in a process of its own, so that generating the data is not counted.

python benchmarks/large_cases.py MODEL slide 50000 [--tissue 0.05]
python benchmarks/large_cases.py MODEL series 1000
python benchmarks/large_cases.py MODEL video 600 [--label NAME]
"""

import argparse
import io
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pydicom
import tifffile
from PIL import Image

TILE, MICRONS = 256, 0.25
VIDEO_SIZE, VIDEO_RATE, CLIP_SECONDS = (1280, 720), 30, 5


def write_slide(folder, side, tissue):
    """A disc of noise on glass, as a pyramid."""
    noise = np.random.default_rng(0).integers(-40, 40, (TILE // 8, TILE // 8, 3)).repeat(8, 0).repeat(8, 1)
    stained, glass = (noise + np.array([190, 110, 170])).astype(np.uint8), np.full((TILE, TILE, 3), 245, np.uint8)
    with tifffile.TiffWriter(folder / "slide.svs", bigtiff=True) as file:
        for own in (side // 4**level for level in range(4)):
            centres = (np.arange(0, own, TILE) + TILE / 2) / own - 0.5
            tiles = (stained if np.pi * (x**2 + y**2) < tissue else glass for y in centres for x in centres)
            said = f"Aperio Image Library\n|MPP = {MICRONS}"
            file.write(
                tiles,
                shape=(own, own, 3),
                dtype=np.uint8,
                tile=(TILE, TILE),
                compression="jpeg",
                description=said,
                metadata=None,
            )


def write_series(folder, slices):
    rng = np.random.default_rng(0)
    for number in range(slices):
        file = pydicom.Dataset()
        file.SOPClassUID, file.SeriesInstanceUID = pydicom.uid.CTImageStorage, "1.2.3"
        file.Modality, file.RescaleSlope, file.RescaleIntercept = "CT", 1, -1024
        file.set_pixel_data(rng.integers(2000, size=(512, 512), dtype=np.uint16), "MONOCHROME2", 16)
        file.ImagePositionPatient, file.ImageOrientationPatient = [0, 0, number], [1, 0, 0, 0, 1, 0]
        file.save_as(folder / f"{number}.dcm", enforce_file_format=True)


def write_video(folder, seconds):
    """A camera's pan over a random texture, in H.264. One short clip is encoded, and its packets are repeated."""
    import av

    (width, height), count, clip = VIDEO_SIZE, CLIP_SECONDS * VIDEO_RATE, io.BytesIO()
    coarse = np.random.default_rng(0).integers(256, size=(height // 24, width // 12, 3), dtype=np.uint8)
    texture = np.asarray(Image.fromarray(coarse).resize((2 * width, height), Image.Resampling.BICUBIC))
    with av.open(clip, "w", "mp4") as file:
        stream = file.add_stream("libx264", VIDEO_RATE, {"preset": "veryfast"}, width=width, height=height)
        for left in range(0, 5 * count, 5):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(texture[:, left : left + width].copy(), "rgb24")))
        file.mux(stream.encode())
    folder.mkdir(exist_ok=True)
    with av.open(folder / "video.mp4", "w") as file:
        for turn in range(seconds // CLIP_SECONDS):
            with av.open(io.BytesIO(clip.getvalue())) as source:
                stream = stream if turn else file.add_stream_from_template(source.streams.video[0])
                for packet in (packet for packet in source.demux() if packet.size):
                    shift = turn * count * packet.duration
                    packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                    file.mux(packet)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", type=Path)
parser.add_argument("kind", choices=["slide", "series", "video"])
parser.add_argument("size", type=int)
parser.add_argument("--tissue", type=float, default=0.05)
parser.add_argument(
    "--label", default="", help="Label the video, so that it is one case and not a case for each frame."
)
arguments = parser.parse_args()
with tempfile.TemporaryDirectory() as name:
    (data := Path(name) / "data").mkdir()
    if arguments.kind == "slide":
        write_slide(data, arguments.size, arguments.tissue)
    elif arguments.kind == "video":
        write_video(data / arguments.label, arguments.size)
    else:
        write_series(data, arguments.size)
    options, started = ["--case", "series"] * (arguments.kind == "series"), time.monotonic()
    command = [sys.executable, "-m", "lookalike", "index", arguments.model, data, "-o", Path(name) / "run", *options]
    subprocess.run(command, check=True)
    seconds, used = time.monotonic() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    print(
        f"Indexed in {seconds:.0f} s, {used.ru_utime + used.ru_stime:.0f} s of CPU and {used.ru_maxrss / 1e6:.2f} GB."
    )
