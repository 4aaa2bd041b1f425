"""Reading the frames of a video, through PyAV.

A frame has a path below its video, such as `a.mp4/frame_00012400ms`. The number is the time in milliseconds since the
first frame, and the path stands for the frame that a player shows at that time.

FFmpeg never sees a file's name, and never chooses the container format. So a playlist that is named like a video cannot
make it open another file or a connection.
"""

import math
import re
import struct
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import lru_cache
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from lookalike.errors import Message
from lookalike.io.faults import MAX_PIXELS, MOST_FRAMES, PassingFault, PastLimit, budget, check_size
from lookalike.io.formats import DICOM_MARK_ENDS
from lookalike.io.raster import Refused, Unsupported, upright
from lookalike.io.stamps import file_stamp

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm")
DEFAULT_FRAMES_PER_SECOND = 5.0
NOT_A_VIDEO = "unsupported format: not an MP4, MOV, AVI, MKV or WebM video"
# The first bytes of each container, by FFmpeg's name for it. AVIF, HEIC and CR3 photographs also start with `ftyp`, and
# old QuickTime files start with another box.
_CONTAINERS = {
    "mov": rb"....ftyp(?!avi[fs]|he[iv].|m(if|sf)1|crx )|....(moov|mdat)|\0...(wide|free|skip|pnot)",
    "avi": rb"RIFF....AVI ",
    "matroska": rb"\x1a\x45\xdf\xa3",
}
_FRAME = re.compile(r"frame_(\d{1,12})ms")
_OPEN_VIDEOS, _MOST_STRETCH, _MOST_PACKETS_WITHOUT_A_FRAME = 8, 4, 2
_LARGEST_PLAIN_AVI = 2**30
# A video is truncated if its frames end more than this many milliseconds before the time that its header states.
_SLACK_AT_THE_END = 500
# The EXIF orientation for each way of turning a frame: whether its axes are swapped, and whether x and y are reversed.
_ORIENTATIONS = {
    (False, False, False): 1,
    (False, True, False): 2,
    (False, True, True): 3,
    (False, False, True): 4,
    (True, False, False): 5,
    (True, True, False): 6,
    (True, True, True): 7,
    (True, False, True): 8,
}


def container_of(start: bytes) -> str | None:
    """Return FFmpeg's name for the container of a video that starts with these bytes, or None for any other file."""
    if start[128:DICOM_MARK_ENDS] == b"DICM":  # The preamble of a DICOM file may hold anything.
        return None
    return next((name for name, signature in _CONTAINERS.items() if re.match(signature, start, re.DOTALL)), None)


def frame_path(video: Path, milliseconds: int) -> Path:
    # The zeros make sorted paths run forwards in time, which is the quick order in which to decode them.
    return video / f"frame_{milliseconds:08d}ms"


def seconds_of(frame: Path) -> float | None:
    """Return the time that a frame's path names, or None if it is not a frame's path. No file is read."""
    return int(match[1]) / 1000 if (match := _FRAME.fullmatch(frame.name)) else None


def time_of(frame: Path) -> dict[str, float]:
    """Return the entry `seconds` for a row of results, or no entry if this is not a frame's path."""
    return {} if (seconds := seconds_of(frame)) is None else {"seconds": seconds}


def frame_title(frame: Path) -> str | None:
    """Return how a frame is named for people, such as `frame at 12.4 s`, or None if this is not a frame's path."""
    return None if (seconds := seconds_of(frame)) is None else f"frame at {seconds:.10g} s"


def is_frame_path(path: Path) -> bool:
    return seconds_of(path) is not None and path.parent.is_file()


def frame_content(frame: Path) -> bytes:
    """Read a frame, and return it as the bytes of a Netpbm file. These bytes depend only on the frame's pixels."""
    video = _cached_video(frame.parent, file_stamp(frame.parent))
    image = video.read(round(1000 * (seconds_of(frame) or 0)))
    return b"P6 %d %d 255\n" % image.size + image.tobytes()


@lru_cache(_OPEN_VIDEOS)
def _cached_video(path: Path, stamp: tuple[int, ...]) -> "Video":
    """Keep a video open, so that its next frame is quick to read. `stamp` is only part of the cache key."""
    return Video(path)


