"""Other users of the machine can read nothing that is written, and labels never lie in a cache."""

import os
import shutil
import stat

import pytest

import lookalike
from lookalike.storage.atomic import atomic_path, private_folder, write_text
from lookalike.storage.cache import LABEL_EDITS, Cache
from lookalike.storage.label_log import LabelLog


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_files_are_private_while_they_are_written_and_the_users_folder_stays_open(tmp_path):
    (folder := tmp_path / "documents").mkdir()
    (folder / "page.html").write_text("old")
    with atomic_path(folder / "page.html") as temporary, temporary.open("w"):
        assert mode(temporary) == 0o600
    write_text(folder / "masks/P7/a", "text")
    private_folder(folder)
    names = "", "page.html", "masks", "masks/P7", "masks/P7/a"
    assert [mode(folder / name) for name in names] == [0o755, 0o600, 0o700, 0o700, 0o600]


@pytest.mark.usefixtures("no_plots")
def test_every_output_is_private_also_in_a_folder_that_existed(own_run, table, quick_flags, tmp_path, command):
    for arguments in (
        ["train", table, *quick_flags, "--method", "untrained"],
        ["index", own_run, table],
        ["evaluate", own_run, table],
        ["cluster", own_run, table, "-k", 2],
    ):
        (out := tmp_path / arguments[0]).mkdir()
        assert command(*arguments, "-o", out).code == 0
        assert mode(out) == 0o700, arguments[0]
    for name, arguments in {"a.html": ["inspect", table], "a.csv": ["labels", own_run]}.items():
        assert command(*arguments, "-o", tmp_path / name).code == 0
        assert mode(tmp_path / name) == 0o600


def test_a_gallery_is_private_when_it_is_made_and_when_an_older_one_is_written(
    own_run, table, pictures, tmp_path, command
):
    """Lance writes its files with the mode 0644, so the folder has to protect them."""
    assert command("index", own_run, table, "-o", tmp_path / "new").code == 0
    assert mode(tmp_path / "new/gallery") == 0o700
    (own_run / "gallery").chmod(0o755)
    lookalike.load(own_run).remove(cases=pictures[0])
    assert mode(own_run / "gallery") == 0o700


def test_an_older_run_becomes_private_when_it_is_written(own_run, pictures):
    for write in (
        lambda: lookalike.load(own_run).remove(cases=pictures[0]),
        lambda: LabelLog(own_run).add(dict),
        lambda: LabelLog(own_run).add(dict),  # This edit is appended to the log.
        lambda: write_text(own_run / "clusters/clusters.csv", "path"),
    ):
        own_run.chmod(0o755)
        write()
        assert mode(own_run) == 0o700


@pytest.mark.parametrize("is_shared", [False, True])
def test_an_existing_cache_becomes_private_unless_it_holds_other_things(tmp_path, is_shared):
    (entry := tmp_path / f"gallery-{'0' * 32}").mkdir()
    tmp_path.chmod(0o755)
    if is_shared:
        (tmp_path / "notes.txt").touch()
    Cache(tmp_path)
    if is_shared:
        assert [mode(path) for path in (tmp_path, tmp_path / "notes.txt", entry)] == [0o755, 0o644, 0o700]
    else:
        assert mode(tmp_path) == 0o700


def test_no_route_puts_labels_into_a_cache(own_run, tmp_path, command):
    cache = Cache(tmp_path / "cache")
    runs = [shutil.copytree(own_run, folder) for folder in (cache.path("gallery"), cache.folder / "runs/a")]
    (tmp_path / "link").symlink_to(runs[0])
    (own_run / LABEL_EDITS).symlink_to(runs[0] / LABEL_EDITS)
    for run in (*runs, tmp_path / "link", own_run):
        with pytest.raises(lookalike.LookalikeError, match="cache folder"):
            LabelLog(run).add(lambda: {"digest": "label"})
        command("serve", run, "--edit", "--port", -1).refused("cache folder")
    command("labels", runs[1], "-o", runs[0] / "labels.csv").refused("cache folder")


def test_labels_that_an_older_release_left_in_the_cache_stay(tmp_path, command, monkeypatch):
    monkeypatch.setenv("LOOKALIKE_CACHE_GB", "0")
    cache = Cache(tmp_path / "cache")
    labelled, plain = cache.path("gallery", 1), cache.path("gallery", 2)
    (run := tmp_path / "run").mkdir()
    LabelLog(run).add(lambda: {"digest": "label"})
    shutil.move(run, labelled)
    write_text(plain / "gallery.json", "{}")
    cache.make_room(0)
    assert f"{labelled} stays, since it holds labels" in command("cache", "clear", "--cache-dir", cache.folder).err
    assert LabelLog(labelled).labels() == {"digest": "label"} and not plain.exists()
