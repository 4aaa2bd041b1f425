import socket
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
from helpers import scene
from PIL import Image
from videos import SETTLED_H264, number_in, numbered, write_video

import lookalike
from lookalike.data.cases import CaseKind, case_input_of, open_case
from lookalike.data.joining import as_case_input
from lookalike.data.views import Views, ViewSettings
from lookalike.io import video
from lookalike.io.faults import PassingFault, PastLimit
from lookalike.io.frames import ONE_IMAGE, layout_of
from lookalike.io.reader import HeldImage, UnreadableImage
from lookalike.io.video import seconds_of

FRAMES = list(map(numbered, range(100)))
OPEN_GOP = {"x264-params": SETTLED_H264["x264-params"] + ":open-gop=1", "crf": "15"}
KINDS = {
    "h264.mp4": {},
    "h264.mov": {},
    "h264.avi": {},
    "h264.mkv": {},
    "open.mp4": {"options": OPEN_GOP},
    "open.avi": {"options": OPEN_GOP},
    "fragments.mp4": {"container": {"movflags": "frag_keyframe+empty_moov"}},
    "mpeg4.avi": {"codec": "mpeg4", "options": {"bf": "2", "g": "9"}},
    "mjpeg.avi": {"codec": "mjpeg"},
    "vp8.webm": {"codec": "libvpx", "options": {"g": "20", "deadline": "realtime"}},
}


def opened(source, rate=None):
    return open_case(as_case_input(source, CaseKind(frames_per_second=rate)))


def timeline(source, rate=None):
    """The time and the shown number of each frame that a model gets. A lost frame has the number None."""
    case = opened(source, rate)
    images = list(case.reduced(Views(ViewSettings(image_size=64))))
    return [(seconds_of(part.path), image and number_in(image)) for part, image in zip(case.parts, images, strict=True)]


@pytest.mark.parametrize("name", KINDS)
def test_each_frame_is_the_one_shown_at_its_time_in_any_order(tmp_path, name):
    path = write_video(tmp_path / name, FRAMES, **KINDS[name])
    assert timeline(path) == [(number / 25, number) for number in range(0, 100, 5)]
    parts = opened(path, 25).parts
    in_order = [np.asarray(part.read(None)) for part in parts]
    assert list(map(number_in, in_order)) == list(range(100))
    for number in np.random.default_rng(0).permutation(100):
        assert np.array_equal(lookalike.read_image(parts[number].path), in_order[number])


def test_bytes_a_stored_case_and_any_time_are_read_like_the_file(tmp_path):
    path = write_video(tmp_path / "a.mp4", FRAMES)
    assert timeline(HeldImage("upload", path.read_bytes()), 2) == timeline(path, 2)
    files = as_case_input(path, CaseKind(frames_per_second=2))
    assert case_input_of(path, files.text) == files
    assert number_in(lookalike.read_image(path / "frame_1030ms")) == 25
    assert number_in(lookalike.read_image(path)) == 50
    with pytest.raises(UnreadableImage, match="ends after 4 seconds"):
        lookalike.read_image(path / "frame_4000ms")


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_variable_frame_rate_keeps_true_times_and_repeats_no_frame(tmp_path, name):
    times = [5000 + time for time in (0, 20, 40, 210, 230, 1500, 1550, 1620, 4000, 4010)]
    path = write_video(tmp_path / name, FRAMES[:10], times=times)
    assert timeline(path) == [(0, 0), (0.21, 3), (1.5, 5), (1.62, 7), (4, 8)]


