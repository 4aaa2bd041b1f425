import errno
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import lookalike
from lookalike.networks.feature_cache import FeatureCache
from lookalike.storage import record_file
from lookalike.storage import records as records_module
from lookalike.storage.cache import Cache, key_of
from lookalike.storage.records import Records


def content_of(name):
    return str(name).encode().ljust(1000, b".")


def filled(folder, names, made=None, size=4):
    """A record for each name. `made` collects those that had to be made."""

    def make(rows):
        for row in rows:
            ([] if made is None else made).append(names[row])
            yield content_of(names[row]), f"digest of {names[row]}"

    records = Records(Cache(folder), "features", "settings", map(key_of, names))
    records.fill(records.gaps(size), make)
    records.cache.make_room(0)
    return records


def put(folder, name, age=None):
    """A file that nobody holds, last used at the time `age`."""
    path = filled(folder, [name]).cache.entries()[-1].path
    if age:
        os.utime(path, (age, age))
    return path


def test_only_missing_records_are_made_whatever_list_they_were_in(tmp_path, monkeypatch):
    monkeypatch.setattr(records_module, "_MOST_OPEN_FILES", 2)
    ends_in_zero = next(name for name in range(100, 9999) if key_of(name).endswith(b"\0"))
    filled(tmp_path, [*range(20), ends_in_zero])
    made, names = [], [19, "new", 3, 3, 11, ends_in_zero, 0, "new", 7]
    records = filled(tmp_path, names, made)
    assert made == ["new"]
    assert [records.read(row) for row in range(len(names))] == list(map(content_of, names))
    assert len(Records(Cache(tmp_path), "features", "other settings", map(key_of, names)).missing()) == len(names)


def test_the_longest_unused_goes_first_and_an_open_file_never(tmp_path, monkeypatch):
    held, old, newer = (put(tmp_path, name, age) for age, name in enumerate("abc", 1))
    size = held.stat().st_size
    monkeypatch.setenv("LOOKALIKE_CACHE_GB", f"{3.5 * size / 1e9:.9f}")
    records = filled(tmp_path, ["a"])
    put(tmp_path, "d")
    assert [path.exists() for path in (held, old, newer)] == [True, False, True]
    assert not Cache(tmp_path).make_room(3 * size)
    assert newer.exists()
    Cache(tmp_path).clear()
    assert (records.read(0), newer.exists()) == (content_of("a"), False)
    del records
    Cache(tmp_path).clear()
    assert Cache(tmp_path).entries() == []


def test_files_of_version_0_1_are_listed_evicted_and_cleared(tmp_path, monkeypatch):
    for age, kind in enumerate(["images", "features"], 1):
        (path := tmp_path / f"{kind}-{'0' * 32}").write_bytes(bytes(1000))
        os.utime(path, (age, age))
    assert [entry.kind for entry in Cache(tmp_path).entries()] == ["images", "features"]
    monkeypatch.setenv("LOOKALIKE_CACHE_GB", "0.0000015")
    assert Cache(tmp_path).make_room(0)
    assert [entry.kind for entry in Cache(tmp_path).entries()] == ["features"]
    assert Cache(tmp_path).clear() == 1000


@pytest.mark.parametrize("keep", [0, 50, 20_000])
def test_a_file_that_is_cut_short_is_made_again(tmp_path, keep):
    os.truncate(put(tmp_path, "a"), keep)
    assert filled(tmp_path, ["a"]).read(0) == content_of("a")


def test_a_killed_writer_loses_only_its_last_file(tmp_path):
    script = f"""
import os
from lookalike.storage.cache import Cache, key_of
from lookalike.storage.records import Records
records = Records(Cache({str(tmp_path)!r}), "features", "settings", map(key_of, range(8)))
records.fill(records.gaps(4), lambda rows: ((b"x", "") if row < 6 else os.kill(os.getpid(), 9) for row in rows))
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    made = []
    records = filled(tmp_path, range(8), made)
    assert made == [4, 5, 6, 7]
    assert [entry.kind for entry in records.cache.entries()].count("unfinished") == 1
    Cache(tmp_path).clear()
    assert [entry.kind for entry in records.cache.entries()] == ["features"] * 2


def test_a_full_disk_is_named_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(record_file, "_TABLES", record_file._TABLES + "PRAGMA max_page_count = 4;")
    with pytest.raises(lookalike.LookalikeError, match="Free some space"):
        filled(tmp_path, range(100), size=100)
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
        records = filled(tmp_path, [(number % 3, part) for part in range(10)])
        Cache(tmp_path).clear()
        return records.read(9)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(use, range(30))) == [content_of((number, 9)) for number in range(3)] * 10


def test_commands_that_want_the_same_records_make_them_once(tmp_path):
    made = []
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: filled(tmp_path, range(20), made), range(4)))
    assert sorted(made) == list(range(20))


def test_a_long_command_holds_only_what_it_opened(tmp_path):
    own = put(tmp_path, "own")
    put(tmp_path, "earlier")
    records = filled(tmp_path, ["own"])
    put(tmp_path, "later")
    Cache(tmp_path).clear()
    assert [entry.path for entry in records.cache.entries()] == [own]


def test_training_is_the_same_when_the_augmented_views_do_not_fit(table, quick, pictures, tmp_path, monkeypatch):
    options = quick | {"method": "single", "settings": {"budget.extra_views": 2, "hardware.precision": "float32"}}
    cached, store = lookalike.train(table, tmp_path / "cached", **options), FeatureCache._filled
    monkeypatch.setattr(FeatureCache, "_filled", lambda self, views, _: None if views[0][1] else store(self, views, ""))
    live = lookalike.train(table, tmp_path / "live", **options)
    np.testing.assert_allclose(live.embed(pictures[:8]), cached.embed(pictures[:8]), atol=1e-3)


def test_training_is_the_same_when_no_features_fit(table, quick, pictures, tmp_path, monkeypatch, capfd):
    options = quick | {"method": "single", "settings": {"hardware.precision": "float32"}}
    cached = lookalike.train(table, tmp_path / "cached", **options)
    monkeypatch.setattr(FeatureCache, "bytes_per_view", 10**12)
    live = lookalike.train(table, tmp_path / "live", cache_dir=tmp_path / "cache", **options)
    assert "computed anew each time" in capfd.readouterr().err
    np.testing.assert_allclose(live.embed(pictures[:8]), cached.embed(pictures[:8]), atol=1e-3)


@pytest.mark.parametrize("fault", [errno.EIO, errno.ENOENT, errno.EACCES, errno.EHOSTDOWN])
def test_a_passing_fault_of_the_disk_is_not_remembered(table, pictures, tmp_path, monkeypatch, fault):
    open_file = Path.open

    def failing(path, *arguments, **options):
        if path == pictures[3]:
            raise OSError(fault, os.strerror(fault))
        return open_file(path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", failing)
        if fault in (errno.EIO, errno.EHOSTDOWN):
            with pytest.raises(lookalike.LookalikeError, match="try again"):
                lookalike.inspect(table, cache_dir=tmp_path)
        else:
            assert lookalike.inspect(table, cache_dir=tmp_path)["unreadable"] == [str(pictures[3])]
    assert lookalike.inspect(table, cache_dir=tmp_path)["unreadable"] == []
