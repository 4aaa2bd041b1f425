import errno
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import lookalike
from lookalike.models.feature_cache import FeatureCache
from lookalike.storage.cache import Cache


def put(folder, name, age=None):
    """A file of about 1 kB that nobody holds, last used at the time `age`."""
    cache = Cache(folder)
    path = cache.fill(cache.path("features", name), [bytes(1000)]).path
    if age:
        os.utime(path, (age, age))
    return path


def test_the_longest_unused_goes_first_and_an_open_file_never(tmp_path, monkeypatch):
    held, old, newer = (put(tmp_path, name, age) for age, name in enumerate("abc", 1))
    monkeypatch.setenv("LOOKALIKE_CACHE_GB", "0.0000035")
    file = Cache(tmp_path).fill(held, [])
    put(tmp_path, "d")
    assert [path.exists() for path in (held, old, newer)] == [True, False, True]
    assert not Cache(tmp_path).make_room(3000)
    assert newer.exists()
    Cache(tmp_path).clear()
    assert (file.read(0), newer.exists()) == (bytes(1000), False)
    del file
    Cache(tmp_path).clear()
    assert Cache(tmp_path).entries() == []


def test_listing_and_clearing_leave_other_files_alone(tmp_path, command):
    size = put(tmp_path, "a").stat().st_size
    (tmp_path / "features-of-mine").touch()
    listed = command("cache", "list", "--cache-dir", tmp_path, "--json").json()
    assert listed["kinds"] == {"features": {"files": 1, "bytes": size}}
    assert command("cache", "clear", "--cache-dir", tmp_path).code == 0
    assert [path.name for path in tmp_path.glob("features*")] == ["features-of-mine"]


def test_writers_and_cleaners_at_once(tmp_path):
    def use(number):
        cache = Cache(tmp_path)
        file = cache.fill(cache.path("features", number % 3), [bytes([number % 3])] * 100)
        Cache(tmp_path).clear()
        return file.read(99)[0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(use, range(30))) == [0, 1, 2] * 10


def test_images_that_do_not_fit_are_refused(table, quick, tmp_path, monkeypatch):
    monkeypatch.setenv("LOOKALIKE_CACHE_GB", "0.0001")
    with pytest.raises(lookalike.LookalikeError, match="LOOKALIKE_CACHE_GB"):
        lookalike.train(table, tmp_path / "run", cache_dir=tmp_path / "cache", **quick)


def test_a_long_command_holds_only_what_it_opened(tmp_path):
    file = Cache(tmp_path).fill(put(tmp_path, "own"), [])
    put(tmp_path, "later")
    Cache(tmp_path).clear()
    assert [entry.path for entry in Cache(tmp_path).entries()] == [file.path]


def test_training_is_the_same_when_the_augmented_views_do_not_fit(table, quick, pictures, tmp_path, monkeypatch):
    options = quick | {"method": "single", "settings": {"budget.extra_views": 2, "hardware.precision": "float32"}}
    cached, missing = lookalike.train(table, tmp_path / "cached", **options), FeatureCache.missing
    monkeypatch.setattr(FeatureCache, "missing", lambda self, views: 10**12 if views[0][1] else missing(self, views))
    live = lookalike.train(table, tmp_path / "live", **options)
    np.testing.assert_allclose(live.embed(pictures[:8]), cached.embed(pictures[:8]), atol=1e-3)


def test_a_passing_fault_of_the_disk_is_not_remembered(table, pictures, tmp_path, monkeypatch):
    read = Path.read_bytes

    def failing(path):
        if path == pictures[3]:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return read(path)

    with monkeypatch.context() as patch, pytest.raises(lookalike.LookalikeError, match="try again"):
        patch.setattr(Path, "read_bytes", failing)
        lookalike.inspect(table, cache_dir=tmp_path)
    assert lookalike.inspect(table, cache_dir=tmp_path)["unreadable"] == []