class Video:
    """The frames of a video file or an open stream, by their time in milliseconds.

    Creating this object reads the file's timestamps, and decodes nothing. Reading forwards is quickest, because a step
    back decodes again from the keyframe before the frame.
    """

    def __init__(self, source: Path | BinaryIO) -> None:
        self._source, self._lock, self._closing = source, threading.Lock(), ExitStack()
        self._decoder: _Decoder | None = None
        with _opened(source) as stream:
            self._stamps, self._keyframes, end, stated_end = _timestamps(stream)
            self._size, first, unit = _display_size(stream), self._stamps[0], 1000 * stream.time_base
            self._times = np.rint((np.array(self._stamps) - first) * float(unit)).astype(np.int64)
            self._end, self._stated_end = math.ceil((end - first) * unit), math.ceil((stated_end - first) * unit)
        if self._stated_end <= self._end + _SLACK_AT_THE_END:
            self._stated_end = self._end
        elif self._stated_end > 2 * self._end:
            raise Refused(self._truncation())

    def sample(self, frames_per_second: float, path: Path) -> list[int]:
        """Return the time of the first frame in each step of 1 / `frames_per_second` seconds.

        A step without a frame gives nothing, so no frame is repeated. The lost end of a truncated file is listed too,
        so that its frames are reported as unreadable. `path` names the video in errors.
        """
        steps = np.floor((self._times + 0.5) * frames_per_second / 1000)
        times = self._times[np.unique(steps, return_index=True)[1]].tolist()
        if len(times) > MOST_FRAMES:
            excess = (
                f"has {len(times):,} frames at {frames_per_second:g} frames a second, and the limit for one file is "
                f"{MOST_FRAMES:,}"
            )
            raise PastLimit(path, excess, "Lower --frames-per-second, or split the video.")
        return [*times, *range(self._end, self._stated_end, max(1, self._end // len(times)))]

    def cover(self) -> Image.Image:
        """Return the middle frame, or the first frame if the middle one is damaged."""
        with suppress(Refused):
            return self.read(int(self._times[len(self._times) // 2]))
        return self.read(0)

    def read(self, milliseconds: int) -> Image.Image:
        """Return the frame that a player shows at this time, as an upright RGB image with square pixels."""
        if milliseconds >= self._end:
            is_lost = milliseconds < self._stated_end
            raise Refused(self._truncation() if is_lost else f"the video ends after {self._end / 1000:g} seconds")
        stamp = self._stamps[self._times.searchsorted(milliseconds, "right") - 1]
        budget.reserve(*self._size)
        with self._lock, _refusing_damage():
            if self._decoder is None or self._decoder.must_reopen_for(stamp):
                self._closing.close()
                self._decoder = None  # In case the file no longer opens.
                stream = self._closing.enter_context(_opened(self._source))
                self._decoder = _Decoder(stream, self._stamps, self._keyframes)
            return self._decoder.image_at(stamp, self._size)

    def close(self) -> None:
        """Free the open file and the decoder's memory. A later `read` opens the file again."""
        with self._lock:
            self._decoder = None
            self._closing.close()

    __del__ = close

    def _truncation(self) -> str:
        return f"truncated after {self._end / 1000:.1f} of {self._stated_end / 1000:.1f} seconds"


class _Decoder:
    """Decodes an open video stream up to the frame that is asked for.

    A `stamp` is a frame's timestamp in the stream's own unit. `stamps` and `keyframes` are in ascending order.
    """

    def __init__(self, stream: Any, stamps: list[int], keyframes: list[int]) -> None:
        self._stream, self._stamps, self._keyframes = stream, stamps, keyframes
        self._reformatter = _av().video.reformatter.VideoReformatter()
        self._frames, self._wanted = self._decoded(), stamps[0]
        self._latest: tuple[float, Any] = -math.inf, None
        """The stamp of the frame that was decoded last, and that frame."""
        self._damage: dict[int, int] = {}
        """For each run of frames between two keyframes that has damage, the stamp at which the damage starts."""
        self._orientation: int | None = None
        # AVI lists frames in the order of decoding, so a frame may depend on the run of frames before its own.
        self._runs_before = int(_is_avi(stream) and stream.codec_context.has_b_frames)

    def must_reopen_for(self, stamp: int) -> bool:
        """Return whether the frame lies behind the decoder in the first run of frames, which may have no keyframe."""
        return stamp < self._wanted and self._run_of(stamp) - self._runs_before <= 1

    def image_at(self, stamp: int, size: tuple[int, int]) -> Image.Image:
        """Return the frame with this stamp as an upright image. `size` is its width and height before it is turned."""
        start = (run := self._run_of(stamp)) - self._runs_before
        if stamp < self._wanted or start > max(1, self._run_of(self._latest[0])):
            self._frames.close()
            self._stream.container.seek(self._keyframes[start - 1], stream=self._stream)
            self._frames, self._latest = self._decoded(), (-math.inf, None)
        self._wanted = stamp
        while self._latest[0] < stamp:
            self._latest = next(self._frames, (math.inf, None))
        found, frame = self._latest
        # An intact packet may give no frame, if it repeats a frame or holds one field. The next frame stands in for it.
        is_missing = bisect_left(self._stamps, found) - bisect_left(self._stamps, stamp) > _MOST_PACKETS_WITHOUT_A_FRAME
        # Frames are predicted from earlier frames, so damage lasts until the next keyframe.
        if frame is None or is_missing or frame.is_corrupt or self._damage.get(run, math.inf) <= stamp:
            raise Refused("damaged")
        self._orientation = self._orientation or _orientation_of(frame)
        pixels = self._reformatter.reformat(frame, *size, "rgb24", threads=1).to_ndarray()
        return Image.fromarray(np.ascontiguousarray(upright(pixels, self._orientation)))

    def _run_of(self, stamp: float) -> int:
        """Return the number of keyframes up to this stamp, which numbers the runs of frames between keyframes."""
        return bisect_right(self._keyframes, stamp)

    def _note_damage(self, stamp: int) -> None:
        self._damage[self._run_of(stamp)] = min(stamp, self._damage.get(self._run_of(stamp), stamp))

    def _decoded(self) -> Generator[tuple[int, Any], None, None]:
        """Yield the stamp and the frame of each decoded frame, from the stream's present position on."""
        codec, lacks_times, place = self._stream.codec_context, _lacks_times(self._stream), -1
        for packet in chain(_packets(self._stream), [None]):  # None makes the decoder give up its last frames.
            stamp = self._stamps[-1] if packet is None else _stamp_of(packet)
            # On the way to the wanted frame, frames on which no other frame depends need not be decoded.
            codec.skip_frame = "NONREF" if stamp < self._wanted and not lacks_times else "DEFAULT"
            frames, is_damaged = [], True
            with suppress(Refused), _refusing_damage():
                frames, is_damaged = codec.decode(packet), packet is not None and packet.is_corrupt
            if is_damaged:
                self._note_damage(stamp)
            for frame in frames:
                if lacks_times:
                    # The decoder gives frames in the order of showing, a fixed number of packets late.
                    place = (
                        place + 1 if frame.dts is None else bisect_left(self._stamps, frame.dts) - codec.reorder_depth
                    )
                    shown_at = self._stamps[min(max(place, 0), len(self._stamps) - 1)]
                else:
                    shown_at = stamp if frame.pts is None else frame.pts
                if frame.is_corrupt and frame.pict_type != _av().video.frame.PictureType.B:
                    self._note_damage(shown_at)
                yield shown_at, frame


@contextmanager
def _opened(source: Path | BinaryIO) -> Iterator[Any]:
    """Open a video, and yield its main video stream."""
    av = _av()
    with source.open("rb") if isinstance(source, Path) else nullcontext(source) as file:
        file.seek(0)
        if (name := container_of(file.read(DICOM_MARK_ENDS))) is None:
            raise Refused(NOT_A_VIDEO)
        file.seek(0)
        nameless = SimpleNamespace(read=file.read, seek=file.seek, tell=file.tell)
        options = {"protocol_whitelist": "none", "enable_drefs": "0", "max_pixels": str(MAX_PIXELS)}
        with _refusing_damage(), av.open(nameless, "r", name, options) as container:
            # A cover picture is a video stream too.
            streams = [
                each for each in container.streams.video if av.stream.Disposition.attached_pic not in each.disposition
            ]
            if not streams:
                raise Refused("it holds no video")
            stream = best if (best := container.streams.best("video")) in streams else streams[0]
            if stream.codec_context is None:
                raise Unsupported("video codec. Convert the video to H.264")
            # With several threads, the decoder would report damage late or not at all.
            stream.codec_context.thread_count = 1
            stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
            yield stream


@contextmanager
def _refusing_damage() -> Iterator[None]:
    """Turn FFmpeg's errors into `Refused`. They use system error numbers for damage, which would blame the machine."""
    av = _av()
    try:
        yield
    except av.error.MemoryError:
        raise
    except av.FFmpegError as error:
        raise Refused(f"damaged or truncated: {str(error.strerror).lower()}") from None


def _packets(stream: Any) -> Iterator[Any]:
    """Yield the stream's packets from its present position, up to its end or to where the container is damaged."""
    with suppress(Refused), _refusing_damage():
        yield from (
            packet for packet in stream.container.demux(stream) if packet.size and _stamp_of(packet) is not None
        )


def _is_avi(stream: Any) -> bool:
    return stream.container.format.name == "avi"


def _lacks_times(stream: Any) -> bool:
    """Return whether the file does not say when each frame is shown. FFmpeg's guess then has the wrong order."""
    return _is_avi(stream) and stream.codec_context.name in ("h264", "hevc")


def _stamp_of(packet: Any) -> int:
    return packet.dts if packet.pts is None or _lacks_times(packet.stream) else packet.pts


def _timestamps(stream: Any) -> tuple[list[int], list[int], int, float]:
    """Return the stamps of all frames and of the keyframes, the stamp at which the frames end, and the stated end."""
    stamps, keyframes, end, count = set(), set(), -(2**63), 0
    for packet in _packets(stream):
        stamp, count = _stamp_of(packet), count + 1
        if packet.is_keyframe:
            keyframes.add(stamp)
        if not packet.is_discard:  # A trimmed video keeps frames that are only there to be decoded.
            stamps.add(stamp)
            end = max(end, stamp + max(1, packet.duration or 0))
    if not stamps:
        raise Refused("damaged or truncated: it has no frames")
    return sorted(stamps), sorted(keyframes), end, _stated_end(stream, count, min(stamps))


def _stated_end(stream: Any, packets: int, first: int) -> float:
    """Return the stamp at which the header says that the video ends, or `first` if no frame can be missing."""
    container = stream.container
    if _is_avi(stream):
        # FFmpeg shortens the duration of a truncated AVI file, unless the file is large and so has several parts.
        return first + stream.frames * ((stream.duration or 0) < stream.frames or container.size > _LARGEST_PLAIN_AVI)
    if "matroska" not in container.format.name:
        return first + (stream.duration or 0) * (packets < stream.frames)
    if stated := re.fullmatch(r"(\d+):(\d+):(\d+\.\d+)", stream.metadata.get("DURATION", "")):
        return (3600 * int(stated[1]) + 60 * int(stated[2]) + float(stated[3])) / stream.time_base
    # The container's duration may be that of a longer sound track.
    return (container.duration or 0) / _av().time_base / stream.time_base if len(container.streams) == 1 else first


def _display_size(stream: Any) -> tuple[int, int]:
    """Return the width and height of a frame with square pixels, before it is turned upright."""
    width, height = stream.codec_context.width, stream.codec_context.height
    if not width or not height:
        raise Refused("damaged or truncated: its frames have no size")
    stretch = min(max(float(stream.sample_aspect_ratio or 1), 1 / _MOST_STRETCH), _MOST_STRETCH)
    check_size(*(size := (max(1, round(width * stretch)), height)))
    return size


def _orientation_of(frame: Any) -> int:
    """Return the EXIF orientation that matches a frame's display matrix, by which a phone says how it was held."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    # A pixel at (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
    return _ORIENTATIONS[(True, c < 0, b < 0) if abs(b) > abs(a) else (False, a < 0, d < 0)]


def _av() -> Any:
    try:
        import av
    except ImportError as error:
        raise PassingFault(Message("Videos need one more package: pip install av")) from error
    return av
