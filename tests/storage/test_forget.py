import hashlib
import os
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from helpers import scene, write_dicom
from pydicom.uid import SegmentationStorage

import lookalike
from lookalike.cache.images import ImageCache
from lookalike.cache.survey import survey
from lookalike.data.dataset import Case, Dataset
from lookalike.data.views import Views, ViewSettings
from lookalike.storage.cache import Cache, key_of, source_of
from lookalike.storage.record_file import Label

VIEWS = Views(ViewSettings(image_size=32))


def digest_of(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()[:32]


def all_bytes(folder):
    files = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    return b"".join(os.fsencode(path) + path.read_bytes() for path in files)


def records_in(folder):
    """Kind, key, digest, source and content."""
    found = set()
    for path in folder.glob("[!.]*.sqlite"):
        with closing(sqlite3.connect(path)) as database:
            rows = database.execute("SELECT * FROM labels JOIN contents ON labels.rowid = contents.rowid")
            found |= {(path.name.split("-")[0], *row) for row in rows}
    return found


def pieces(content):
    """Short enough that most lie within one page of the file."""
    return {content[start : start + 48] for start in range(0, len(content) - 47, max(48, len(content) // 6))}


@pytest.fixture
def own_pictures(pictures, tmp_path):
    return [shutil.copyfile(path, tmp_path / path.name) for path in pictures[:4]]


def test_no_byte_of_a_forgotten_image_stays_and_all_others_do(table, quick_flags, command, tmp_path, no_plots):
    data, folder = shutil.copytree(table.parent, tmp_path / "data"), tmp_path / "cache"
    flags = [*quick_flags, "--set", "budget.extra_views=2", "--cache-dir", folder]
    assert command("run", data / table.name, "-o", tmp_path / "run", *flags).code == 0
    lookalike.inspect(data / table.name, cache_dir=folder)
    lines = (tmp_path / "run" / "split.csv").read_text().splitlines()
    paths = [
        next(path for path in (data / "images").iterdir() if any(path.name in one and split in one for one in lines))
        for split in (",train", ",test")
    ]
    digests, before = list(map(digest_of, paths)), records_in(folder)
    theirs = {record for record in before if record[2] in digests}
    assert {record[0] for record in theirs} == {"images", "survey", "features", "embeddings"}

    # What else can hold a picture: a file of 0.1, a killed command's files, a damaged file and the inspection page.
    pixels = next(record[4] for record in theirs if record[0] == "images")
    strays = [f"images-{'0' * 32}", f"features-{'0' * 32}-{'0' * 24}.sqlite"]
    for name in strays + [f".{'0' * 12}.partial{suffix}" for suffix in ("", ".sqlite", ".html")]:
        (folder / name).write_bytes(pixels)
    (page,) = folder.glob("inspection-*.html")
    assert len(list(folder.glob("inspection-*"))) == 2
    others = b"".join(record[4] for record in before - theirs)
    needles = {piece for record in theirs for piece in pieces(record[4]) if piece not in others}
    needles |= {record[1] for record in theirs} | set(map(source_of, paths)) | pieces(page.read_bytes())
    needles |= {form for digest in digests for form in (digest.encode(), bytes.fromhex(digest))}
    content = all_bytes(folder)
    assert sum(needle in content for needle in needles) > 0.95 * len(needles) > 50
    assert all(digest.encode() in content for digest in digests)

    for path in paths:
        path.unlink()
    Cache(folder).forget(digests, paths)
    content = all_bytes(folder)
    assert [needle for needle in needles | {path.stem.encode() for path in paths} if needle in content] == []
    assert records_in(folder) == before - theirs


def test_a_path_takes_its_earlier_contents_and_a_digest_its_copies(own_pictures, tmp_path):
    changed, copied, other, spare = own_pictures
    copy, (broken, other_broken) = shutil.copyfile(copied, tmp_path / "copy.png"), (tmp_path / "a", tmp_path / "b")
    broken.write_text("not an image")
    other_broken.write_text("nor this")
    ImageCache([changed, copied, copy, other, broken, other_broken], VIEWS, Cache(tmp_path / "cache"))
    cache = Cache(tmp_path / "cache")
    with cache.writing(cache.path("features")) as add:
        add(Label(key_of("a view"), digest_of(changed)), b"features")
    del cache
    shutil.copyfile(spare, changed)
    Cache(tmp_path / "cache").forget([digest_of(changed), digest_of(copied)], [changed, broken])
    assert {record[3] for record in records_in(tmp_path / "cache")} == {source_of(other), source_of(other_broken)}


def test_it_refuses_while_a_running_command_holds_the_image(own_pictures, tmp_path):
    folder, first = tmp_path / "cache", own_pictures[0]
    running = ImageCache(own_pictures[:2], VIEWS, Cache(folder))
    unrelated = ImageCache(own_pictures[2:], VIEWS, Cache(folder))
    with pytest.raises(lookalike.LookalikeError, match="running command"):
        Cache(folder).forget([digest_of(first)], [first])
    assert np.asarray(running[0]).any()
    del running
    Cache(folder).forget([digest_of(first)], [first])
    assert {record[2] for record in records_in(folder)} == set(map(digest_of, own_pictures[1:]))
    assert np.asarray(unrelated[0]).any()


def test_it_refuses_while_a_file_is_being_written(tmp_path):
    cache = Cache(tmp_path)
    with cache.writing(cache.path("images")) as add, pytest.raises(lookalike.LookalikeError, match="running command"):
        add(Label(key_of(), "digest"), b"pixels")
        Cache(tmp_path).forget(["digest"], [])


def test_commands_on_other_images_neither_block_it_nor_notice_it(own_pictures, tmp_path):
    folder, (first, *others) = tmp_path / "cache", own_pictures
    ImageCache(own_pictures, VIEWS, Cache(folder))  # One file holds all four.
    reading, has_not_read_yet = (ImageCache(others, VIEWS, Cache(folder)) for _ in range(2))
    has_not_read_yet._reader._reduced.records._open.popitem()[1].close()
    pixels, writer = [reading[row].tobytes() for row in range(3)], Cache(folder)
    with writer.writing(writer.path("features")) as add:
        add(Label(key_of(), "another"), b"features")
        Cache(folder).forget([digest_of(first)], [first])
    assert {record[2] for record in records_in(folder)} == {"another", *map(digest_of, others)}
    assert digest_of(first).encode() not in all_bytes(folder)
    for images in (reading, has_not_read_yet, ImageCache(others, VIEWS, Cache(folder))):
        assert [images[row].tobytes() for row in range(3)] == pixels


def test_forgetting_nothing_deletes_nothing(tmp_path):
    (old := tmp_path / f"images-{'0' * 32}").touch()
    Cache(tmp_path).forget([], [])
    assert old.exists()


def test_no_pixels_are_kept_of_a_file_that_is_passed_over(tmp_path):
    pixels, cache = np.array(scene(0).convert("L")), Cache(tmp_path / "cache")
    image = write_dicom(tmp_path / "image.dcm", pixels)
    mask = write_dicom(tmp_path / "mask.dcm", pixels, SOPClassUID=SegmentationStorage)
    survey(Dataset([Case(image), Case(mask)]), None, cache, VIEWS)
    assert {record[2] for record in records_in(cache.folder) if record[0] == "images"} == {digest_of(image)}
    assert ImageCache([mask], VIEWS, cache).digests == [digest_of(mask)]
