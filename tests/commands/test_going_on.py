"""What a new run or a gallery takes over from an earlier run."""

import shlex
import shutil

import pytest
from helpers import touch
from PIL import Image

from lookalike.cli import main
from lookalike.config.request import make_request
from lookalike.config.settings import read_config
from lookalike.data.inheriting import inherited_data
from lookalike.data.settings import DataSettings
from lookalike.data.split_file import read_split
from lookalike.storage.run_folder import RunFolder
from lookalike.storage.spreadsheet import read_csv


def write_table(file, rows):
    lines = [f"{row['path']},{row['label']},{row['group']},{40 + number}" for number, row in enumerate(rows)]
    file.write_text("\n".join(["path,dx,who,age", *lines]))
    return file


@pytest.fixture(scope="module")
def rows(table):
    return [row | {"path": table.parent / row["path"]} for row in read_csv(table)]


@pytest.fixture(scope="module")
def first(rows, quick_flags, tmp_path_factory):
    """A private run on one image of each group."""
    folder = tmp_path_factory.mktemp("first")
    flags = ["--label", "dx", "--group", "who", "--keep-columns", "age", "--hide-names", "--window=-600,1500"]
    main(["train", str(write_table(folder / "t.csv", rows[::2])), "-o", str(folder / "run"), *flags, *quick_flags])
    return RunFolder(folder / "run")


def homes(run):
    return {one.group: one.split for one in read_split(run.split).cases}


@pytest.mark.parametrize("inner", ["", "model"])
def test_start_from_keeps_the_settings_and_the_patients_splits(inner, first, rows, command, tmp_path):
    later, run = write_table(tmp_path / "t.csv", rows[1::2]), RunFolder(tmp_path / "run")
    assert command("train", later, "--start-from", first.path / inner, "-o", run.path, "--steps", 2).code == 0
    data = read_config(run.config).data
    assert (data.label, data.group, data.keep_columns, run.hides_names) == ("dx", "who", ["age"], True)
    assert homes(run) == homes(first)


def test_flags_overrule_and_a_kept_split_brings_its_groups_and_privacy(first, rows, tmp_path):
    source = str(write_table(tmp_path / "t.csv", rows))
    given = {"source": source, "group": "none", "hide_names": False}
    data = make_request({"start_from": str(first.path), "data": given}).data
    assert (data.label, data.group, data.hide_names) == ("dx", "none", False)
    data = make_request({"data": {"source": source, "split_from": str(first.path)}}).data
    assert (data.label, data.group, data.hide_names) == (None, "who", True)


def test_only_settings_that_fit_the_new_data_are_taken(tmp_path):
    touch(tmp_path, "scans/1/7L.png", "scans/2/8L.png", "other/cat/a.png", "other/dog/b.png")
    earlier = DataSettings(
        source="t.csv", label="dx", grades=("1", "2"), case="folder", tile_size=64, group_pattern=r"(\d)L"
    )
    assert inherited_data({"source": str(tmp_path / "scans")}, earlier) == {
        "grades": ["1", "2"],
        "group_pattern": r"(\d)L",
    }
    assert inherited_data({"source": str(tmp_path / "other")}, earlier) == {}

    (tmp_path / "new").mkdir()
    (tmp_path / "new/t.csv").write_text("path,label,visit\n7L,a,1\n8L,b,2\n")
    (tmp_path / "visits.csv").write_text("visit,who\n1,p\n2,q\n")
    wanted = {"join": str(tmp_path / "visits.csv"), "images": str(tmp_path / "scans"), "group": "who"}
    assert inherited_data({"source": str(tmp_path / "new/t.csv")}, DataSettings(source="t.csv", **wanted)) == wanted


def test_a_new_gallery_run_keeps_the_settings(first, rows, command, tmp_path):
    run = RunFolder(tmp_path / "run")
    command("index", first.path, write_table(tmp_path / "t.csv", rows[:6]), "-o", run.path, "--json").json()
    data = read_config(run.config).data
    assert (data.label, data.group, data.keep_columns, run.hides_names) == ("dx", "who", ["age"], True)


def test_index_keeps_out_held_out_images_and_their_copies(first, rows, command, tmp_path):
    run, samples = shutil.copytree(first.path, tmp_path / "run"), read_split(first.split).cases
    held_out = [one.path for one in samples if one.split != "train"]
    outcome = command("index", run, first.path.parent / "t.csv", "--json")
    assert len(outcome.json()["added"]) == len(samples) - len(held_out)
    assert "--include-held-out" in outcome.err

    (copies := tmp_path / "copies").mkdir()
    shutil.copy(held_out[0], copies / "same.png")
    Image.open(held_out[1]).save(copies / "saved-again.jpg", quality=95)
    shutil.copy(rows[1]["path"], copies / "new.png")
    assert len(command("index", run, copies, "--json").json()["added"]) == 1
    added = command("index", run, first.path.parent / "t.csv", "--include-held-out", "--json").json()["added"]
    assert len(added) == len(held_out)


def test_the_command_that_labels_prints_keeps_the_settings(first, command, quick_flags, tmp_path):
    run, new = shutil.copytree(first.path, tmp_path / "run"), RunFolder(tmp_path / "new")
    command("index", run, first.path.parent / "t.csv", "--json").json()
    said = command("labels", run, "-o", tmp_path / "labels.csv").err
    words = shlex.split(said[said.index("lookalike run") : said.index("-o NEW_RUN")])
    assert command("train", *words[2:], "-o", new.path, *quick_flags).code == 0
    config = read_config(new.config)
    assert (config.data.keep_columns, config.views.window, new.hides_names) == (["age"], (-600, 1500), True)
    assert homes(new) == homes(first)
    assert all(row["age"] for row in read_csv(tmp_path / "labels.csv"))


def test_a_partly_labelled_run_keeps_its_test_split_out_of_the_gallery(rows, quick_flags, command, tmp_path, no_plots):
    table = write_table(tmp_path / "t.csv", [*rows[:110], *(row | {"label": ""} for row in rows[110:])])
    run, flags = RunFolder(tmp_path / "run"), ["--label", "dx", "--group", "who", *quick_flags]
    assert command("run", table, "-o", run.path, *flags).code == 0
    found = command("search", run.path, rows[0]["path"], "-k", 120, "--json").json()
    assert len(found) == len(read_split(run.split).rows("train")) + 10