def test_a_trimmed_video_starts_where_a_player_starts_it(tmp_path):
    with av.open(write_video(tmp_path / "a.mp4", FRAMES)) as whole, av.open(tmp_path / "b.mp4", "w") as trimmed:
        stream = trimmed.add_stream_from_template(whole.streams.video[0])
        for packet in (packet for packet in whole.demux() if packet.size):
            shift = 30 * packet.duration
            packet.pts, packet.dts, packet.stream = packet.pts - shift, packet.dts - shift, stream
            trimmed.mux(packet)
    assert timeline(tmp_path / "b.mp4") == [(number / 25, 30 + number) for number in range(0, 70, 5)]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_phone_video_is_turned_upright(tmp_path, degrees, mirrored):
    picture = np.asarray(scene(0))
    path = write_video(
        tmp_path / "a.mov", [picture], codec="png", prepare=lambda s: s.set_display_rotation(degrees, hflip=mirrored)
    )
    expected = np.rot90(picture, degrees // 90)
    assert np.array_equal(opened(path).parts[0].read(None), expected[:, ::-1] if mirrored else expected)


@pytest.mark.parametrize("name", ["a.avi", "a.mkv", "a.mp4"])
def test_a_title_that_is_not_utf8_does_no_harm(tmp_path, name):
    def entitle(stream):
        stream.metadata["title"] = stream.container.metadata["title"] = "Mxller"

    content = write_video(path := tmp_path / name, FRAMES[:10], prepare=entitle).read_bytes()
    assert b"Mxller" in content
    path.write_bytes(content.replace(b"Mxller", "Müller".encode("latin-1")))
    assert timeline(path) == [(0, 0), (0.2, 5)]


def test_pixels_are_made_square(tmp_path):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    assert opened(write_video(tmp_path / "a.mp4", FRAMES[:2], prepare=widen)).parts[0].read(None).size == (96, 48)


@pytest.mark.parametrize(("matrix", "red", "blue", "is_full"), [(1, 0.2126, 0.0722, False), (6, 0.299, 0.114, True)])
def test_colours_follow_the_stated_matrix_and_range(tmp_path, matrix, red, blue, is_full):
    colour = np.array([200, 60, 40])
    luma = colour @ [red, 1 - red - blue, blue]
    chroma = np.array([(colour[2] - luma) / (2 - 2 * blue), (colour[0] - luma) / (2 - 2 * red)])
    planes = [luma, *(128 + chroma)] if is_full else [16 + luma * 219 / 255, *(128 + chroma * 224 / 255)]
    with av.open(tmp_path / "a.mp4", "w") as file:
        stream = file.add_stream("libx264", 25, {"qp": "0"}, width=32, height=32, pix_fmt="yuv444p")
        frame = av.VideoFrame.from_ndarray(np.rint(planes).astype(np.uint8).repeat(1024).reshape(3, 32, 32), "yuv444p")
        for tagged in (stream.codec_context, frame):
            tagged.colorspace, tagged.color_range = matrix, 1 + is_full
        file.mux(stream.encode(frame) + stream.encode())
    assert np.abs(np.asarray(opened(tmp_path / "a.mp4").parts[0].read(None))[16, 16] - colour).max() <= 2


def packet_spans(path):
    with av.open(path) as file:
        return [(packet.pos, packet.size) for packet in file.demux() if packet.size]


@pytest.mark.parametrize("name", ["a.mp4", "a.avi"])
def test_damage_loses_frames_only_up_to_the_next_keyframe(tmp_path, name):
    path = write_video(tmp_path / name, FRAMES)
    content, (start, size) = bytearray(path.read_bytes()), packet_spans(path)[40]
    content[start + size // 2 : start + size] = bytes([255]) * (size - size // 2)
    path.write_bytes(content)
    assert [number for _, number in timeline(path)] == [None if 40 <= n < 60 else n for n in range(0, 100, 5)]


@pytest.mark.parametrize("name", ["a.mp4", "a.avi", "a.mkv"])
def test_a_truncated_video_loses_its_end_aloud_or_is_refused(tmp_path, name):
    path = write_video(tmp_path / name, FRAMES, container={"movflags": "faststart"} if name == "a.mp4" else None)
    content, spans = path.read_bytes(), packet_spans(path)
    path.write_bytes(content[: spans[85][0]])
    numbers = [number for _, number in timeline(path)]
    assert numbers[:17] == list(range(0, 85, 5)) and set(numbers[17:]) == {None}
    for kept in (60, 20):
        path.write_bytes(content[: spans[kept][0]])
        with pytest.raises(UnreadableImage, match=rf"truncated after {kept / 25} of 4\.0 seconds"):
            timeline(path)


@pytest.mark.parametrize("name", ["h264.mp4", "h264.avi", "h264.mkv", "mpeg4.avi"])
def test_random_damage_gives_only_our_own_errors(tmp_path, name):
    content, rng = write_video(tmp_path / name, FRAMES[:30], **KINDS[name]).read_bytes(), np.random.default_rng(0)
    refusals = 0
    for _ in range(25):
        damaged = np.frombuffer(content, np.uint8).copy()
        damaged[rng.integers(12, len(content), 12)] = rng.integers(256, size=12)
        try:
            timeline(
                HeldImage("upload", damaged[: rng.choice([len(content), rng.integers(13, len(content))])].tobytes())
            )
        except UnreadableImage:
            refusals += 1
    assert refusals


def test_a_playlist_opens_no_other_file_and_no_connection(tmp_path):
    write_video(tmp_path / "secret.mp4", FRAMES[:5])
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        address = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        playlists = [
            "ffconcat version 1.0\nfile secret.mp4\n",
            f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{address}\n#EXT-X-ENDLIST\n",
            "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nsecret.mp4\n#EXT-X-ENDLIST\n",
        ]
        for text in playlists:
            for disguise in (b"", b"RIFF\0\0\0\0AVI \n", b"\0\0\0\x0cftypisom\n"):
                (tmp_path / "a.mp4").write_bytes(disguise + text.encode())
                with pytest.raises(UnreadableImage, match=r"damaged|no video" if disguise else "not an MP4"):
                    lookalike.read_image(tmp_path / "a.mp4")
        with pytest.raises(BlockingIOError):
            server.accept()
    # Left to itself, FFmpeg does follow such a list.
    (tmp_path / "a.mp4").write_text(playlists[0])
    with av.open(tmp_path / "a.mp4") as file:
        assert len(list(file.decode())) == 5


def test_files_that_are_not_videos(tmp_path):
    Image.fromarray(FRAMES[0]).save(tmp_path / "a.avif")
    assert layout_of(tmp_path / "a.avif") == ONE_IMAGE
    with av.open(tmp_path / "sound.mp4", "w") as file:
        stream, frame = (
            file.add_stream("aac", 8000),
            av.AudioFrame.from_ndarray(np.zeros((1, 1024), "f"), "fltp", "mono"),
        )
        frame.sample_rate = 8000
        file.mux(stream.encode(frame) + stream.encode())
    with pytest.raises(UnreadableImage, match="holds no video"):
        opened(tmp_path / "sound.mp4")


def test_too_many_frames_and_a_missing_package_stop_with_the_fix(tmp_path, monkeypatch):
    path = write_video(tmp_path / "a.mp4", FRAMES)
    monkeypatch.setattr(video, "MOST_FRAMES", 19)
    with pytest.raises(PastLimit, match=r"has 20 frames at 5 frames a second.*Lower --frames-per-second"):
        opened(path)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(PassingFault, match="pip install av"):
        opened(path)
