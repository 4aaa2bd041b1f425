"""Older formats are upgraded when they are read."""

import json

import pytest

from lookalike.errors import LookalikeError, without_names
from lookalike.storage.run_folder import RunFolder
from lookalike.storage.versions import read_json, write_json

INFLATED = {"recall_at_1": 0.9, "queries": 10, "intervals": {"recall_at_1": [0.8, 1.0]}}
CLEAN = {"recall_at_1": 0.5, "queries": 6, "intervals": {"recall_at_1": [0.2, 0.8]}}


def read_old(folder, kind, content):
    (folder / "old.json").write_text(json.dumps({"format_version": 1} | content))
    return read_json(folder / "old.json", kind)


@pytest.mark.parametrize("clean", [CLEAN, None])
def test_leaked_images_move_from_the_headline_to_with_leaks(clean, tmp_path):
    protocols = {"against_each_other": {"model": INFLATED}}
    old = INFLATED | {"accuracy": 0.9, "split": "test", "leaked_queries": 4, "subspaces": []}
    old["protocols"] = protocols | ({"without_leaks": {"model": clean}} if clean else {})
    metrics = read_old(tmp_path, "metrics", old)
    assert metrics.get("recall_at_1") == (clean and 0.5) and "accuracy" not in metrics
    assert (metrics["with_leaks"]["accuracy"], metrics["with_leaks"]["protocols"]) == (0.9, protocols)
    assert list(metrics["protocols"]) == ["against_each_other"] and metrics["split"] == "test"
    write_json(tmp_path / "new.json", "metrics", metrics)
    assert read_json(tmp_path / "new.json", "metrics") == metrics
    assert read_old(tmp_path, "metrics", old | {"leaked_queries": 0}) == old | {"leaked_queries": 0}


def test_old_results_about_masks_lose_their_paths(tmp_path):
    old = {"dice": 0.5, "training": {}, "unusable_masks": {"/jane.png": "no mask for jane"}}
    metrics = read_old(tmp_path, "mask metrics", old)
    assert metrics["unusable_masks"] == {"file 1": "no mask"}
    assert "jane" not in str(read_old(tmp_path, "mask comparison", {"failed": {"ADSL": "/jane.png is gone"}}))


@pytest.mark.parametrize(("marks", "release"), [({}, "0.1.0"), ({"without_names": {"Odd: jane.": "Odd."}}, "0.2.0")])
def test_a_run_remembers_the_release_that_began_it(marks, release, tmp_path):
    run = RunFolder(tmp_path)
    run.marker.write_text(json.dumps({"format_version": 1, "warnings": ["Odd: jane."]} | marks))
    run.update_manifest()
    manifest = run.read_manifest()
    assert (manifest.begun_by, manifest.warnings, without_names(manifest.warnings[0])) == (
        release,
        ["Odd: jane."],
        "Odd.",
    )


def test_an_old_file_that_lacks_a_part_is_damaged(tmp_path):
    with pytest.raises(LookalikeError, match="is damaged"):
        read_old(tmp_path, "metrics", {"leaked_queries": 1})
