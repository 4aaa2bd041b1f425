import errno
import hashlib
import io
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from helpers import write_dicom
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

from lookalike import LookalikeError, read_image
from lookalike.data.views import Views, ViewSettings
from lookalike.io import raster
from lookalike.io.faults import PixelBudget, budget
from lookalike.io.pictures import digest_of, picture_of, read_picture
from lookalike.io.reader import UnreadableImage, decode_stream

VALUES = np.random.default_rng(0).integers(4096, size=(37, 45, 4), dtype="u2").cumsum(0, dtype="u2") // 8
VIEWS = Views(ViewSettings(image_size=16))


class Counting(io.BytesIO):
    largest = 0

    def read(self, size=-1):
        self.largest = max(self.largest, len(content := super().read(size)))
        return content


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_bands_give_the_pixels_of_the_whole(channels, tmp_path, monkeypatch):
    values = np.ascontiguousarray(VALUES[..., :channels].squeeze())
    for name in ("none", "sub", "up", "avg", "paeth"):
        content = imagecodecs.png_encode(values, filter=imagecodecs.PNG.FILTER[name.upper()])
        (tmp_path / f"{name}.png").write_bytes(content)
    colours = {"photometric": "rgb" if channels > 2 else "minisblack", "extrasamples": [2] * (1 - channels % 2)}
    layouts = [{}, {"byteorder": ">"}, {"compression": "lzw", "predictor": True, "rowsperstrip": 7}, {"tile": (16, 16)}]
    for turn, layout in enumerate(layouts * 2, 1):
        tifffile.imwrite(tmp_path / f"{turn}.tif", values, extratags=[(274, "H", 1, turn)], **colours, **layout)
    (exif := Image.Exif())[274] = 6
    Image.fromarray(values.astype("u1")).save(tmp_path / "plain.png", exif=exif)
    write_dicom(tmp_path / "a.dcm", VALUES[..., channels - 1].copy(), "MONOCHROME1", RescaleSlope=0.5)

    def all_read():
        return {
            (path.name, window): read_image(path, window=window).tobytes()
            for path in tmp_path.iterdir()
            for window in (None, (2000, 3000))
        }

    whole = all_read()
    monkeypatch.setattr(raster, "BAND_PIXELS", 5 * 45)
    monkeypatch.setattr(raster, "MOST_HELD", 0)
    assert [key for key, pixels in all_read().items() if pixels != whole[key]] == []
    (path := tmp_path / "up.png").write_bytes(path.read_bytes()[:-300])
    with pytest.raises(LookalikeError, match="truncated"):
        read_image(path)


@pytest.mark.parametrize(
    "syntax", [uid.ExplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian, uid.JPEGLosslessSV1]
)
def test_one_frame_is_read_without_the_others(syntax, tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(41, 256, 256), dtype="u1")
    # A sequence so long that it is only read when it is used.
    group = pydicom.Dataset()
    group.FrameVOILUTSequence, group.EncapsulatedDocument = [pydicom.Dataset()], bytes(1_100_000)
    group.FrameVOILUTSequence[0].update({"WindowCenter": 128, "WindowWidth": 1})
    file = pydicom.dcmread(write_dicom(path := tmp_path / "a", frames, SharedFunctionalGroupsSequence=[group]))
    if syntax.is_encapsulated:
        file.PixelData = encapsulate([imagecodecs.jpeg8_encode(frame, lossless=True) for frame in frames])
    file.file_meta.TransferSyntaxUID = syntax
    file.save_as(path)
    stream = Counting(path.read_bytes())
    assert np.array_equal(np.array(decode_stream(stream, path, None, None).image)[..., 0] > 0, frames[20] > 127)
    assert stream.largest < frames.nbytes / 2
    path.write_bytes(path.read_bytes()[:-5000])
    with pytest.raises(LookalikeError, match="truncated"):
        read_image(path)


def test_a_path_and_its_content_give_the_same_picture(tmp_path):
    path = write_dicom(tmp_path / "a", np.resize(VALUES, (500, 500)))
    by_path, by_content = read_picture(path, VIEWS), picture_of(path.read_bytes(), path, VIEWS)
    assert by_path == by_content
    assert by_path.digest == digest_of(path) == hashlib.sha256(path.read_bytes()).hexdigest()[:32]
    with pytest.raises(UnreadableImage, match="no such file"):
        digest_of(tmp_path / "gone")


def test_a_failing_disk_is_not_taken_for_a_damaged_file(tmp_path):
    class Failing(io.BytesIO):
        def read(self, size=-1):
            if self.tell() > 600:
                raise OSError(errno.EIO, "Input/output error")
            return super().read(size)

    content = write_dicom(tmp_path / "a", np.resize(VALUES, (3, 50, 50))).read_bytes()
    with pytest.raises(LookalikeError, match="Check the disk"):
        decode_stream(Failing(content), Path("a"), None, None)


def test_large_images_wait_for_room_and_small_ones_do_not():
    room, entered = PixelBudget(total=100, small=10), threading.Event()

    def decode(width):
        with room.decoding():
            room.reserve(width, 1)
            if width == 60:
                entered.set()

    with ThreadPoolExecutor(2) as pool:
        with pytest.raises(ValueError, match="damage"), room.decoding():
            with room.decoding():
                room.reserve(60, 1)
            room.reserve(60, 1)
            pool.submit(decode, 40).result(10)
            pool.submit(decode, 60)
            pool.submit(decode, 10).result(10)
            assert not entered.wait(0.1)
            raise ValueError("damage")
        assert entered.wait(10)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif", "a.jp2", "a.pgm", "deep.png", "deep.tif", "a.dcm"])
def test_every_reader_asks_for_room(name, tmp_path, monkeypatch):
    values, path, asked = VALUES[..., 0].astype("u2" if "deep" in name else "u1"), tmp_path / name, []
    write_dicom(path, values) if name == "a.dcm" else Image.fromarray(values).save(path)
    monkeypatch.setattr(budget, "reserve", lambda *size: asked.append(size))
    read_image(path)
    assert set(asked) == {(45, 37)}
