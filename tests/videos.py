"""Writes small videos for tests."""

from fractions import Fraction

import av
import numpy as np

BITS, CELL = 8, 8
SETTLED_H264 = {"x264-params": "keyint=20:scenecut=0:b-adapt=0", "crf": "15"}


def numbered(number):
    """A frame that shows its number as a row of black and white squares, above a moving ramp."""
    pixels = np.zeros((48, BITS * CELL, 3), np.uint8)
    pixels[CELL:] = (np.arange(BITS * CELL)[:, None] * [3, 2, 1] + 5 * number) % 256
    pixels[:CELL] = 255 * (number >> np.arange(BITS) & 1).repeat(CELL)[:, None]
    return pixels


def number_in(image):
    return int((np.asarray(image)[CELL // 2, CELL // 2 :: CELL, 1] > 127) @ 2 ** np.arange(BITS))


def write_video(path, frames, rate=25, codec="libx264", options=None, times=None, container=None, prepare=None):
    """`times` are in milliseconds. `prepare` gets the stream before any frame is written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    frames = [np.asarray(frame) for frame in frames]
    with av.open(str(path), "w", options=container or {}) as file:
        stream = file.add_stream(codec, rate, SETTLED_H264 if options is None and codec == "libx264" else options)
        encoder = stream.codec_context
        encoder.height, encoder.width = frames[0].shape[:2]
        encoder.pix_fmt, encoder.thread_count = {"mjpeg": "yuvj420p", "png": "rgb24"}.get(codec, "yuv420p"), 1
        if times is not None:
            stream.time_base = encoder.time_base = Fraction(1, 1000)
        if prepare:
            prepare(stream)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = number if times is None else times[number]
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path
