"""What the commands do with groups in file names, with equal ids from elsewhere, and with the cache of a split."""

import shutil

import pytest

from lookalike.storage.spreadsheet import read_csv, write_csv

pytestmark = pytest.mark.usefixtures("undrawn_plots")


def flat(text):
    return " ".join(text.split())


def test_a_comparison_holds_no_path_or_pattern_and_still_goes_on(table, quick, quick_flags, tmp_path, command):
    out, pattern = tmp_path / "out", r"(?:CANARY)?(\d+)"
    arguments = [
        "compare",
        table,
        "-o",
        out,
        "--methods",
        "single",
        "--seeds",
        1,
        "--group-pattern",
        pattern,
        *quick_flags,
    ]
    assert command(*arguments).code == 0
    private = [text.encode() for text in ("CANARY", str(tmp_path.parent), str(table.parent), str(quick["backbone"]))]
    records = {"config.toml", "split.csv", "lookalike-run.json", "caches.json"}  # A cell is a run, and has these.
    results = [file for file in out.rglob("*") if file.is_file() and file.name not in records]
    assert [file for file in results if any(text in file.read_bytes() for text in private)] == []
    assert "is already done" in flat(command(*arguments).err)


def test_index_and_remove_say_that_an_id_may_be_a_strangers(own_run, tmp_path, command):
    trained = next(row for row in read_csv(own_run / "split.csv") if row["split"] == "train")
    held_out = next(row for row in read_csv(own_run / "split.csv") if row["split"] == "test")
    assert "several sources" not in flat(command("remove", own_run, "--group", trained["group"], "--dry-run").err)
    row = {"path": shutil.copy(held_out["path"], tmp_path), "label": held_out["label"], "group": trained["group"]}
    write_csv(tmp_path / "clinic.csv", [row])
    assert "also occur in the run" in flat(command("index", own_run, tmp_path / "clinic.csv", "--include-held-out").err)
    assert "several sources" in flat(command("remove", own_run, "--group", trained["group"], "--dry-run").err)


def test_going_on_from_exported_labels_keeps_the_cache(table, quick_flags, tmp_path, command):
    run, cache = tmp_path / "run", tmp_path / "own-cache"
    assert command("run", table, "-o", run, "--cache-dir", cache, *quick_flags).code == 0
    assert "--cache-dir" in flat(command("labels", run, "-o", tmp_path / "labels.csv").err)
    assert (
        command("train", tmp_path / "labels.csv", "-o", tmp_path / "next", "--split-from", run, *quick_flags).code == 0
    )
    assert "own-cache" in (tmp_path / "next/caches.json").read_text()
